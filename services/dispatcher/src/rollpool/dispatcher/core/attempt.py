"""An attempt and the room that it takes. Room is reserved as it is chosen, and given back once."""

from __future__ import annotations

from dataclasses import dataclass

from rollpool.dispatcher.core.jobs import Revision
from rollpool.dispatcher.core.replica import Replica
from rollpool.dispatcher.core.request import Sequence


@dataclass(slots=True, eq=False)
class Attempt:
    id: int
    sequence: Sequence
    replica: Replica
    load_id: int  # its tokens count only under this one
    revision: Revision
    start: int  # the tokens that the sequence had before it
    kv_tokens: int
    prefill_tokens: int  # counted against the replica until its first token
    decode_leg: Attempt | None = None  # reserved, and sent once this one has prefilled
    kv_source: Replica | None = None  # holds its KV until its first token
    stopping: bool = False
    alone: bool = False  # it has the replica to itself, so a death there is its doing
    kv_growth: int = 0  # set aside beyond `kv_tokens`, and used up as it grows
    sent_s: float = 0.0
    prefill_ahead: int = 0  # what its replica had to prefill when it was sent; 0 if not timed
    first_token_s: float = 0.0

    def reserve(self) -> None:
        replica = self.replica
        replica.attempts[self.id] = self
        replica.in_flight += 1
        if replica.in_flight > replica.peak_in_flight:
            replica.peak_in_flight = replica.in_flight
        replica.kv_reserved += self.kv_tokens
        replica.pending_prefill += self.prefill_tokens
        replica.running_digests[self.revision.digest] += 1
        if self.alone:
            replica.isolating = True

    def set_aside(self, tokens: int) -> None:
        self.kv_growth += tokens
        self.replica.kv_growth += tokens

    def grow(self, tokens: int) -> None:
        self.kv_tokens += tokens
        self.replica.kv_reserved += tokens
        if self.kv_growth:
            used = min(tokens, self.kv_growth)
            self.kv_growth -= used
            self.replica.kv_growth -= used

    def end_prefill(self) -> None:
        self.replica.pending_prefill -= self.prefill_tokens
        self.prefill_tokens = 0
        if self.kv_source:
            self.kv_source.handovers -= 1
            self.kv_source = None

    def end_isolation(self) -> None:
        if self.alone:
            self.alone = self.replica.isolating = False

    def release(self) -> None:
        replica, digest = self.replica, self.revision.digest
        self.end_prefill()
        self.end_isolation()
        del replica.attempts[self.id]
        replica.in_flight -= 1
        replica.kv_reserved -= self.kv_tokens
        replica.kv_growth -= self.kv_growth
        if replica.gauge.attempt is self:
            replica.gauge.attempt = None
        replica.running_digests[digest] -= 1
        if not replica.running_digests[digest]:
            del replica.running_digests[digest]
