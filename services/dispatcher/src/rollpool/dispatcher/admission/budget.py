"""Turns outstanding work and capacity into the budget that gate.lua draws on.

However long its outputs are, a partition always has room for a queue, so it never starves. When it
is full, a job under its equal share still has room.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from rollpool.dispatcher.admission.capacity import Supply
from rollpool.dispatcher.admission.reservations import PredictedWork

LUA = files(__package__).joinpath("gate.lua").read_text()
FORMAT = "1"  # of the budget hash; gate.lua admits everything under any other

# The horizon grows so that this share of the configured one is left for sequences not yet running.
_QUEUE_SHARE = 0.5
# While replicas have room, the next budget will be larger, and it comes this soon.
_PROBE_RETRY_S = 0.25
# Otherwise a caller returns well before the queue can run dry, but not so soon that it spins.
_MIN_RETRY_HORIZONS = 1 / 16
_MAX_RETRY_HORIZONS = 1 / 4


@dataclass(slots=True)
class Budget:
    """One partition's."""

    jobs: Mapping[str, PredictedWork]
    mean_tokens: float  # the price of a sequence whose job has nothing outstanding
    outstanding_tokens: float
    horizon_s: float
    tokens_per_s: float | None = None  # None if it is not known
    tokens: float | None = None  # what our jobs may have outstanding; None admits everything
    retry_s: float = 0.0

    def is_full(self) -> bool:
        return self.tokens is not None and sum(j.tokens for j in self.jobs.values()) >= self.tokens

    def fields(self, partition: str) -> dict[str, str]:
        if self.tokens is None:
            return {f"partition:{partition}": "open"}
        room = self.tokens - sum(job.tokens for job in self.jobs.values())
        newcomer = self.tokens / (len(self.jobs) + 1)
        head = f"{room:.1f} {self.retry_s * 1000:.0f} {newcomer:.1f} {self.mean_tokens:.1f}"
        fields = {f"partition:{partition}": head}
        for uid, job in self.jobs.items():
            left = self.tokens / len(self.jobs) - job.tokens
            fields[f"job:{uid}:{partition}"] = f"{left:.1f} {job.typical_tokens / job.requests:.1f}"
        return fields


def plan(
    work: Mapping[str, Mapping[str, PredictedWork]],
    supplies: Mapping[str, Supply],
    horizon_s: float,
    mean_tokens: float,
) -> dict[str, Budget]:
    """Work that names no partition falls on each in proportion to its capacity."""
    anywhere: dict[str, PredictedWork] = defaultdict(PredictedWork)
    for partition, jobs in work.items():
        if not partition or partition not in supplies:
            _add(anywhere, jobs, 1.0)
    whole: dict[str, PredictedWork] = defaultdict(PredictedWork)
    _add(whole, anywhere, 1.0)
    pool, budgets = supplies[""], {}
    for partition, supply in supplies.items():
        if not partition:
            continue
        own = work.get(partition, {})
        here: dict[str, PredictedWork] = defaultdict(PredictedWork)
        _add(here, own, 1.0)
        _add(here, anywhere, supply.tokens_per_s / pool.tokens_per_s if pool.tokens_per_s else 0.0)
        budget = budgets[partition] = _budget(here, supply, horizon_s, mean_tokens)
        # A backlog beyond one partition's budget takes nothing from the other replicas.
        excess = sum(job.tokens for job in own.values()) - supply.tokens_per_s * budget.horizon_s
        _add(whole, own, 1.0)
        if excess > 0 and supply.tokens_per_s:
            queued = {uid: max(0.0, job.tokens - job.started_tokens) for uid, job in own.items()}
            share = excess / max(sum(queued.values()), excess)
            for uid, tokens in queued.items():
                whole[uid].tokens -= tokens * share
    return {"": _budget(whole, pool, horizon_s, mean_tokens), **budgets}


def _budget(
    jobs: Mapping[str, PredictedWork], supply: Supply, horizon_s: float, mean_tokens: float
) -> Budget:
    ours = PredictedWork()
    for job in jobs.values():
        ours.add(job)
    # Nothing is known of other callers' sequences, so a running one is taken to be half done.
    foreign_running = supply.foreign_running * mean_tokens / 2
    foreign = foreign_running + supply.foreign_waiting * mean_tokens
    budget = Budget(jobs, mean_tokens, ours.tokens + foreign, horizon_s)
    if not supply.is_known():
        return budget

    # Sequences that have output but are not in an engine's batch, the preempted say, are a queue.
    decoding = min(1.0, supply.running / ours.started_sequences) if ours.started_sequences else 0.0
    running_s = (ours.started_tokens * decoding + foreign_running) / supply.tokens_per_s
    budget.tokens_per_s = supply.tokens_per_s
    budget.horizon_s = max(horizon_s, running_s + _QUEUE_SHARE * horizon_s)
    budget.tokens = supply.tokens_per_s * budget.horizon_s - foreign
    if supply.saturated:
        over_s = budget.outstanding_tokens / supply.tokens_per_s - budget.horizon_s
        soonest_s, latest_s = _MIN_RETRY_HORIZONS * horizon_s, _MAX_RETRY_HORIZONS * horizon_s
        budget.retry_s = max(min(max(over_s, soonest_s), latest_s), _PROBE_RETRY_S)
    else:
        budget.retry_s = _PROBE_RETRY_S
    return budget


def _add(total: dict[str, PredictedWork], jobs: Mapping[str, PredictedWork], share: float) -> None:
    for uid, job in jobs.items():
        total[uid].add(job, share)
