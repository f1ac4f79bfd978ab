"""The default choice of a lane's next sequence and of its replica. Every check still holds.

One sample of each group goes first, since it tells how long the others will be; then the longest
expected. Each goes where a step is shortest, and only if the KV that it will grow into is free.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain, islice

from rollpool.dispatcher.admission import Admission
from rollpool.dispatcher.core.fleet import Fleet
from rollpool.dispatcher.core.pace import Pace, Terms
from rollpool.dispatcher.core.queue import Lane
from rollpool.dispatcher.core.replica import KV_HEADROOM_TOKENS, Replica
from rollpool.dispatcher.core.request import Request, Sequence
from rollpool.dispatcher.core.window import Rank, Window
from rollpool.dispatcher.routing import Choice, Demand

# A window holds this many requests for each replica: a whole RL step, where memory is tight.
WINDOW_REQUESTS_PER_REPLICA = 64
# Expected lengths within this factor of each other count as equal, and go oldest first.
SAME_LENGTH = 1.1
# The best of this many replicas with room is as good as the best of all, and costs less to find.
COMPARED_REPLICAS = 8
# KV is set aside for this share of what a sequence is expected to make. The rest comes from
# sequences that end meanwhile.
GROWTH_SHARE = 0.3
# A group stays on one replica if a prefill of its prompt takes this share of a sample's steps.
TOGETHER_PREFILL_SHARE = 0.01
# A larger group goes in parts of this many, which have saved most of the prefill already.
TOGETHER_SAMPLES = 8
# Such a group waits for a replica with room for all of it, up to this share of the replica.
TOGETHER_ROOM_SHARE = 0.25
# A group's samples are long together, so each counts as this many sequences against the next.
SIBLING_WEIGHT = 4

_MOVED, _UNSAMPLED, _SAMPLED = range(3)
# Before any step has been timed: the fewest sequences, then the least KV.
_UNTIMED = Terms(0.0, 1.0, 1e-9)


class Placement:
    def __init__(self, fleet: Fleet, admission: Admission, pace: Pace) -> None:
        self._fleet, self._admission, self._pace = fleet, admission, pace
        self._turn = 0
        self.contested = False  # other lanes would take any room that one waited to add up

    @property
    def applies(self) -> bool:
        return self._fleet.unconfigured and not self._pace.quick

    def next_request(self, lane: Lane) -> Request:
        if not lane.window:
            size = WINDOW_REQUESTS_PER_REPLICA * len(self._fleet.replicas)
            lane.window = Window(lane.requests, size, self._rank)
        return lane.window.first()

    def left_tokens(self, sequence: Sequence) -> float:
        """How many more tokens it is expected to make."""
        expected = self._admission.expected_tokens(sequence.request.ticket, sequence.index)
        return max(1.0, expected - sequence.made)

    def choose(
        self, lane: Lane, sequence: Sequence, demand: Demand, usable: Callable[[Replica], bool]
    ) -> tuple[Choice, int] | str:
        """The replica and the KV to set aside there, or the check that holds the sequence back."""
        request, bucket, left = sequence.request, lane.key.prefill[0], self.left_tokens(sequence)
        refusal, checked = self._fleet.router.refusal, self._fleet.config.capacity_check
        growth = max(0, int(GROWTH_SHARE * left) - KV_HEADROOM_TOKENS) if checked else 0
        kv_need = demand.kv_need + growth
        together = not sequence.made and self._stays_together(request, left)
        wanted: tuple[Replica, ...] = ()
        if sequence.bound_for:
            wanted = (sequence.bound_for,)
        elif together and sequence.index % TOGETHER_SAMPLES:
            wanted = request.warm_on

        def admits(replica: Replica) -> bool:
            return usable(replica) and refusal(bucket, replica, demand) is None

        replica = next((r for r in wanted if admits(r)), None)
        if replica is None:
            waits = together and not self.contested
            count = min(request.unsent_count, TOGETHER_SAMPLES) if waits else 1
            replica = self._shortest_step(request, demand, kv_need, count if checked else 0, admits)
        if replica is None:
            reasons = (refusal(bucket, r, demand) for r in self._fleet.replicas if usable(r))
            return next((why or "capacity" for why in reasons if why != "no_replica"), "no_replica")
        uncached = sequence.made if replica in request.warm_on else demand.input_tokens
        return Choice(replica, bucket, uncached), growth

    def _shortest_step(
        self,
        request: Request,
        demand: Demand,
        kv_need: int,
        count: int,
        admits: Callable[[Replica], bool],
    ) -> Replica | None:
        """Among the next few in turn that have room for `count` such sequences."""
        replicas = self._fleet.replicas
        base_s, sequence_s, kv_token_s = self._pace.terms or _UNTIMED
        base_s += sequence_s + kv_token_s * demand.kv_need
        turn = self._turn % len(replicas)
        best, best_s, compared = None, math.inf, 0
        for replica in chain(islice(replicas, turn, None), islice(replicas, turn)):
            sequences = replica.in_flight + replica.foreign_sequences
            kv = replica.kv_reserved + replica.kv_growth + replica.foreign_kv
            if count and replica.in_flight:
                if 0 < replica.kv_tokens < kv + kv_need:
                    continue
                if count > 1 and not _has_room_for_group(replica, kv, kv_need, count):
                    continue
            sequences += SIBLING_WEIGHT * request.warm_on.count(replica)
            step_s = replica.gauge.slowness * (base_s + sequence_s * sequences + kv_token_s * kv)
            if step_s < best_s:
                if not admits(replica):
                    continue
                best, best_s = replica, step_s
            compared += 1
            if compared == COMPARED_REPLICAS:
                break
        if best:
            self._turn = turn + (COMPARED_REPLICAS if len(replicas) > COMPARED_REPLICAS else 1)
        return best

    def _stays_together(self, request: Request, left_tokens: float) -> bool:
        prefill_steps = request.prompt_tokens / self._pace.prefill_tokens_per_step
        return request.n > 1 and prefill_steps >= TOGETHER_PREFILL_SHARE * left_tokens

    def _rank(self, request: Request) -> Rank:
        if request.unsent is None:
            left = max(1.0, self._admission.expected_tokens(request.ticket, 0))
        elif request.unsent[0].bound_for:
            return _MOVED, 0, request.order
        else:
            left = self.left_tokens(request.unsent[0])
        first = not request.warm_on or self._stays_together(request, left)
        return _UNSAMPLED if first else _SAMPLED, -int(math.log(left, SAME_LENGTH)), request.order


def _has_room_for_group(replica: Replica, kv: int, kv_need: int, count: int) -> bool:
    group_kv = min(count * kv_need, TOGETHER_ROOM_SHARE * replica.kv_tokens)
    places = min(count, TOGETHER_ROOM_SHARE * replica.max_sequences)
    return not (
        0 < replica.kv_tokens < kv + group_kv
        or 0 < replica.max_sequences < replica.sequences + places
    )
