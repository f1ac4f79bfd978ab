"""Whether a replica may take a sequence. No policy can overrule a filter.

Checks read counters that rise as sequences are chosen, so a burst cannot pass on a stale report.
A budget that we use none of admits anything: a request larger than the budget runs alone.
"""

from __future__ import annotations

from collections.abc import Callable

from rollpool.common.config import RoutingConfig
from rollpool.dispatcher.scheduling.buckets import Bucket
from rollpool.dispatcher.scheduling.prefixes import PrefixIndex, whole_block_tokens
from rollpool.dispatcher.scheduling.records import Job, Lane, Replica
from rollpool.dispatcher.scheduling.target import Demand, Target

Usable = Callable[[Replica], bool]


class RoomChecks:
    """The checks of one bucket."""

    def __init__(self, config: RoutingConfig, bucket: Bucket, prefixes: PrefixIndex) -> None:
        self._capacity = config.capacity_check
        self._max_in_flight = config.max_in_flight
        self._max_pending_prefill_tokens = bucket.max_pending_prefill_tokens
        self._prefixes = prefixes

    def refusal(self, target: Target, demand: Demand) -> str | None:
        """The check that holds the sequence back, if any does."""
        if 0 < target.max_context < demand.input_tokens + (demand.max_new_tokens or 1):
            return "no_replica"
        # Even on an engine that others keep full, so that their traffic cannot starve ours.
        if not target.in_flight:
            return None
        if self._max_in_flight and target.in_flight >= self._max_in_flight:
            return "in_flight_limit"
        if self._capacity:
            kv = target.kv_taken + demand.kv_need + demand.kv_growth
            if target in demand.siblings and target.caches:
                kv -= whole_block_tokens(demand.prompt)
            if 0 < target.kv_tokens < kv or 0 < target.max_sequences <= target.sequences:
                return "capacity"
        if self._max_pending_prefill_tokens and target.pending_prefill:
            room_tokens = self._max_pending_prefill_tokens - target.pending_prefill
            if self._prefixes.uncached_tokens(target, demand) > room_tokens:
                return "pending_prefill"
        return None


def holds(replica: Replica, digest: str, lora: bool) -> bool:
    """Whether it has these weights, and is not about to give them up."""
    return digest in replica.digests and (digest in replica.wanted or (lora and not digest))


def usable_for(
    now_s: float, job: Job, digest: str, partition: str, lora: bool, lane: Lane | None = None
) -> Usable:
    """Whether a replica may be given work on these weights, room aside."""
    isolated = lane and lane.key.isolated
    resting = job.resting(now_s) if job.breakers else ()

    def usable(replica: Replica) -> bool:
        return (
            replica.ready
            and holds(replica, digest, lora)
            and replica.rests_until_s <= now_s
            and replica.id not in resting
            and not replica.isolating
            and (replica.held_for is None or replica.held_for is lane)
            and (not partition or replica.partition == partition)
            and (not isolated or replica.idle)
            and (not lora or _has_adapter_slot(replica, digest))
        )

    return usable


def avoiding(avoided: str, stages: list[list[Replica]], usable: Usable) -> Usable:
    """Rules the replica out if its stage has another."""
    for stage in stages:
        others = [replica for replica in stage if replica.id != avoided]
        if len(others) < len(stage) and any(map(usable, others)):
            return lambda replica: replica.id != avoided and usable(replica)
    return usable


def why_unusable(now_s: float, lane: Lane, digest: str, lora: bool, stage: list[Replica]) -> str:
    """The wait reason of a lane for which no replica of this stage is usable."""
    serving = [replica for replica in stage if replica.serving]
    holding = [replica for replica in serving if holds(replica, digest, lora)]
    if not holding:
        return "weights" if serving else "no_replica"
    if lane.key.isolated:
        return "isolation"
    resting = lane.job.resting(now_s)
    if all(replica.rests_until_s > now_s or replica.id in resting for replica in holding):
        return "backoff"
    if not any(_has_adapter_slot(replica, digest) for replica in holding):
        return "adapter_slot"
    return "capacity"


def _has_adapter_slot(replica: Replica, digest: str) -> bool:
    running = replica.running_digests
    if not digest or not replica.max_loras or digest in running:
        return True
    return len(running) - ("" in running) < replica.max_loras
