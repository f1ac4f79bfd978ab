"""Learns how many tokens a second each replica can make, and what its engine holds.

A replica's capacity falls only while work was waiting for it. Light load, and so throttling, can
raise the estimate but never lower it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

# Ten missed reports. Counts older than this say nothing about an engine.
STALE_AFTER_S = 5.0
# Throughput is measured over at least this long, so that one engine step more or less is noise.
_MIN_INTERVAL_S = 1.0
# Capacity depends on the lengths being served, so it follows them within a fraction of a horizon.
_HALF_LIFE_S = 4.0


@dataclass(slots=True)
class Telemetry:
    """One replica that can decode."""

    replica_id: str
    partition: str
    age_s: float | None  # of the engine's four figures that follow; None if there are none
    running: int
    waiting: int
    kv_usage: float
    generated_tokens: int
    max_sequences: int
    in_flight: int  # our attempts on it
    saturated: bool  # sequences were waiting at the dispatcher for room


@dataclass(slots=True)
class Supply:
    """The sums over a partition's replicas."""

    replicas: int = 0
    fresh_replicas: int = 0
    tokens_per_s: float = 0.0
    running: int = 0  # our sequences that engines are decoding
    # Sequences that engines hold beyond our attempts: other callers' work.
    foreign_running: int = 0
    foreign_waiting: int = 0
    saturated: bool = False
    busy: bool = False

    def is_known(self) -> bool:
        return self.tokens_per_s > 0 and 2 * self.fresh_replicas > self.replicas


@dataclass(slots=True)
class _Replica:
    tokens_per_s: float = 0.0
    proven: bool = False  # whether that was measured while work waited, or is only a lower bound
    mark: tuple[float, int] | None = None  # the time and token count where this interval began
    saturated: bool = False  # throughout this interval
    excess: int = 0  # the engine's sequences less our attempts, last time
    foreign: int = 0

    def observe(self, now_s: float, report: Telemetry) -> None:
        if report.age_s is None or report.age_s > STALE_AFTER_S:
            self.mark, self.excess, self.foreign = None, 0, 0
            return
        # The engine's counts are older than ours, so only an excess that lasts is someone else's.
        excess = max(0, report.running + report.waiting - report.in_flight)
        self.foreign, self.excess = min(excess, self.excess), excess

        time_s, saturated = now_s - report.age_s, _is_saturated(report)
        self.saturated &= saturated
        if self.mark is not None:
            elapsed_s, tokens = time_s - self.mark[0], report.generated_tokens - self.mark[1]
            if abs(elapsed_s) < _MIN_INTERVAL_S:
                return
            # A counter that stood still or started again measures nothing.
            if elapsed_s > 0 and tokens > 0:
                self._measure(tokens / elapsed_s, elapsed_s)
        self.mark, self.saturated = (time_s, report.generated_tokens), saturated

    def _measure(self, tokens_per_s: float, elapsed_s: float) -> None:
        if not self.proven:
            self.tokens_per_s = max(self.tokens_per_s, tokens_per_s)
            self.proven = self.saturated
        elif self.saturated or tokens_per_s > self.tokens_per_s:
            gain = 1 - 0.5 ** (elapsed_s / _HALF_LIFE_S)
            self.tokens_per_s += gain * (tokens_per_s - self.tokens_per_s)


class Capacity:
    def __init__(self) -> None:
        self._replicas: dict[str, _Replica] = {}
        self._time_s = 0.0
        self._typical_tokens_per_s = 0.0  # outlives the replicas, for those that replace them
        self.partitions = {"": Supply()}  # "" is the whole pool

    def is_fresh(self, now_s: float) -> bool:
        return abs(now_s - self._time_s) <= STALE_AFTER_S

    def observe(self, now_s: float, reports: Sequence[Telemetry]) -> None:
        self._time_s = now_s
        known = self._replicas
        self._replicas = {r.replica_id: known.get(r.replica_id) or _Replica() for r in reports}
        for report in reports:
            self._replicas[report.replica_id].observe(now_s, report)
        if proven := [r.tokens_per_s for r in self._replicas.values() if r.proven]:
            self._typical_tokens_per_s = fmean(proven)

        self.partitions = {"": Supply()}
        for report in reports:
            self._count(self.partitions[""], report)
            if report.partition:
                self._count(self.partitions.setdefault(report.partition, Supply()), report)

    def _count(self, supply: Supply, report: Telemetry) -> None:
        replica = self._replicas[report.replica_id]
        floor = 0.0 if replica.proven else self._typical_tokens_per_s
        supply.replicas += 1
        supply.tokens_per_s += max(replica.tokens_per_s, floor)
        supply.saturated |= report.saturated
        supply.busy |= report.saturated or report.in_flight > 0
        if replica.mark is None:
            supply.running += report.in_flight
            return
        foreign_waiting = min(replica.foreign, report.waiting)
        supply.fresh_replicas += 1
        supply.foreign_waiting += foreign_waiting
        supply.foreign_running += replica.foreign - foreign_waiting
        supply.running += report.running - (replica.foreign - foreign_waiting)
        supply.saturated |= _is_saturated(report)
        supply.busy |= report.running + report.waiting > 0


def _is_saturated(report: Telemetry) -> bool:
    return report.saturated or report.waiting > 0 or report.running >= report.max_sequences > 0
