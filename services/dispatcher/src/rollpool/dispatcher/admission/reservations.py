"""Holds each open request's reservation, and releases it exactly once.

Sequences that have not started are held as a multiple of their shape's mean, so a change in that
mean reprices a whole backlog at no cost. An account goes with its last ticket, so rounding leaves
nothing behind.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import msgspec

from rollpool.dispatcher.scheduling.lengths.group import GroupLengths
from rollpool.dispatcher.scheduling.lengths.shapes import Shape

# One call reprices about this many sequences, in a few milliseconds. The rest are next in line.
_MAX_REPRICED_SEQUENCES = 2048


@dataclass(slots=True)
class PredictedWork:
    """Predicted tokens yet to be made."""

    tokens: float = 0.0
    started_tokens: float = 0.0  # the part that belongs to sequences with output
    started_sequences: float = 0.0
    requests: int = 0
    typical_tokens: float = 0.0  # the sum, over the requests, of their shape's mean length

    def add(self, other: PredictedWork, share: float = 1.0) -> None:
        self.tokens += other.tokens * share
        self.started_tokens += other.started_tokens * share
        self.started_sequences += other.started_sequences * share
        self.requests += other.requests
        self.typical_tokens += other.typical_tokens


@dataclass(slots=True, eq=False)
class _Account:
    """The sums over the open tickets of one partition, job and shape."""

    key: tuple[str, str, Shape]
    tickets: int = 0
    unstarted_means: float = 0.0
    started_tokens: float = 0.0
    started_sequences: int = 0


class Ticket(msgspec.Struct, eq=False):
    """One request, from when the reader meets it until it ends."""

    group: GroupLengths
    partition: str
    predicted_tokens: float  # for one sequence, before any had started
    account: _Account
    unstarted_means: float
    started_tokens: float = 0.0
    started_sequences: int = 0


class Reservations:
    def __init__(self) -> None:
        self._accounts: dict[tuple[str, str, Shape], _Account] = {}
        self.changed: dict[Ticket, None] = {}  # those to reprice, oldest first

    def reserve(self, partition: str, job_uid: str, group: GroupLengths) -> Ticket:
        key = partition, job_uid, group.shape
        account = self._accounts.get(key)
        if account is None:
            account = self._accounts[key] = _Account(key)
        predicted = group.expected(0) - group.offset
        means = len(group.lengths) * predicted / group.shape.prior.mean_tokens
        account.tickets += 1
        account.unstarted_means += means
        return Ticket(group, partition, predicted, account, means)

    def release(self, ticket: Ticket) -> None:
        account = ticket.account
        _hold(ticket, 0.0, 0.0, 0)
        self.changed.pop(ticket, None)
        account.tickets -= 1
        if not account.tickets:
            del self._accounts[account.key]

    def work(self) -> dict[str, dict[str, PredictedWork]]:
        """By the partition that the requests named, then by job."""
        self._reprice()
        work: dict[str, dict[str, PredictedWork]] = defaultdict(lambda: defaultdict(PredictedWork))
        for (partition, job_uid, shape), account in self._accounts.items():
            mean = shape.prior.mean_tokens
            job = work[partition][job_uid]
            job.tokens += max(0.0, account.unstarted_means * mean + account.started_tokens)
            job.started_tokens += account.started_tokens
            job.started_sequences += account.started_sequences
            job.requests += account.tickets
            job.typical_tokens += account.tickets * mean
        return work

    def _reprice(self) -> None:
        repriced, sequences = [], 0
        for ticket in self.changed:
            _reprice(ticket)
            repriced.append(ticket)
            sequences += len(ticket.group.lengths)
            if sequences >= _MAX_REPRICED_SEQUENCES:
                break
        for ticket in repriced:
            del self.changed[ticket]


def _reprice(ticket: Ticket) -> None:
    group = ticket.group
    unstarted_tokens, started_tokens, started = 0.0, 0.0, 0
    for index, length in enumerate(group.lengths):
        if group.done[index]:
            continue
        left = max(0.0, group.expected(index) - length)
        if length > group.offset:
            started_tokens += left
            started += 1
        else:
            unstarted_tokens += left
    means = unstarted_tokens / group.shape.prior.mean_tokens
    _hold(ticket, means, started_tokens, started)


def _hold(ticket: Ticket, means: float, tokens: float, started: int) -> None:
    account = ticket.account
    account.unstarted_means += means - ticket.unstarted_means
    account.started_tokens += tokens - ticket.started_tokens
    account.started_sequences += started - ticket.started_sequences
    ticket.unstarted_means, ticket.started_tokens, ticket.started_sequences = means, tokens, started
