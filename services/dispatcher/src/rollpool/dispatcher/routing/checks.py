"""Whether a replica may take one more sequence. No policy can overrule a check.

Checks read counters that rise as sequences are chosen, so a burst cannot pass on a stale report.
A budget that we use none of admits anything: a request larger than the budget runs alone.
"""

from __future__ import annotations

from rollpool.common.config import RoutingConfig
from rollpool.dispatcher.routing.buckets import Bucket
from rollpool.dispatcher.routing.prefixes import PrefixIndex
from rollpool.dispatcher.routing.target import Demand, Target

NO_REPLICA = "no_replica"
CAPACITY = "capacity"
PENDING_PREFILL = "pending_prefill"
IN_FLIGHT_LIMIT = "in_flight_limit"


class Checks:
    """The checks of one bucket."""

    def __init__(self, config: RoutingConfig, bucket: Bucket, prefixes: PrefixIndex) -> None:
        self._capacity = config.capacity_check
        self._max_in_flight = config.max_in_flight
        self._max_pending_prefill_tokens = bucket.max_pending_prefill_tokens
        self._prefixes = prefixes

    def refusal(self, target: Target, demand: Demand) -> str | None:
        """The check that holds the sequence back, if any does."""
        # Even on an engine that others keep full, so that their traffic cannot starve ours.
        if not target.in_flight:
            return None
        if self._max_in_flight and target.in_flight >= self._max_in_flight:
            return IN_FLIGHT_LIMIT
        if self._capacity and (
            0 < target.max_sequences <= target.in_flight + target.foreign_sequences
            or 0 < target.kv_tokens < target.kv_reserved + target.foreign_kv + demand.kv_need
        ):
            return CAPACITY
        if self._max_pending_prefill_tokens and target.pending_prefill:
            room_tokens = self._max_pending_prefill_tokens - target.pending_prefill
            if self._prefixes.uncached_tokens(target, demand) > room_tokens:
                return PENDING_PREFILL
        return None
