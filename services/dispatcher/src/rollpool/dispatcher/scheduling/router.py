"""One pool's routing: the first fitting bucket with a member that passes every check wins.

`choose` changes nothing that a later choice depends on but the random state, so its caller may
drop a choice, as it does when only one leg of a prefill/decode pair has room.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from rollpool.common.config import RoutingConfig, Stage
from rollpool.dispatcher.scheduling.buckets import Bucket, build_tables
from rollpool.dispatcher.scheduling.estimates import Estimates
from rollpool.dispatcher.scheduling.filters import RoomChecks
from rollpool.dispatcher.scheduling.policies import POLICIES
from rollpool.dispatcher.scheduling.prefixes import PrefixIndex
from rollpool.dispatcher.scheduling.step_model import StepModel
from rollpool.dispatcher.scheduling.target import Demand, Target

_MAX_BUCKETS_NAMED = 8  # in one error message


class Choice(msgspec.Struct):
    target: Target
    bucket: Bucket
    uncached_tokens: int  # what sending it adds to the target's pending_prefill


class Router:
    def __init__(
        self, config: RoutingConfig, rng: random.Random, steps: StepModel, split: bool = False
    ) -> None:
        self._tables = build_tables(config, split)
        buckets = [bucket for table in self._tables.values() for bucket in table]
        self._prefixes = PrefixIndex()
        estimates = Estimates(steps, self._prefixes)
        self._policies = {b: POLICIES[b.policy](rng, estimates) for b in buckets}
        self._rooms = {b: RoomChecks(config, b, self._prefixes) for b in buckets}
        self._targets: list[Target] = []
        self._auto_buckets: dict[Target, tuple[str, ...]] = {}

    def set_targets(self, targets: Sequence[Target]) -> None:
        """Call it when the replicas, their labels or their modes change."""
        staying = {target.id for target in targets}
        for target in self._targets:
            if target.id not in staying:
                self.forget(target)
        self._targets = list(targets)
        self._prefixes.share_among(len(targets))
        for bucket, policy in self._policies.items():
            policy.set_members([target for target in targets if bucket.has_member(target)])
        self._auto_buckets.clear()

    def fitting(
        self, stage: Stage, input_tokens: int, max_new_tokens: int | None, pool_context: int
    ) -> tuple[Bucket, ...]:
        """The buckets whose bounds hold, by rank and then id. With none it can never run."""
        table = self._tables[stage]
        if len(table) == 1 and not table[0].bounds:
            return table
        sequence_tokens = _sequence_tokens(input_tokens, max_new_tokens, pool_context)
        return tuple(b for b in table if not b.broken_bound(input_tokens, sequence_tokens))

    def why_no_fit(
        self, stage: Stage, input_tokens: int, max_new_tokens: int | None, pool_context: int
    ) -> str:
        sequence_tokens = _sequence_tokens(input_tokens, max_new_tokens, pool_context)
        causes = [
            f"{bucket.id!r} has {bound.key} {bound.tokens}"
            for bucket in self._tables[stage]
            if (bound := bucket.broken_bound(input_tokens, sequence_tokens))
        ]
        if len(causes) > _MAX_BUCKETS_NAMED:
            causes[_MAX_BUCKETS_NAMED:] = [f"and {len(causes) - _MAX_BUCKETS_NAMED} more"]
        output = "no max_tokens" if max_new_tokens is None else f"max_tokens {max_new_tokens}"
        return (
            f"no {stage} bucket fits {input_tokens} input tokens with {output} "
            f"(up to {sequence_tokens} tokens in all): {'; '.join(causes)}"
        )

    def members(self, buckets: tuple[Bucket, ...]) -> list[Target]:
        return list({t.id: t for b in buckets for t in self._policies[b].members}.values())

    def auto_buckets(self, target: Target) -> tuple[str, ...]:
        """The ids of the buckets that it is in, unless one of them names a policy."""
        if target not in self._auto_buckets:
            buckets = [b for b, policy in self._policies.items() if policy.has_member(target)]
            named = any(bucket.policy != "auto" for bucket in buckets)
            self._auto_buckets[target] = () if named else tuple(bucket.id for bucket in buckets)
        return self._auto_buckets[target]

    def choose(
        self, buckets: tuple[Bucket, ...], demand: Demand, usable: Callable[[Any], bool]
    ) -> Choice | str:
        """Where the sequence should go now, or why it must wait.

        `usable` is the caller's word on all but room, such as whether a replica holds the weights.
        """
        for bucket in buckets:
            if target := self._pick(bucket, demand, usable):
                if self._uses_prefixes(demand):
                    return Choice(target, bucket, self._prefixes.uncached_tokens(target, demand))
                return Choice(target, bucket, demand.input_tokens)
        # The reason is the first candidate's, so that it does not flicker with a policy's state.
        for bucket in buckets:
            for target in filter(usable, self._policies[bucket].members):
                if (reason := self._rooms[bucket].refusal(target, demand)) != "no_replica":
                    return reason or "no_replica"
        return "no_replica"

    def commit(self, choice: Choice, demand: Demand) -> None:
        """The sequence is sent."""
        self._policies[choice.bucket].commit(choice.target, demand)
        if self._uses_prefixes(demand):
            self._prefixes.add(choice.target, demand)

    def forget(self, target: Target) -> None:
        """The replica's cache is gone: it restarted, switched weights or left."""
        self._prefixes.forget(target)
        for policy in self._policies.values():
            policy.forget(target)

    def _pick(self, bucket: Bucket, demand: Demand, usable: Callable[[Any], bool]) -> Target | None:
        refusal = self._rooms[bucket].refusal
        return self._policies[bucket].pick(demand, lambda t: not refusal(t, demand) and usable(t))

    def _uses_prefixes(self, demand: Demand) -> bool:
        for bucket, policy in self._policies.items():
            if bucket.max_pending_prefill_tokens or policy.uses_prefixes(demand):
                return True
        return False


def _sequence_tokens(input_tokens: int, max_new_tokens: int | None, pool_context: int) -> int:
    if max_new_tokens is None:
        return max(pool_context, input_tokens + 1)
    return input_tokens + max_new_tokens
