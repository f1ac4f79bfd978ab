"""What a pool did over time, from readings of it. Its size is bounded however long it runs."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from rollpool.common.limits import BASE_REVISION
from rollpool.v1 import resources_pb2 as resources

# More than the picture has pixels across. Beyond it every other frame is dropped.
MAX_FRAMES = 1600
# The tail of a step is the time in which it makes this share of its tokens, the last.
TAIL_SHARE = 0.1
# A pool's figures come by two ways, each up to a second late, so a shorter lull ends no step.
LULL_S = 1.0


class ReplicaReading(NamedTuple):
    ready: bool
    running: int
    revision: str


class Frame(NamedTuple):
    at_s: float
    busy: bool
    waiting: int
    tokens: int  # made since the recording began
    replicas: dict[str, ReplicaReading]
    publishes: int  # made since the recording began
    newest: str

    @property
    def sampling(self) -> bool:
        return any(reading.ready and reading.running for reading in self.replicas.values())


class Publish(NamedTuple):
    at_s: float
    revision: str
    overlapped: bool  # sampling was under way both before and after it


class Step(NamedTuple):
    start_s: float
    tail_s: float  # when its tail began
    end_s: float


@dataclass
class Recording:
    job_id: str
    frames: list[Frame] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)  # where each replica ran
    engines: set[str] = field(default_factory=set)
    ended_steps: int = 0
    published: int = 0
    _revisions: set[str] = field(default_factory=set)
    _busy_at_s: float | None = None
    _made: dict[str, int] = field(default_factory=dict)
    _tokens: int = 0
    _spacing_s: float = 0.0

    def add(self, now_s: float, pool: resources.Pool, revisions: list[str]) -> None:
        """`revisions` are the job's, oldest first. Nothing is kept from before the first work."""
        readings = {r.replica_id: self._read(r, revisions) for r in pool.replicas if r.node}
        busy = bool(pool.backlog.pending_requests or any(r.running for r in readings.values()))
        if self.frames:
            self.published += len(set(revisions) - self._revisions)
        self._revisions = set(revisions)
        if busy:
            self._busy_at_s = now_s
        elif self._busy_at_s is not None and now_s - self._busy_at_s >= LULL_S:
            self._busy_at_s = None
            self.ended_steps += 1
        if self.frames and now_s - self.frames[-1].at_s < self._spacing_s:
            return
        if busy or self.frames:
            waiting = sum(pool.backlog.waiting_sequences.values())
            frame = Frame(
                now_s, busy, waiting, self._tokens, readings, self.published, revisions[-1]
            )
            self.frames.append(frame)
        if len(self.frames) > MAX_FRAMES:
            self.frames = self.frames[::2]
            self._spacing_s = (now_s - self.frames[0].at_s) / len(self.frames)

    def shown(self) -> list[Frame]:
        """Up to the frame that ends the last work. Each holds until the next."""
        last = max((i for i, frame in enumerate(self.frames) if frame.busy), default=-1)
        return self.frames[: last + 2]

    def steps(self) -> list[Step]:
        spells: list[list[Frame]] = []
        for frame, following in itertools.pairwise(self.shown()):
            if frame.busy:
                if not spells or frame.at_s - spells[-1][-1].at_s >= LULL_S:
                    spells.append([])
                spells[-1] += frame, following
        return [_step(frames) for frames in spells]

    def publishes(self) -> list[Publish]:
        """Several between two frames show as the last of them."""
        return [
            Publish(frame.at_s, frame.newest, before.sampling and frame.sampling)
            for before, frame in itertools.pairwise(self.shown())
            if frame.publishes > before.publishes
        ]

    def busy_share(self, start_s: float, end_s: float) -> float:
        """The share of the replicas' time, between two frames, in which they had work running."""
        busy_s = sum(
            (following.at_s - frame.at_s) / len(frame.replicas)
            for frame, following in itertools.pairwise(self.frames)
            if start_s <= frame.at_s < end_s
            for reading in frame.replicas.values()
            if reading.ready and reading.running
        )
        return busy_s / (end_s - start_s)

    def idle_share(self, replica_id: str) -> float:
        frames = self.shown()
        idle_s = sum(
            following.at_s - frame.at_s
            for frame, following in itertools.pairwise(frames)
            if (reading := frame.replicas.get(replica_id)) and reading.ready and not reading.running
        )
        return idle_s / (frames[-1].at_s - frames[0].at_s)

    def _read(self, replica: resources.Replica, revisions: list[str]) -> ReplicaReading:
        devices = ",".join(map(str, replica.devices))
        place = f"{replica.node} [{devices}]" if devices else replica.engine_url or replica.node
        self.places[replica.replica_id] = place
        self.engines.update(filter(None, [replica.engine]))
        if replica.HasField("load"):
            made = replica.load.generated_tokens
            before = self._made.get(replica.replica_id, made)
            self._tokens += made - before if made >= before else made  # its engine restarted
            self._made[replica.replica_id] = made
        held = (r for r in reversed(revisions) if f"{self.job_id}/{r}" in replica.revisions)
        ready = replica.state == resources.REPLICA_STATE_READY
        return ReplicaReading(ready, replica.load.running_sequences, next(held, BASE_REVISION))


def _step(frames: list[Frame]) -> Step:
    first, last = frames[0], frames[-1]
    most = last.tokens - TAIL_SHARE * (last.tokens - first.tokens)
    tail = frames[bisect.bisect_left(frames, most, key=lambda frame: frame.tokens)]
    return Step(first.at_s, tail.at_s if last.tokens > first.tokens else last.at_s, last.at_s)
