"""Carries a job's requests to a dispatcher and their results back, in batches, through any fault.

Every try at a request has the same id, so repeating one is safe. There is a task for each batch and
none for a request. `submit` and `cancel` may be called from any thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

import grpc

from rollpool.client.dispatchers import Dispatchers
from rollpool.client.future import EXPLAIN_S, SampleFuture, WaitTimeout
from rollpool.client.ledger import Ledger
from rollpool.client.outbox import MAX_BATCH_REQUESTS, Entry, deadline_s
from rollpool.client.peers import Tasks, can_retry, client_closed, retry_delay_s
from rollpool.client.resources import RequestStatus, read_status
from rollpool.client.spans import trace_request
from rollpool.common import tracing
from rollpool.common.errors import RollpoolError, from_proto, unavailable
from rollpool.common.pacing import gather_more
from rollpool.v1 import sampling_pb2 as pb
from rollpool.v1.resources_pb2 import Job

# One call travels while the dispatcher stores another. More would only make the batches smaller.
_MAX_SUBMITS_IN_FLIGHT = 2
# A batch of this many has paid for its call, so the next need not be left to gather.
_WORTH_A_CALL = 64
# How often deadlines are checked and results released. Nobody waits for a release.
_CHORES_EVERY_S = 0.1
# How long closing tries to send the last cancels and releases.
_FAREWELL_S = 2.0
# Most results that are looked up come sooner, and asking would fetch them a second time.
_ASK_DEADLINE_AFTER_S = 1.0
_BATCH_LIMIT_CODES = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


class Courier:
    def __init__(self, dispatchers: Dispatchers, job: Job) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread_id = threading.get_ident()
        self.open = functools.partial(dispatchers.open, job.pool_id)
        self.call = functools.partial(dispatchers.call, job.pool_id)
        self.ledger = Ledger()
        self.job: dict[str, Any] = {"job_id": job.job_id, "job_uid": job.uid}
        self._tracer = tracing.tracer()
        self._tasks = Tasks()
        self._id_prefix = os.urandom(10).hex()
        self._ids = itertools.count()
        self._lock = threading.Lock()  # over the next three, which other threads touch
        self._inbox: deque[Entry | SampleFuture] = deque()  # new requests, and cancels
        self._woken = False
        self._closed = False
        self._submits = 0
        self._failures = 0
        self._resume: asyncio.TimerHandle | None = None
        self._chores: asyncio.Task[None] | None = None
        self._telling: set[str] = set()

    def new_entry(self, request: pb.SampleRequest) -> Entry:
        request.job_id, request.job_uid = self.job["job_id"], self.job["job_uid"]
        own_id = not request.request_id
        if own_id:
            request.request_id = f"{self._id_prefix}-{next(self._ids):x}"
        future = SampleFuture(request.request_id, self)
        if self._tracer:
            trace_request(self._tracer, request, future)
        return Entry(request, future, own_id, time.monotonic() + deadline_s(request))

    def submit(self, request: pb.SampleRequest) -> SampleFuture:
        entry = self.new_entry(request)
        if not self._post(entry):
            raise client_closed()
        return entry.future

    def cancel(self, future: SampleFuture) -> None:
        self._post(future)

    def adopt(self, entry: Entry, work: Coroutine[Any, Any, None]) -> None:
        """Keeps a request that `work` carries by itself."""
        if self._closed:
            work.close()
            raise client_closed()
        self.ledger.add(entry)
        self._start(work, [entry])
        self._pump()

    def find(self, request_id: str) -> SampleFuture:
        """The outcome of a request that anyone has submitted."""
        self._pump()
        entry = self.ledger.find(request_id)
        if entry is None:
            # With no job in its request it is never submitted, only watched.
            request = pb.SampleRequest(request_id=request_id)
            due_at = time.monotonic() + deadline_s(request)
            entry = Entry(request, SampleFuture(request_id, self), False, due_at, stored=True)
            self.adopt(entry, self._watch([entry]))
            self._start(self._learn_deadline(entry), [entry])
        return entry.future

    async def status(self, request_id: str) -> RequestStatus:
        self._pump()
        entry = self.ledger.find(request_id)
        if entry and not entry.stored:
            if obstacle := self.ledger.outbox.obstacle(entry):
                return RequestStatus("unsent", obstacle.reason.lower(), obstacle.message)
            return RequestStatus("unsent", "sending", "it is on its way to a dispatcher")
        request = pb.GetRequestRequest(request_id=request_id, **self.job)
        try:
            return read_status(await self.call("GetRequest", request))
        except RollpoolError as error:
            if entry is None:
                raise
            if entry.done:
                return RequestStatus("done")
            if error.reason == "REQUEST_NOT_FOUND" and entry.request.job_id:
                return RequestStatus("unsent", "lost", "Redis has lost it; it will be sent again")
            if not can_retry(error):
                raise
            return RequestStatus("waiting", error.reason.lower(), error.message)

    async def timed_out(self, request_id: str, timeout: float | None) -> WaitTimeout:
        try:
            async with asyncio.timeout(EXPLAIN_S):
                why = f"it is {await self.status(request_id)}"
        except RollpoolError as error:
            why = error.message
        except TimeoutError:
            why = "the dispatcher does not answer"
        return WaitTimeout(f"request {request_id!r} has no result after {timeout:g} s; {why}")

    async def close(self) -> None:
        """Sends the last cancels and releases. Requests that are pending go on without us."""
        with self._lock:
            self._closed = True
        self._read_inbox()
        await self._tasks.close()
        if self._resume:
            self._resume.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_S):
                await self._send_cancels(self.ledger.cancels_due(float("inf")))
                await self._send_releases()
        for entry in list(self.ledger.pending.values()):
            self.ledger.finish(entry, client_closed())

    def _post(self, item: Entry | SampleFuture) -> bool:
        with self._lock:
            if self._closed:
                return False
            self._inbox.append(item)
            wake, self._woken = not self._woken, True
        if wake:
            self.loop.call_soon_threadsafe(self._pump)
        return True

    def _read_inbox(self) -> None:
        with self._lock:
            inbox, self._inbox, self._woken = self._inbox, deque(), False
        for item in inbox:
            if isinstance(item, Entry):
                self.ledger.add(item)
                self.ledger.outbox.add(item)
            else:
                self.ledger.cancel(item)

    def _pump(self) -> None:
        """Starts every call that may start now."""
        if self._closed:
            return
        self._read_inbox()
        now, outbox = time.monotonic(), self.ledger.outbox
        while self._submits < _MAX_SUBMITS_IN_FLIGHT and (batch := outbox.take(now)):
            self._submits += 1
            self._start(self._submit(batch), batch)
        if "Cancel" not in self._telling and (ids := self.ledger.cancels_due(now)):
            self._tell("Cancel", self._send_cancels(ids))
        if self._resume:
            self._resume.cancel()
        if resume_at := outbox.next_resume_at(now):
            self._resume = self.loop.call_later(resume_at - now, self._pump)
        if self.ledger.pending and (self._chores is None or self._chores.done()):
            self._chores = self._tasks.start(self._do_chores())

    def _start(self, work: Coroutine[Any, Any, None], entries: list[Entry]) -> None:
        """A fault of our own fails the requests that it strands, so that nobody waits for ever."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (fault := task.exception()):
                for entry in entries:
                    self.ledger.finish(entry, fault)

        self._tasks.start(work).add_done_callback(ended)

    def _tell(self, method: str, work: Coroutine[Any, Any, None]) -> None:
        def ended(_: object) -> None:
            self._telling.discard(method)
            self._pump()

        self._telling.add(method)
        self._tasks.start(work).add_done_callback(ended)

    async def _do_chores(self) -> None:
        while self.ledger.pending or self.ledger.to_release:
            await asyncio.sleep(_CHORES_EVERY_S)
            self.ledger.expire(time.monotonic())
            if self.ledger.to_release and "ReleaseResults" not in self._telling:
                self._tell("ReleaseResults", self._send_releases())
            self._pump()

    async def _submit(self, batch: list[Entry]) -> None:
        request = pb.SubmitRequest(requests=[entry.request for entry in batch])
        try:
            answer = await self.call("Submit", request)
        except RollpoolError as error:
            if len(batch) > 1 and error.code in _BATCH_LIMIT_CODES and not can_retry(error):
                self.ledger.outbox.too_big(batch)
            else:
                self._requeue(batch, [e for e in batch if self.ledger.refused(e, error)])
        else:
            self._read_statuses(batch, answer)
            if len(batch) < _WORTH_A_CALL:
                await gather_more(len(self.ledger.pending))
        finally:
            self._submits -= 1
            self._pump()

    def _read_statuses(self, batch: list[Entry], answer: pb.SubmitResponse) -> None:
        now = time.monotonic()
        accepted, again = [], []
        for entry, status in zip(batch, answer.statuses, strict=True):
            if status.HasField("acceptance"):
                self.ledger.accepted(entry, status.acceptance, now)
                accepted.append(entry)
            elif self.ledger.refused(entry, from_proto(status.error)):
                again.append(entry)
        self._requeue(batch, again)
        if accepted:
            self._start(self._watch(accepted), accepted)

    def _requeue(self, batch: list[Entry], again: list[Entry]) -> None:
        obstacle = again[0].obstacle if again else None
        delay_s = retry_delay_s(obstacle, self._failures) if obstacle else 0.0
        self._failures = self._failures + 1 if obstacle else 0
        self.ledger.outbox.answered(batch, again, obstacle, time.monotonic() + delay_s)

    async def _watch(self, entries: list[Entry]) -> None:
        watched: dict[str, list[Entry]] = {}  # a caller may repeat an id
        for entry in entries:
            watched.setdefault(entry.future.request_id, []).append(entry)
        for failures in itertools.count():
            watched = {id_: same for id_, same in watched.items() if not all(e.done for e in same)}
            if not watched:
                return
            request = pb.WatchResultsRequest(request_ids=watched, **self.job)
            try:
                async with self.open("WatchResults", request) as call:
                    async for answer in call:
                        self._read_results(watched, answer)
                if watched:
                    raise unavailable("DISPATCHER_UNAVAILABLE", "the dispatcher stopped", 0.0)
            except RollpoolError as error:
                for entry in itertools.chain.from_iterable(watched.values()):
                    entry.obstacle = error
                    if not can_retry(error):
                        self.ledger.finish(entry, error)
                await asyncio.sleep(retry_delay_s(error, failures))

    async def _learn_deadline(self, entry: Entry) -> None:
        """It only lengthens the wait, so a clock that is ahead cannot cut a short one off."""
        request = pb.GetRequestRequest(request_id=entry.future.request_id, **self.job)
        while True:
            await asyncio.sleep(_ASK_DEADLINE_AFTER_S)
            if entry.done:
                return
            with contextlib.suppress(RollpoolError):  # the watch reports one that lasts
                deadline = (await self.call("GetRequest", request)).acceptance.deadline_time
                due_at = time.monotonic() + deadline.ToMilliseconds() / 1000 - time.time()
                if due_at > entry.due_at:
                    entry.due_at, entry.overdue = due_at, False
                return

    def _read_results(self, watched: dict[str, list[Entry]], answer: Any) -> None:
        for result in answer.results:
            for entry in watched.pop(result.request_id, ()):
                if self.ledger.answered(entry, result):
                    self.ledger.outbox.add(entry)
        self.ledger.outbox.made_room(len(answer.results))
        self._pump()

    async def _send_cancels(self, ids: list[str]) -> None:
        await self._send_ids("Cancel", pb.CancelRequest, ids)

    async def _send_releases(self) -> None:
        ids = self.ledger.to_release
        sent = await self._send_ids("ReleaseResults", pb.ReleaseResultsRequest, list(ids))
        del ids[:sent]

    async def _send_ids(self, method: str, kind: Any, ids: list[str]) -> int:
        """How many need not be sent again."""
        start, most = 0, MAX_BATCH_REQUESTS
        while some := ids[start : start + most]:
            try:
                await self.call(method, kind(request_ids=some, **self.job))
            except RollpoolError as error:
                if can_retry(error):
                    break
                if len(some) > 1 and error.code in _BATCH_LIMIT_CODES:
                    most = len(some) // 2
                    continue
            start += len(some)
        return start
