"""Runs one replica's attempts on its engine. Each ends once, and a stop takes a bounded time."""

from __future__ import annotations

import asyncio
import errno
import json
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import aiohttp

from rollpool.agent.core.attempt_log import AttemptLog, AttemptRecord, News
from rollpool.agent.vllm.answers import Answer, error_text, failure
from rollpool.agent.vllm.calls import Call
from rollpool.agent.vllm.control import EngineAccess
from rollpool.agent.vllm.joint import Joint
from rollpool.common import tracing
from rollpool.common.logs import fields
from rollpool.internal.v1 import work_pb2 as work

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

# Below the 5 s after which uvicorn closes an idle connection.
KEEPALIVE_S = 3.0
# An abort can overtake its request inside the engine, so it is repeated.
ABORT_REPEAT_S = 0.1
# After this a stopped attempt ends without the tokens that the engine has not sent yet.
STOP_TIMEOUT_S = 1.5
# For the end of a stream that has given its finish reason; only then is the connection reused.
STREAM_END_TIMEOUT_S = 1.0
METRICS_TIMEOUT_S = 5.0

_JSON = {"Content-Type": "application/json"}
_NO_CONNECTIONS = "the engine takes no connections"
_BROKEN = (aiohttp.ClientError, OSError)


class NeverSent(Exception):
    """Nothing listens at the engine's address, so the engine has not seen the request."""


class Connections:
    """The node's HTTP connections for generating, without a limit on their number or age."""

    def __init__(self, access: EngineAccess) -> None:
        def session(**reuse: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=access.tls, **reuse),
                headers=access.headers,
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
            )

        self.pooled = session(keepalive_timeout=KEEPALIVE_S)
        self.fresh = session(force_close=True)

    async def post(self, url: str, body: bytes, traceparent: str = "") -> aiohttp.ClientResponse:
        headers = {**_JSON, "traceparent": traceparent} if traceparent else _JSON
        try:
            return await self.pooled.post(url, data=body, headers=headers)
        except aiohttp.ClientConnectorError as error:
            if error.errno == errno.ECONNREFUSED:
                raise NeverSent from error
            raise
        except _BROKEN:  # the engine may have closed that connection while it lay in the pool
            return await self.fresh.post(url, data=body, headers=headers)

    async def metrics(self, url: str) -> bytes:
        """Empty if the engine gives none in time."""
        with suppress(*_BROKEN):
            async with asyncio.timeout(METRICS_TIMEOUT_S):
                async with self.pooled.get(f"{url}/metrics") as response:
                    return await response.read()
        return b""

    async def close(self) -> None:
        await self.pooled.close()
        await self.fresh.close()


@dataclass(slots=True)
class _Run:
    request_id: str
    answer: Answer
    task: asyncio.Task[None]
    span: Span | None


class Generation:
    def __init__(
        self,
        connections: Connections,
        attempt_log: AttemptLog,
        on_unused: Callable[[], None],
        on_fault: Callable[[work.AttemptEnd.ValueType, str], None],
    ) -> None:
        """`on_unused`: some weights lost their last attempt. `on_fault`: distrust the engine."""
        self.url = ""
        self.in_use: Counter[str] = Counter()  # running attempts, by digest
        self.events = 0  # rises whenever the engine shows that it works
        self._connections = connections
        self._attempt_log = attempt_log
        self._on_unused = on_unused
        self._on_fault = on_fault
        self._tracer = tracing.tracer()
        self._runs: dict[AttemptRecord, _Run] = {}
        self._to_abort: set[AttemptRecord] = set()
        self._aborts: set[asyncio.Task[None]] = set()
        self._constrained_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._runs)

    def start(self, record: AttemptRecord, call: Call, answer: Answer) -> None:
        span, traceparent = None, ""
        if self._tracer and tracing.is_sampled(call.traceparent):
            attempt = record.attempt
            ids: tracing.Attributes = {"replica_id": attempt.replica_id, "sequence": attempt.index}
            span = self._tracer.start("engine call", call.traceparent, ids)
            traceparent = self._tracer.traceparent(span)
        task = asyncio.create_task(self._run(record, call, answer, traceparent))
        self._runs[record] = _Run(call.request_id, answer, task, span)
        self.in_use[record.attempt.digest] += 1

    def stop(self, record: AttemptRecord) -> None:
        run = self._runs.get(record)
        if run is None or run.answer.stopping:
            return
        run.answer.stopping = True
        if not self._to_abort:
            task = asyncio.create_task(self._abort())
            self._aborts.add(task)
            task.add_done_callback(self._aborts.discard)
        self._to_abort.add(record)

    def cut(self, record: AttemptRecord, end: work.AttemptEnd.ValueType, error: str = "") -> None:
        """Ends the attempt now. Closing its connection aborts it in the engine."""
        if run := self._runs.get(record):
            run.task.cancel()
            spoiled = end == work.ATTEMPT_END_SPOILED
            self._end(
                record, News(end=end, error=error) if spoiled else run.answer.cut_short(end, error)
            )

    def cut_all(self, end: work.AttemptEnd.ValueType, error: str) -> None:
        for record in list(self._runs):
            self.cut(record, end, error)

    def _end(self, record: AttemptRecord, news: News) -> None:
        if (run := self._runs.pop(record, None)) is None:
            return
        self._attempt_log.note(record, news)
        if run.span and self._tracer:
            end = work.AttemptEnd.Name(news.end).removeprefix("ATTEMPT_END_").lower()
            facts: tracing.Attributes = {"end": end, "output_tokens": record.token_count}
            self._tracer.end(run.span, facts, end if news.error else "")
        digest = record.attempt.digest
        self.in_use[digest] -= 1
        if not self.in_use[digest]:
            del self.in_use[digest]
            self._on_unused()

    async def _run(
        self, record: AttemptRecord, call: Call, answer: Answer, traceparent: str
    ) -> None:
        end, error = work.ATTEMPT_END_FAILED, "the engine's answer ended with no finish reason"
        try:
            url = f"{self.url}/inference/v1/generate"
            if call.constrained_for is None:
                response = await self._connections.post(url, call.body, traceparent)
            else:
                # vLLM checks a constraint on its event loop, just after it has sent the headers.
                # A job's calls take turns, so that other jobs' are served between the checks.
                async with self._constrained_turns.setdefault(call.constrained_for, asyncio.Lock()):
                    response = await self._connections.post(url, call.body, traceparent)
            async with response:
                if response.status != 200:
                    text = error_text(await response.read())
                    self._end(record, failure(response.status, text))
                    if response.status == 404:
                        self._on_fault(work.ATTEMPT_END_LOST, f"the engine lost a model: {text}")
                elif call.stream:
                    await self._read_stream(record, answer, call.joint, response.content)
                elif call.scoring and call.scoring.top:  # megabytes of JSON
                    news = await asyncio.to_thread(answer.read, await response.read())
                    self._take(record, answer, news)
                else:
                    self._take(record, answer, answer.read(await response.read()))
        except NeverSent:  # the engine was dead already, so this request did not kill it
            self._end(record, answer.cut_short(work.ATTEMPT_END_REFUSED, _NO_CONNECTIONS))
            self._on_fault(work.ATTEMPT_END_LOST, _NO_CONNECTIONS)
        except _BROKEN as broken:
            end = work.ATTEMPT_END_LOST
            error = f"the connection to the engine broke ({type(broken).__name__})"
            if getattr(broken, "errno", None) == errno.ECONNREFUSED:
                self._on_fault(end, _NO_CONNECTIONS)
        except Exception as unexpected:  # one odd answer must not leave its attempt hanging
            ids = fields(replica_id=record.attempt.replica_id)
            log.exception("cannot read an engine's answer", extra=ids)
            error = f"unreadable answer: {unexpected!r}"
        if record in self._runs:
            self._end(record, answer.cut_short(end, error))

    async def _read_stream(
        self,
        record: AttemptRecord,
        answer: Answer,
        joint: Joint | None,
        content: aiohttp.StreamReader,
    ) -> None:
        unread: list[bytes] = []  # the event with the routed experts may come in hundreds of parts
        while data := await content.readany():
            lines = data.split(b"\n")
            if unread and len(lines) > 1:
                lines[0], unread = b"".join((*unread, lines[0])), []
            if rest := lines.pop():
                unread.append(rest)
            for line in lines:
                event = line[6:] if line.startswith(b"data: {") else None
                if event and joint and joint.open:
                    event = await joint.correct(event, self._detokenize)
                    if joint.wants_abort:
                        self.stop(record)
                if event and self._take(record, answer, answer.read(event)):
                    last = record.last
                    if last and last.end == work.ATTEMPT_END_FINISHED and not content.is_eof():
                        async with asyncio.timeout(STREAM_END_TIMEOUT_S):
                            await content.read()
                    return

    async def _detokenize(self, ids: list[int]) -> str:
        body = json.dumps({"tokens": ids}).encode()
        async with await self._connections.post(f"{self.url}/detokenize", body) as response:
            answer = await response.read()
        if response.status != 200:
            raise ValueError(f"/detokenize gave {response.status}: {error_text(answer)}")
        return str(json.loads(answer)["prompt"])

    def _take(self, record: AttemptRecord, answer: Answer, news: News) -> bool:
        """Says whether the attempt has ended."""
        if news.token_count or news.end in (work.ATTEMPT_END_FINISHED, work.ATTEMPT_END_PREFILLED):
            self.events += 1
        if not news.end:
            self._attempt_log.note(record, news)
            return False
        self._end(record, news)
        if answer.mislabelled:
            self._on_fault(work.ATTEMPT_END_SPOILED, news.error)
        return True

    async def _abort(self) -> None:
        """Asks the engine to end all that were stopped in one turn of the loop."""
        records, self._to_abort = self._to_abort, set()
        url = f"{self.url}/inference/v1/abort_requests"
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_TIMEOUT_S):
                while runs := [self._runs[each] for each in records if each in self._runs]:
                    body = {"request_ids": [f"generate-tokens-{run.request_id}" for run in runs]}
                    with suppress(*_BROKEN):
                        async with self._connections.pooled.post(url, json=body) as response:
                            await response.read()
                    await asyncio.sleep(ABORT_REPEAT_S)
        for record in records:
            self.cut(record, work.ATTEMPT_END_STOPPED)
