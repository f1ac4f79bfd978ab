"""Sends waiting sequences to replicas that have room for them, in turn."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import cast

from rollpool.dispatcher.core.attempt import Attempt
from rollpool.dispatcher.core.fleet import Fleet
from rollpool.dispatcher.core.jobs import Job, Revision
from rollpool.dispatcher.core.outbox import Outbox
from rollpool.dispatcher.core.placement import Placement
from rollpool.dispatcher.core.queue import Lane, Queue, next_lane
from rollpool.dispatcher.core.replica import KV_HEADROOM_TOKENS, Replica
from rollpool.dispatcher.core.request import Sequence
from rollpool.dispatcher.routing import Choice, Demand, Target

# Once others have gone ahead of a lane for this long, a replica is left to empty for it.
PASSED_OVER_LIMIT_S = 1.0
# A prompt token costs an engine about this share of an output token.
PROMPT_TOKEN_CHARGE = 1 / 64
# A request remembers where this many of its sequences went.
MAX_WARM_REPLICAS = 8


class Sender:
    def __init__(
        self, fleet: Fleet, queue: Queue, placement: Placement, outbox: Outbox, rng: random.Random
    ) -> None:
        self._fleet, self._queue, self._outbox = fleet, queue, outbox
        self._placement = placement
        self._next_id = rng.getrandbits(62)
        self._holds: dict[Lane, list[Replica]] = {}
        self.lora = False
        self.first_sends = 0  # of sequences with no token yet, as placed by default

    def fill(self, now_s: float) -> None:
        """Sends until every lane is empty or held back. Costs the lanes, not what is in them."""
        for lane in [lane for lane in self._holds if not lane.requests]:
            self._end_hold(lane)
        lanes = list(self._queue.lanes())
        self._placement.contested = len(lanes) > 1
        held_back: list[Lane] = []
        while lanes:
            lane = next_lane(lanes)
            if reason := self._send_first(now_s, lane):
                lane.wait_reason = reason
                held_back.append(lane)
                lanes.remove(lane)
                self._hold_if_starving(now_s, lane)
                continue
            lane.moved_s, lane.passed_over_s = now_s, None
            if lane in self._holds:
                self._end_hold(lane)
            if not lane.requests:
                lanes.remove(lane)
            while held_back:
                passed = held_back.pop()
                passed.passed_over_s = passed.passed_over_s or now_s

    def _send_first(self, now_s: float, lane: Lane) -> str:
        """Sends the lane's next sequence, or says what it waits for."""
        revision = lane.revision
        if revision is None:
            return "pool_manager"
        placement = self._placement if self._placement.applies else None
        if placement and lane.full_at == self._fleet.openings:
            return lane.wait_reason
        request = placement.next_request(lane) if placement else lane.first
        sequence = request.unfold()[1][0]
        demand = _demand(sequence, revision)
        usable = self.usable(now_s, lane.job, revision.digest, lane.key.partition, lane)
        if sequence.failed_on:
            usable = self._avoiding(sequence.failed_on, lane, usable)
        choose = placement.choose if placement else self._choose
        chosen = choose(lane, sequence, demand, usable)
        if isinstance(chosen, str):
            lane.full_at = self._fleet.openings if chosen == "capacity" else None
            return self._why_unusable(now_s, lane, revision) if chosen == "no_replica" else chosen
        sequence.request.sent_s = sequence.request.sent_s or now_s
        if isinstance(chosen, list):
            self._send(lane, sequence, revision, demand, chosen)
        else:
            choice, kv_growth = chosen
            self._note_placed(
                now_s, self._send(lane, sequence, revision, demand, [choice]), kv_growth
            )
        return ""

    def usable(
        self, now_s: float, job: Job, digest: str, partition: str, lane: Lane | None = None
    ) -> Callable[[Replica], bool]:
        """Whether a replica may be given work on these weights, room aside."""
        isolated, lora = lane and lane.key.isolated, self.lora
        always_wanted = lora and not digest
        resting = job.resting(now_s) if job.breakers else ()

        def usable(replica: Replica) -> bool:
            return (
                digest in replica.digests
                and replica.ready
                and (always_wanted or digest in replica.wanted)
                and replica.rests_until_s <= now_s
                and replica.id not in resting
                and not replica.isolating
                and (replica.held_for is None or replica.held_for is lane)
                and (not partition or replica.partition == partition)
                and (not isolated or replica.idle)
                and (not lora or _has_adapter_slot(replica, digest))
            )

        return usable

    def _avoiding(
        self, avoided: str, lane: Lane, usable: Callable[[Replica], bool]
    ) -> Callable[[Replica], bool]:
        """Rules the replica out if its stage has another."""
        for stage in self._fleet.stages(lane):
            others = [replica for replica in stage if replica.id != avoided]
            if len(others) < len(stage) and any(map(usable, others)):
                return lambda replica: replica.id != avoided and usable(replica)
        return usable

    def _choose(
        self, lane: Lane, sequence: Sequence, demand: Demand, usable: Callable[[Replica], bool]
    ) -> list[Choice] | str:
        """A replica, or a prefill and a decode replica; or the check that holds the sequence."""
        choose, key = self._fleet.router.choose, lane.key
        check = cast("Callable[[Target], bool]", usable)
        first = choose(key.prefill, demand, check)
        if isinstance(first, str):
            return first
        # Prompt logprobs come only from the replica that prefills, so such a request stays there.
        if first.target.mode == "plain" or sequence.request.scores_prompt:
            return [first]
        second = choose(key.decode, demand, check)
        if not isinstance(second, str):
            return [first, second]
        plain = choose(key.prefill, demand, lambda r: r.mode == "plain" and check(r))
        return second if isinstance(plain, str) else [plain]

    def _send(
        self, lane: Lane, sequence: Sequence, revision: Revision, demand: Demand, legs: list[Choice]
    ) -> Attempt:
        self._queue.take(sequence)
        request, job = sequence.request, lane.job
        attempt = None
        for choice in reversed(legs):
            replica = cast("Replica", choice.target)
            self._fleet.router.commit(choice, demand)
            self._next_id += 1
            attempt = Attempt(
                id=self._next_id,
                sequence=sequence,
                replica=replica,
                load_id=replica.load_id,
                revision=revision,
                start=sequence.made,
                kv_tokens=demand.kv_need,
                prefill_tokens=choice.uncached_tokens if choice is legs[0] else 0,
                decode_leg=attempt,
                alone=lane.key.isolated,
            )
            attempt.reserve()
        assert attempt
        sequence.attempt, sequence.bound_for = attempt, None
        request.running += 1
        request.last_number = revision.number
        job.running += 1
        job.charged_tokens += legs[0].uncached_tokens * PROMPT_TOKEN_CHARGE
        job.normal_streak = 0 if request.background else job.normal_streak + 1
        self._outbox.start(attempt)
        return attempt

    def _note_placed(self, now_s: float, attempt: Attempt, kv_growth: int) -> None:
        replica, request = attempt.replica, attempt.sequence.request
        attempt.set_aside(kv_growth)
        if not request.scores_prompt:  # whose first token comes only with its last
            attempt.sent_s, attempt.prefill_ahead = now_s, replica.pending_prefill
        self.first_sends += not attempt.start
        request.warm_on = (replica, *request.warm_on[: MAX_WARM_REPLICAS - 1])

    def _why_unusable(self, now_s: float, lane: Lane, revision: Revision) -> str:
        """The wait reason of the first stage in which no replica may be given the lane's work."""
        usable = self.usable(now_s, lane.job, revision.digest, lane.key.partition, lane)
        for stage in self._fleet.stages(lane):
            if any(usable(replica) for replica in stage):
                continue
            serving = [replica for replica in stage if replica.serving]
            holding = [
                replica
                for replica in serving
                if revision.digest in replica.digests
                and (self.lora or revision.digest in replica.wanted)
            ]
            if not holding:
                return "weights" if serving else "no_replica"
            if lane.key.isolated:
                return "isolation"
            resting = lane.job.resting(now_s)
            if all(r.rests_until_s > now_s or r.id in resting for r in holding):
                return "backoff"
            if not any(_has_adapter_slot(replica, revision.digest) for replica in holding):
                return "adapter_slot"
            return "capacity"
        return "no_replica"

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
                and revision.digest in replica.digests
                and (self.lora or revision.digest in replica.wanted)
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
            self._fleet.openings += 1


def _demand(sequence: Sequence, revision: Revision) -> Demand:
    request = sequence.request
    input_tokens = request.prompt_tokens + sequence.made
    left = None if request.max_tokens is None else request.max_tokens - sequence.made
    return Demand(
        prompt=request.prompt,
        input_tokens=input_tokens,
        max_new_tokens=left,
        kv_need=input_tokens
        + (KV_HEADROOM_TOKENS if left is None else min(left, KV_HEADROOM_TOKENS)),
        digest=revision.digest,
        session=request.session,
    )


def _has_adapter_slot(replica: Replica, digest: str) -> bool:
    running = replica.running_digests
    if not digest or not replica.max_loras or digest in running:
        return True
    return len(running) - ("" in running) < replica.max_loras
