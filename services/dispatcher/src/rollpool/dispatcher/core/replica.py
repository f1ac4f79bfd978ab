"""A replica as its pool's reader sees it: the agent's last report plus what was sent since."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from rollpool.dispatcher.admission import Telemetry
from rollpool.dispatcher.core.pace import Gauge
from rollpool.dispatcher.routing import Target
from rollpool.internal.v1.work_pb2 import ReplicaReport
from rollpool.v1 import resources_pb2 as resources

if TYPE_CHECKING:
    from rollpool.dispatcher.core.attempt import Attempt
    from rollpool.dispatcher.core.queue import Lane

# Room is reserved for this many tokens beyond those reported: two reports' worth.
KV_HEADROOM_TOKENS = 64
# A reading of the engine's load that is older says nothing about now.
FRESH_LOAD_S = 1.5
# Weights that would not load on a replica are tried there again after this, and then twice this.
FIRST_LOAD_PAUSE_S = 10.0
LONGEST_LOAD_PAUSE_S = 320.0

_MODES: dict[int, Literal["plain", "prefill", "decode"]] = {
    resources.REPLICA_MODE_PREFILL: "prefill",
    resources.REPLICA_MODE_DECODE: "decode",
}


@dataclass(eq=False)
class Replica(Target):
    agent: str = ""
    state: resources.ReplicaState.ValueType = resources.REPLICA_STATE_UNSPECIFIED  # or out of reach
    reason: str = ""
    load_id: int = 0
    max_loras: int = 0
    load: resources.ReplicaLoad = field(default_factory=resources.ReplicaLoad)
    load_read_s: float | None = None
    load_errors: dict[str, tuple[str, float]] = field(default_factory=dict)  # and until when
    load_pauses_s: dict[str, float] = field(default_factory=dict)  # the last for each digest

    attempts: dict[int, Attempt] = field(default_factory=dict)
    running_digests: Counter[str] = field(default_factory=Counter)
    kv_growth: int = 0  # set aside, beyond `kv_reserved`, for what its attempts will make
    preempted: int = 0  # sequences that its engine has just reported as pushed out
    gauge: Gauge = field(default_factory=Gauge)
    handovers: int = 0  # KV that it made and a decode replica has yet to fetch
    # The most of ours that it had in this period and the last: its engine's counts may be that old.
    peak_in_flight: int = 0
    earlier_peak: int = 0
    peak_since_s: float = 0.0

    # The weights that it may be given work for, by digest, with their paths. In a full pool one.
    wanted: dict[str, str] = field(default_factory=dict)
    told: dict[str, str] | None = None  # what its agent was last told
    switch_began_s: float | None = None
    settled_until_s: float = 0.0  # it is not taken from a revision with work before this
    seen_latest: int = -1  # the newest revision that it has been offered ahead of need

    held_for: Lane | None = None  # no other lane may fill it
    isolating: bool = False  # it runs a request that is suspected of killing engines
    rests_until_s: float = 0.0  # after a refusal or a loss, until its report can be here

    @property
    def ready(self) -> bool:
        return self.state == resources.REPLICA_STATE_READY

    @property
    def serving(self) -> bool:
        """Ready, or about to be again."""
        return self.ready or self.state == resources.REPLICA_STATE_LOADING

    @property
    def partition(self) -> str:
        return self.labels.get("partition", "")

    @property
    def sequences(self) -> int:
        return self.in_flight + self.foreign_sequences

    @property
    def kv_held(self) -> int:
        """About what its engine holds now: a quarter of the headroom is made and not reported."""
        unmade = self.in_flight * KV_HEADROOM_TOKENS * 3 // 4
        return max(self.kv_reserved - unmade, self.in_flight) + self.foreign_kv

    @property
    def idle(self) -> bool:
        return not self.in_flight and not self.handovers

    def shape(self) -> object:
        """What the router's tables are built from."""
        return self.url, self.labels, self.mode, self.max_context

    def standing(self) -> object:
        """What the plan of its weights depends on."""
        return self.state, self.load_id, self.digests, len(self.load_errors)

    def update(self, now_s: float, report: ReplicaReport) -> None:
        replica, facts = report.replica, report.facts
        self.url, self.labels = replica.engine_url, dict(replica.labels)
        self.mode = _MODES.get(replica.mode, "plain")
        self.state, self.reason = replica.state, replica.reason
        self.load_id, self.digests = report.load_id, frozenset(report.digests)
        self.max_context, self.max_sequences = facts.max_context, facts.max_sequences
        self.kv_tokens, self.max_loras = facts.kv_tokens, facts.max_loras
        for digest, error in report.load_errors.items():
            if digest in self.wanted and digest not in self.load_errors:
                pause_s = 2 * self.load_pauses_s.get(digest, FIRST_LOAD_PAUSE_S / 2)
                pause_s = self.load_pauses_s[digest] = min(pause_s, LONGEST_LOAD_PAUSE_S)
                self.load_errors[digest] = error, now_s + pause_s
        if replica.load.preemptions > self.load.preemptions:
            self.preempted = replica.load.waiting_sequences
        self.load.CopyFrom(replica.load)
        self.load_read_s = now_s - report.load_age_s if report.HasField("load_age_s") else None
        self.refresh(now_s)

    def refresh(self, now_s: float) -> None:
        """Lets old facts lapse, and works out how much of the engine's load is not ours."""
        if now_s - self.peak_since_s >= FRESH_LOAD_S:
            self.earlier_peak, self.peak_in_flight = self.peak_in_flight, self.in_flight
            self.peak_since_s = now_s
        reported = self.load.running_sequences + self.load.waiting_sequences
        fresh = self.load_read_s is not None and now_s - self.load_read_s <= FRESH_LOAD_S
        ours = max(self.peak_in_flight, self.earlier_peak)
        self.foreign_sequences = max(0, reported - ours) if fresh else 0
        share = self.foreign_sequences / max(reported, 1)
        self.foreign_kv = int(self.load.kv_usage * self.kv_tokens * share)

    def retry_loads(self, asked_s: Mapping[str, float]) -> None:
        """Lets weights be tried again once work has asked for them after their pause."""
        for digest, (_, until_s) in list(self.load_errors.items()):
            if asked_s.get(digest, 0.0) >= until_s:
                del self.load_errors[digest]

    def forget_loads(self, listed: Container[str]) -> None:
        """Drops what it knows of weights that no job has any more."""
        self.load_errors = {d: e for d, e in self.load_errors.items() if d in listed}
        self.load_pauses_s = {d: s for d, s in self.load_pauses_s.items() if d in listed}

    def telemetry(self, now_s: float, saturated: bool) -> Telemetry:
        known = self.ready and self.load_read_s is not None
        return Telemetry(
            replica_id=self.id,
            partition=self.partition,
            age_s=now_s - (self.load_read_s or 0.0) if known else None,
            running=self.load.running_sequences,
            waiting=self.load.waiting_sequences,
            kv_usage=self.load.kv_usage,
            generated_tokens=self.load.generated_tokens,
            max_sequences=self.max_sequences,
            in_flight=self.in_flight,
            saturated=saturated,
        )
