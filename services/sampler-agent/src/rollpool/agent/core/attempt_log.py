"""One pool's attempts on this node. Output stays until it is forgotten or its deadline passes.

The reader of the highest epoch hears of every token once, in order, and first of all that is held.
Under a pace it hears of running attempts less often, and gets a sum for each replica in between.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from rollpool.internal.v1 import work_pb2 as work

# Routed experts make an ended attempt megabytes large, and gRPC carries 2 GiB at most. Once a
# response has this much of such attempts, the others wait for the next.
MAX_ENDED_BYTES = 64 * 2**20


@dataclass(slots=True)
class News:
    """A Progress message, less what names the attempt."""

    tokens: bytes = b""
    token_count: int = 0
    end: work.AttemptEnd.ValueType = work.ATTEMPT_END_UNSPECIFIED
    error: str = ""
    prompt_logprobs: bytes = b""
    prompt_top: bytes = b""
    kv_transfer_params: bytes = b""


@dataclass(slots=True, eq=False)
class AttemptRecord:
    entry_id: str
    deadline_unix_ms: int
    attempt: work.Attempt
    streamed: bool = False
    # Serialized Sequences, which add up when they are joined.
    parts: list[bytes] = field(default_factory=list)
    token_count: int = 0
    last: News | None = None  # set when it has ended
    told_parts: int = 0
    told_count: int = 0
    deferred_count: int = 0  # its part of its replica's sum of untold tokens


class AttemptLog:
    def __init__(self, notify: Callable[[], None]) -> None:
        """`notify` is called when there is something new to tell."""
        self.epoch = 0
        self.records: dict[int, AttemptRecord] = {}
        self._notify = notify
        self._untold: dict[int, AttemptRecord] = {}  # those that go in the next response
        self._deferred: dict[str, int] = {}  # the tokens that the pace holds back, by replica id
        self._changed_sums: dict[str, None] = {}
        self.pace = work.Pace()

    def open(self, epoch: int) -> work.WorkResponse:
        """The first response for a new reader: all that is held, or that it is too late."""
        if epoch < self.epoch:
            return work.WorkResponse(superseded_by_epoch=self.epoch)
        self.epoch, self.pace = epoch, work.Pace()
        self._deferred, self._changed_sums = {}, {}
        response = work.WorkResponse()
        for record in self.records.values():
            response.held.add(entry_id=record.entry_id, attempt=record.attempt)
            record.told_parts = record.told_count = record.deferred_count = 0
        self._untold = dict(self.records)
        self.tell(response)
        return response

    def add(self, start: work.Start, attempt: work.Attempt) -> AttemptRecord | None:
        """None if the attempt is here already."""
        if attempt.id in self.records:
            return None
        # A copy, because a part of a message keeps the whole batch in memory.
        copy = work.Attempt()
        copy.CopyFrom(attempt)
        record = AttemptRecord(start.entry_id, start.deadline_unix_ms, copy, start.streamed)
        self.records[attempt.id] = record
        return record

    def note(self, record: AttemptRecord, news: News) -> None:
        attempt_id = record.attempt.id
        if record.last or self.records.get(attempt_id) is not record:
            return
        if news.end == work.ATTEMPT_END_SPOILED:
            record.parts.clear()
            record.token_count = record.told_parts = record.told_count = 0
        elif news.tokens:
            record.parts.append(news.tokens)
            record.token_count += news.token_count
        if news.end:
            record.last = news
        elif not news.token_count:
            return
        elif attempt_id not in self._untold and self._can_wait(record):
            self._defer(record, news.token_count)
            return
        self._untold[attempt_id] = record
        self._notify()

    def forget(self, attempt_id: int) -> AttemptRecord | None:
        self._untold.pop(attempt_id, None)
        record = self.records.pop(attempt_id, None)
        if record and record.deferred_count:
            self._defer(record, -record.deferred_count)
        return record

    def overdue(self, now_unix_ms: int) -> list[int]:
        return [i for i, each in self.records.items() if 0 < each.deadline_unix_ms <= now_unix_ms]

    def tell(self, response: work.WorkResponse) -> None:
        """Adds what the reader has not heard yet, as one Progress for each attempt."""
        untold, self._untold, ended_bytes = self._untold, {}, 0
        for attempt_id, record in untold.items():
            if record.last:
                if ended_bytes > MAX_ENDED_BYTES:
                    self._untold[attempt_id] = record
                    continue
                ended_bytes += len(record.last.tokens) + len(record.last.prompt_top)
            progress = response.progress.add(
                attempt_id=attempt_id,
                # A replica ends all of its attempts before its load_id changes.
                load_id=record.attempt.load_id,
                tokens=b"".join(record.parts[record.told_parts :]),
                token_count=record.token_count - record.told_count,
                strict=True,
            )
            record.told_parts, record.told_count = len(record.parts), record.token_count
            if record.deferred_count:
                self._defer(record, -record.deferred_count)
            if last := record.last:
                progress.end = last.end
                progress.error = last.error
                if last.prompt_logprobs:
                    progress.prompt_logprobs = last.prompt_logprobs
                    progress.prompt_top = last.prompt_top
                progress.kv_transfer_params = last.kv_transfer_params
        if self._untold:
            self._notify()

    def summarize(self, response: work.WorkResponse) -> None:
        """Adds the sums that have changed. They are not worth a response of their own."""
        for replica_id in self._changed_sums:
            response.untold_tokens[replica_id] = self._deferred.get(replica_id, 0)
        self._changed_sums.clear()

    def _can_wait(self, record: AttemptRecord) -> bool:
        """A length says most about the final one while it is short, so reports grow apart."""
        if record.streamed or not record.told_count:
            return False
        due_count = min(max(record.told_count, self.pace.least_tokens), self.pace.most_tokens)
        return record.token_count - record.told_count < due_count

    def _defer(self, record: AttemptRecord, count: int) -> None:
        replica_id = record.attempt.replica_id
        record.deferred_count += count
        if total := self._deferred.pop(replica_id, 0) + count:
            self._deferred[replica_id] = total
        self._changed_sums[replica_id] = None
