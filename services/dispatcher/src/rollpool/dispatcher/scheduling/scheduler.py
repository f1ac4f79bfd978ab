"""The one path that every sequence takes: order, then filters, then a policy's choice."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from rollpool.dispatcher.scheduling import filters
from rollpool.dispatcher.scheduling.fleet import Fleet
from rollpool.dispatcher.scheduling.loading import Loading
from rollpool.dispatcher.scheduling.order import Queue, is_behind, next_lane, next_request
from rollpool.dispatcher.scheduling.records import (
    Lane,
    Replica,
    Request,
    Revision,
    Sequence,
    Standing,
)
from rollpool.dispatcher.scheduling.residency import Residency
from rollpool.dispatcher.scheduling.router import Choice
from rollpool.dispatcher.scheduling.target import KV_HEADROOM_TOKENS, Demand

# Once others have gone ahead of a lane for this long, a replica is left to empty for it.
PASSED_OVER_LIMIT_S = 1.0
# KV is set aside for this share of what a sequence is expected to make. The rest comes from
# sequences that end meanwhile.
GROWTH_SHARE = 0.3
# Nothing leaves and no lease is renewed during a pass, so it ends after a fraction of a second.
MAX_PASS_SENDS = 2048


class Send(msgspec.Struct):
    sequence: Sequence
    revision: Revision
    demand: Demand
    legs: list[Choice]  # a replica, or a prefill and a decode replica
    alone: bool


class Scheduler:
    def __init__(self, fleet: Fleet, queue: Queue, residency: Residency) -> None:
        self._fleet, self._queue, self._residency = fleet, queue, residency
        self._holds: dict[Lane, list[Replica]] = {}
        self.cut_short = False  # whether the last pass ended at its limit

    def sends(self, now_s: float, changes: object) -> Iterator[Send]:
        """One pass, until every lane is empty or held back. Start each send before the next.

        It costs the lanes, not what is in them. A lane that found no room looks again only when
        it has changed, or `changes` has.
        """
        for lane in [lane for lane in self._holds if not lane.requests]:
            self._end_hold(lane)
        lanes = list(self._queue.lanes())
        held_back: list[Lane] = []
        claims: dict[Replica, int] = {}
        loading, sent = Loading(now_s, self._fleet), 0
        while lanes and sent < MAX_PASS_SENDS:
            lane = next_lane(lanes)
            full = lane.wants_room and lane.full_as_of == (changes, lane.unsent, len(self._holds))
            send = lane.wait_reason if full else self._choose(now_s, lane, claims, loading)
            if isinstance(send, str):
                lane.wait_reason, lane.full_as_of = send, (changes, lane.unsent, len(self._holds))
                lanes.remove(lane)
                for later in [each for each in lanes if self._waits_for(each, lane)]:
                    later.wait_reason = send
                    lanes.remove(later)
                outside = lane.wants_room and lane.key.standing is Standing.OUTSIDE
                if lanes and (outside or send == "residency"):
                    need = self._residency.need_tokens(self._next_request(lane))
                    claims = dict.fromkeys(self._fleet.stages(lane)[0], need) | claims
                if send != "residency":  # residents go ahead of it by right
                    held_back.append(lane)
                    self._hold_if_starving(now_s, lane)
                continue
            for leg in send.legs:
                self._fleet.router.commit(leg, send.demand)
            yield send
            sent += 1
            lane.moved_s, lane.passed_over_s, lane.full_as_of = now_s, None, None
            if lane in self._holds:
                self._end_hold(lane)
            if not lane.requests:
                lanes.remove(lane)
            while held_back:
                passed = held_back.pop()
                passed.passed_over_s = passed.passed_over_s or now_s
        self.cut_short = bool(lanes)

    def _waits_for(self, later: Lane, lane: Lane) -> bool:
        behind = lane.wants_room and is_behind(later, lane, self._fleet.lora)
        return behind and later not in self._holds

    def _next_request(self, lane: Lane) -> Request:
        fleet = self._fleet
        return lane.first if fleet.steps.quick else next_request(lane, len(fleet.replicas))

    def _choose(
        self, now_s: float, lane: Lane, claims: dict[Replica, int], loading: Loading
    ) -> Send | str:
        """Where the lane's next sequence goes, or what it waits for."""
        fleet, key, revision = self._fleet, lane.key, lane.revision
        if revision is None:
            return "pool_manager"
        request = self._next_request(lane)
        sequence = request.unfold()[1][0]
        demand = self._demand(sequence, revision, key.partition)
        # While a group waits for every replica, spreading one only repeats a long prompt.
        if len(lane.requests) > len(fleet.replicas):
            demand.spreads = request.prompt_tokens <= demand.left_tokens
        if fleet.loading and loading.keeps(lane, demand):
            return "weights"
        usable = filters.usable_for(
            now_s, lane.job, revision.digest, key.partition, fleet.lora, lane
        )
        if sequence.failed_on:
            usable = filters.avoiding(sequence.failed_on, fleet.stages(lane), usable)

        roomy, resident = usable, key.standing is Standing.RESIDENT
        if fleet.config.capacity_check:
            roomy = self._residency.narrow(now_s, usable, request, claims)
        legs = self._legs(lane, sequence, demand, roomy, usable)
        if isinstance(legs, str) and roomy is not usable and (resident or legs == "no_replica"):
            legs = self._legs(lane, sequence, demand, usable, usable)
            if legs != "no_replica" and not resident:
                return "residency"
        if not isinstance(legs, str):
            return Send(sequence, revision, demand, legs, key.isolated)
        for stage in fleet.stages(lane) if legs == "no_replica" else ():
            if not any(map(usable, stage)):
                return filters.why_unusable(now_s, lane, revision.digest, fleet.lora, stage)
        return legs

    def _legs(
        self,
        lane: Lane,
        sequence: Sequence,
        demand: Demand,
        prefills: filters.Usable,
        decodes: filters.Usable,
    ) -> list[Choice] | str:
        """Residents stay where their prompts are prefilled, since that is where they are cached."""
        choose, key = self._fleet.router.choose, lane.key
        first = choose(key.prefill, demand, prefills)
        if isinstance(first, str):
            return first
        # Prompt logprobs come only from the replica that prefills, so such a request stays there.
        if first.target.mode == "plain" or sequence.request.scores_prompt:
            return [first]
        second = choose(key.decode, demand, decodes)
        if not isinstance(second, str):
            return [first, second]
        plain = choose(key.prefill, demand, lambda r: r.mode == "plain" and prefills(r))
        return second if isinstance(plain, str) else [plain]

    def _demand(self, sequence: Sequence, revision: Revision, partition: str) -> Demand:
        request = sequence.request
        input_tokens = request.prompt_tokens + sequence.made
        most = None if request.max_tokens is None else request.max_tokens - sequence.made
        headroom = KV_HEADROOM_TOKENS if most is None else min(most, KV_HEADROOM_TOKENS)
        left = 0.0 if self._fleet.steps.quick else sequence.left_tokens
        return Demand(
            prompt=request.prompt,
            input_tokens=input_tokens,
            max_new_tokens=most,
            kv_need=input_tokens + headroom,
            digest=revision.digest,
            session=request.session,
            partition=partition,
            left_tokens=left,
            kv_growth=max(0, int(GROWTH_SHARE * left) - KV_HEADROOM_TOKENS),
            siblings=request.running_on or {},
            home=request.conversation.home if request.conversation else None,
            bound_for=sequence.bound_for,
        )

    def _hold_if_starving(self, now_s: float, lane: Lane) -> None:
        if lane.passed_over_s is None or now_s - lane.passed_over_s < PASSED_OVER_LIMIT_S:
            return
        self._end_hold(lane)
        revision, request = lane.revision, lane.first
        if revision is None:
            return
        length = request.prompt_tokens + (request.max_tokens or 0)
        chosen, resting = [], lane.job.resting(now_s)
        for stage in self._fleet.stages(lane):
            fitting = [
                replica
                for replica in stage
                if replica.ready
                and replica.id not in resting
                and replica.held_for is None
                and not replica.probe_id
                and filters.holds(replica, revision.digest, self._fleet.lora)
                and length <= (replica.max_context or length)
            ]
            if not fitting:
                return  # emptying a replica would not help
            chosen.append(min(fitting, key=lambda replica: replica.kv_reserved))
        self._holds[lane] = chosen
        for replica in chosen:
            replica.held_for = lane

    def _end_hold(self, lane: Lane) -> None:
        for replica in self._holds.pop(lane, ()):
            replica.held_for = None
