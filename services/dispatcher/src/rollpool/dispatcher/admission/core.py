"""A pool's admission: events and the time in, predictions and budgets out.

The mode changes only what `budgets` gives. Predictions, which the scheduler uses, are the same in
every mode and whether or not budgets and statuses are ever asked for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollpool.common.config import AdmissionConfig
from rollpool.dispatcher.admission.budget import FORMAT, Budget, plan
from rollpool.dispatcher.admission.capacity import Capacity, Supply, Telemetry
from rollpool.dispatcher.admission.reservations import Reservations, Ticket
from rollpool.dispatcher.scheduling.lengths.group import GroupLengths
from rollpool.dispatcher.scheduling.lengths.predictor import Predictor
from rollpool.v1.resources_pb2 import AdmissionStatus
from rollpool.v1.sampling_pb2 import SampleRequest

# The status compares predicted with observed lengths over about this many of the latest sequences.
_ACCURACY_SEQUENCES = 1000
# If a full partition's engines stay idle this long, its work waits for something other than
# capacity, and it admits. One observation is too few: a burst may have come just before it.
_STALLED_OBSERVATIONS = 2


@dataclass(slots=True)
class _Accuracy:
    sequences: int = 0
    predicted_tokens: float = 0.0
    observed_tokens: float = 0.0
    error_tokens: float = 0.0

    def add(self, predicted: float, observed: int) -> None:
        if self.sequences < _ACCURACY_SEQUENCES:
            self.sequences += 1
        gain = 1 / self.sequences
        self.predicted_tokens += gain * (predicted - self.predicted_tokens)
        self.observed_tokens += gain * (observed - self.observed_tokens)
        self.error_tokens += gain * (abs(predicted - observed) - self.error_tokens)


class Admission:
    def __init__(self, config: AdmissionConfig) -> None:
        self._config = config
        self._predictor = Predictor(config.half_life_s)
        self._reservations = Reservations()
        self._tickets: dict[GroupLengths, Ticket] = {}  # of the open requests
        self._capacity = Capacity()
        self._accuracy = {"": _Accuracy()}  # for the partitions that have replicas
        self._stalls: dict[str, int] = {}  # observations in a row that found it full yet idle

    def configure(self, config: AdmissionConfig) -> None:
        self._config = config
        self._predictor.half_life_s = config.half_life_s

    def open(
        self,
        now_s: float,
        *,
        job_uid: str,
        partition: str,
        request: SampleRequest,
        prompt: bytes,
        n: int,
        limit: int,
        endpoint: str,
    ) -> GroupLengths:
        """Reserves an accepted request's work. `limit` is the most that a sequence may make."""
        group = self._predictor.open(now_s, job_uid, request, prompt, n, limit, endpoint)
        self._tickets[group] = self._reservations.reserve(partition, job_uid, group)
        return group

    def progress(self, group: GroupLengths, index: int, made: int) -> None:
        """The sequence has `made` tokens now: fewer than before if some were dropped."""
        ticket = self._tickets.get(group)
        if ticket is None or group.done[index]:
            return
        group.advance(index, group.offset + made)
        self._predictor.shapes.changed[group.shape] = self._reservations.changed[ticket] = None

    def finish(self, now_s: float, group: GroupLengths, index: int, made: int) -> None:
        """The sequence ended by itself, on a stop or on its limit."""
        ticket = self._tickets.get(group)
        if ticket is None or group.done[index]:
            return
        group.finish(index, group.offset + made)
        self._predictor.shapes.changed[group.shape] = self._reservations.changed[ticket] = None
        self._accuracy[""].add(ticket.predicted_tokens, made)
        if ticket.partition and ticket.partition in self._accuracy:
            self._accuracy[ticket.partition].add(ticket.predicted_tokens, made)

    def close(self, now_s: float, group: GroupLengths) -> None:
        """The request ended, however it did. A second call does nothing."""
        if ticket := self._tickets.pop(group, None):
            self._reservations.release(ticket)
            self._predictor.close(now_s, group)

    def observe(self, now_s: float, replicas: Sequence[Telemetry]) -> None:
        """Takes every replica that can decode, about twice a second."""
        self._predictor.learn(now_s)
        self._capacity.observe(now_s, replicas)
        known = self._accuracy
        self._accuracy = {p: known.get(p) or _Accuracy() for p in self._capacity.partitions}
        idle = [p for p, supply in self._capacity.partitions.items() if not supply.busy]
        budgets = self._plan(now_s) if idle else {}
        self._stalls = {p: self._stalls.get(p, 0) + 1 for p in idle if budgets[p].is_full()}

    def budgets(self, now_s: float) -> dict[str, str]:
        """The fields of the pool's budget hash; gate.lua describes them."""
        if self._config.mode == "off":
            return {}
        fields = {"format": FORMAT, "mode": self._config.mode}
        for partition, budget in self._plan(now_s).items():
            if self._stalls.get(partition, 0) >= _STALLED_OBSERVATIONS:
                budget.tokens = None
            fields |= budget.fields(partition)
        return fields

    def statuses(self, now_s: float, counters: Mapping[str, int]) -> list[AdmissionStatus]:
        """`counters` is the hash that gate.lua increments."""
        return [
            AdmissionStatus(
                partition=partition,
                mode=self._config.mode,
                capacity_tokens_per_s=budget.tokens_per_s,
                horizon_s=budget.horizon_s,
                outstanding_tokens=budget.outstanding_tokens,
                mean_predicted_tokens=self._accuracy[partition].predicted_tokens,
                mean_observed_tokens=self._accuracy[partition].observed_tokens,
                mean_error_tokens=self._accuracy[partition].error_tokens,
                admitted_requests=counters.get(f"admitted:{partition}", 0),
                refused_requests=counters.get(f"refused:{partition}", 0),
            )
            for partition, budget in sorted(self._plan(now_s).items())
        ]

    def end_job(self, job_uid: str) -> None:
        """Frees what was learned of the job alone. Its open requests must still be closed."""
        self._predictor.forget(job_uid)

    def _plan(self, now_s: float) -> dict[str, Budget]:
        supplies = self._capacity.partitions
        if not self._capacity.is_fresh(now_s):
            supplies = {partition: Supply() for partition in supplies}
        mean_tokens = self._predictor.shapes.mean_tokens()
        return plan(self._reservations.work(), supplies, self._config.horizon_s, mean_tokens)
