"""One pool's share of this node: its replicas, its attempts and the one reader that is obeyed."""

from __future__ import annotations

import asyncio

from google.protobuf.message import DecodeError

from rollpool.agent.core.attempt_log import AttemptLog, News
from rollpool.agent.replica import Replica
from rollpool.agent.vllm.calls import SharedPrompt
from rollpool.internal.v1 import work_pb2 as work


class Pool:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}
        self.attempt_log = AttemptLog(self._notify)
        # Stands for the stream that is obeyed, and is set when there is something to send on it.
        self.reader: asyncio.Event | None = None
        self._reports_due = False
        self._readings = 0  # of the replicas' loads, since the last report

    @property
    def unused(self) -> bool:
        return not self.replicas and not self.attempt_log.records and self.reader is None

    def open(self, epoch: int, reader: asyncio.Event) -> work.WorkResponse:
        response = self.attempt_log.open(epoch)
        if not response.superseded_by_epoch:
            self._notify()  # the stream before it finds that it is superseded
            self.reader = reader
            self._report(response)
        return response

    def report_soon(self) -> None:
        self._reports_due = True
        self._notify()

    def on_reading(self) -> None:
        """A report covers every replica, so under a pace one is sent for a round of readings."""
        self._readings += 1
        if not self.attempt_log.pace.gap_s or self._readings >= len(self.replicas):
            self.report_soon()

    def news(self) -> work.WorkResponse | None:
        response = work.WorkResponse()
        self.attempt_log.tell(response)
        if self._reports_due:
            self._report(response)
        elif not response.progress:
            return None
        self.attempt_log.summarize(response)
        return response

    def apply(self, request: work.WorkRequest) -> None:
        for attempt_id in request.stop_ids:
            record = self.attempt_log.records.get(attempt_id)
            if record and (replica := self.replicas.get(record.attempt.replica_id)):
                replica.generation.stop(record)
        for attempt_id in request.forget_ids:
            self.forget(attempt_id)
        for wanted in request.wanted:
            if replica := self.replicas.get(wanted.replica_id):
                replica.want(wanted)
        for start in request.starts:
            self._start(start)
        if request.HasField("pace"):
            self.attempt_log.pace.CopyFrom(request.pace)

    def forget(self, attempt_id: int) -> None:
        record = self.attempt_log.forget(attempt_id)
        if record and not record.last and (replica := self.replicas.get(record.attempt.replica_id)):
            replica.generation.cut(record, work.ATTEMPT_END_STOPPED)

    def _start(self, start: work.Start) -> None:
        prompt = None
        for attempt in start.attempts:
            record = self.attempt_log.add(start, attempt)
            if record is None:
                continue
            replica = self.replicas.get(attempt.replica_id)
            if replica is None:
                error = "the replica is not on this node"
                self.attempt_log.note(record, News(end=work.ATTEMPT_END_REFUSED, error=error))
                continue
            try:
                prompt = prompt or SharedPrompt(start)
                replica.start(record, prompt)
            except DecodeError:
                error = "the request or its earlier tokens cannot be decoded"
                self.attempt_log.note(record, News(end=work.ATTEMPT_END_REJECTED, error=error))

    def _report(self, response: work.WorkResponse) -> None:
        self._reports_due, self._readings = False, 0
        response.replicas.SetInParent()
        response.replicas.reports.extend(each.report() for each in self.replicas.values())

    def _notify(self) -> None:
        if self.reader:
            self.reader.set()
