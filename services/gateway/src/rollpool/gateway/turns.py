"""Takes a call to its answer. On an endpoint the answer is made from what is on record.

No token is final until its result is saved, since a spoiled attempt or a new reader can drop all of
them. So nothing is given out before the whole turn is.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import grpc

from rollpool.common.errors import RollpoolError, unavailable
from rollpool.common.packed import TOKEN_BYTES
from rollpool.common.retries import can_retry
from rollpool.common.seeds import derive_seed
from rollpool.common.tasks import Tasks
from rollpool.gateway import settings
from rollpool.gateway.apis import Api, ApiAnswer
from rollpool.gateway.chat.messages import Ask
from rollpool.gateway.chat.prompts import ChatPrompt, prepare
from rollpool.gateway.chat.tree import Tree
from rollpool.gateway.cluster import KnownJob
from rollpool.gateway.dispatchers import Dispatchers
from rollpool.gateway.endpoints import Endpoint, key_ended
from rollpool.gateway.metrics import Counts
from rollpool.gateway.models import Models
from rollpool.gateway.store.formats import Claim
from rollpool.gateway.store.records import Records, Try
from rollpool.v1 import sampling_pb2 as pb

T = TypeVar("T")

# A larger body or result takes milliseconds to work on, for which other calls should not wait.
_INLINE_BYTES = 16 * 1024
# The SDKs send their first two retries within a second of giving up.
_RETRY_GRACE_S = 2.0
_MAX_ROUNDS = 3
_MARK_TRIES, _MARK_RETRY_S = 60, 0.5
_LAST_MARKS_S = 2.0
# After these, a request under a new id is sampled, or is refused for the true cause.
_WORTH_A_NEW_REQUEST = {"TURN_CANCELLED", "REQUEST_CONFLICT", "RESULT_EXPIRED"}
_RUN_ENDED = {"JOB_RESUMED", "JOB_DELETED", "JOB_EXPIRED", "JOB_NOT_FOUND"}


@dataclass(slots=True)
class ApiCall:
    api: Api
    ask: Ask
    job: KnownJob
    settings: pb.SampleRequest  # what its request starts from
    body_bytes: int
    endpoint: Endpoint | None = None  # without one, nothing is recorded
    digest: str = ""  # the same for each try
    is_retry: bool = False
    accepted: bool = False  # from then on admission cannot refuse it
    writing: tuple[Try, str] | None = None  # the try and its reply, once that may be on record


def request_id(reply: str) -> str:
    return f"turn-{reply}"


async def compute(size_bytes: int, work: Callable[[], T]) -> T:
    return work() if size_bytes <= _INLINE_BYTES else await asyncio.to_thread(work)


async def _answer(
    call: ApiCall, prompt: ChatPrompt, result: pb.Result, reply: str, created_s: int
) -> ApiAnswer:
    sequences = list(result.sequences)
    return await compute(
        result.ByteSize(), lambda: call.api.answer(prompt, sequences, reply, created_s)
    )


class Turns:
    def __init__(
        self, records: Records, dispatchers: Dispatchers, models: Models, counts: Counts
    ) -> None:
        self._records, self._dispatchers = records, dispatchers
        self._models, self._counts = models, counts
        self._tasks = Tasks()
        self._marks: set[asyncio.Task[None]] = set()

    async def prompt(self, call: ApiCall, max_context: int) -> ChatPrompt:
        model = await self._models.get(call.job) if call.api.needs_tokenizer else None
        tree, now_s = call.endpoint.tree if call.endpoint else Tree(), time.time()
        return await compute(
            call.body_bytes,
            lambda: prepare(model, tree, call.ask, now=now_s, max_context=max_context),
        )

    async def take(self, call: ApiCall) -> bytes:
        """The answer's body. Cancelling it releases the work, unless a retry takes that over."""
        try:
            return await self._take_in_rounds(call)
        except RollpoolError as error:
            if call.endpoint and error.reason in _RUN_ENDED:
                raise key_ended() from None
            if call.endpoint:
                await self.note_refusal(call.endpoint, error)
            raise

    async def note_refusal(self, endpoint: Endpoint, error: RollpoolError) -> None:
        """Records the error for the trainer, unless agents deal with such errors themselves."""
        if not can_retry(error) and error.reason != "CONTEXT_FULL":
            with contextlib.suppress(RollpoolError):
                await self._records.note_refusal(endpoint.id, error)

    def end(self, call: ApiCall, *, written: bool) -> None:
        """Notes whether the agent was given the reply that is on record."""
        if call.writing:
            self._counts.turns["delivered"] += written
            self._marks.add(mark := self._tasks.start(self._mark(*call.writing, written)))
            mark.add_done_callback(self._marks.discard)

    async def close(self) -> None:
        """Without its note, a turn that could not be written would be trained on."""
        if self._marks:
            await asyncio.wait(self._marks, timeout=_LAST_MARKS_S)
        await self._tasks.close()

    async def _take_in_rounds(self, call: ApiCall) -> bytes:
        max_context, rounds = call.job.pool.max_context, 1
        while True:
            prompt = await self.prompt(call, max_context)
            tags = settings.hints(call.api.name, call.ask)
            request = settings.turn_request(
                call.settings, prompt.token_ids, prompt.params, call.ask.n, tags
            )
            try:
                if call.endpoint:
                    return await self._recorded(call, call.endpoint, prompt, request)
                return await self._unrecorded(call, prompt, request)
            except RollpoolError as error:
                # The pool may learn its context only while the first turn waits for an engine.
                context = int(error.metadata.get("max_context", max_context))
                outlives = call.endpoint and call.endpoint.spec.outlive_revision
                retired = outlives and error.reason == "REVISION_NOT_FOUND"
                curable = retired or context != max_context or error.reason in _WORTH_A_NEW_REQUEST
                if not curable or rounds == _MAX_ROUNDS:
                    raise
                if retired:
                    call.settings.revision = ""
                max_context, rounds = context, rounds + 1

    async def _unrecorded(
        self, call: ApiCall, prompt: ChatPrompt, request: pb.SampleRequest
    ) -> bytes:
        reply = uuid.uuid4().hex
        request.request_id = request_id(reply)
        try:
            result = await self._sample(call, request)
        except asyncio.CancelledError:
            self._dispatchers.cancel(request, [request.request_id])
            raise
        finally:
            self._dispatchers.release(request)
        answer = await _answer(call, prompt, result, reply, int(time.time()))
        return answer.body

    async def _recorded(
        self, call: ApiCall, endpoint: Endpoint, prompt: ChatPrompt, request: pb.SampleRequest
    ) -> bytes:
        shared_tokens = (len(prompt.token_ids) - len(prompt.new_ids)) // TOKEN_BYTES
        traced = call.job.view.routed_expert_bytes and shared_tokens
        if traced and not request.params.HasField("routed_experts_start"):
            request.params.routed_experts_start = shared_tokens - 1  # its parent has those before
        attempt = Try(endpoint.id, call.digest, uuid.uuid4().hex, call.ask.n)
        try:
            found = await self._records.claim(
                attempt, joins=call.is_retry, added_bytes=attempt.n * len(prompt.new_ids)
            )
        except BaseException:
            if call.is_retry:  # Redis may have given it a saved reply to write
                call.writing = attempt, ""
            raise
        if found is None:
            raise key_ended()
        claim, saved = found
        self._counts.joined_retries += claim.id != attempt.holder
        if saved is None:
            result = await self._sample_claimed(call, attempt, claim, request)
            answer = await _answer(call, prompt, result, claim.id, claim.created_s)
            call.writing = attempt, claim.id
            saved = await self._records.save(attempt, claim.id, answer.turns, result)
            self._dispatchers.release(request)
            if saved is None:
                raise unavailable("REDIS_UNAVAILABLE", "the turn could not be recorded; try again")
            if saved is result:
                self._counts.branches.update(turn.cause for turn in answer.turns if turn.cause)
                return answer.body
        call.writing = attempt, claim.id
        answer = await _answer(call, prompt, saved, claim.id, claim.created_s)
        return answer.body

    async def _sample_claimed(
        self, call: ApiCall, attempt: Try, claim: Claim, request: pb.SampleRequest
    ) -> pb.Result:
        request.request_id = request_id(claim.id)
        if call.settings.params.HasField("seed"):
            # Otherwise an agent that asks the same twice would get one sample twice.
            request.params.seed = derive_seed(call.settings.params.seed, claim.number)
        try:
            return await self._sample(call, request)
        except asyncio.CancelledError:
            self._counts.turns["dropped"] += 1
            self._tasks.start(self._abandon(attempt, claim, request))
            raise
        except RollpoolError as error:
            self._counts.turns["failed"] += 1
            if await self._records.drop(attempt, claim):
                if claim.id != attempt.holder:  # the first try's request may still run
                    self._dispatchers.cancel(request, [request.request_id])
                elif call.accepted:
                    self._dispatchers.release(request)
            # If the first try has saved its turn and released the result, a new round finds it.
            call.is_retry |= error.reason == "RESULT_EXPIRED"
            raise

    async def _sample(self, call: ApiCall, request: pb.SampleRequest) -> pb.Result:
        acceptance = await self._dispatchers.submit(request)
        call.accepted = True
        result = await self._dispatchers.result(request, acceptance)
        if any(each.finish_reason == pb.FINISH_REASON_CANCELLED for each in result.sequences):
            message = "the turn was cancelled from elsewhere, as by a rewind of its job"
            raise RollpoolError(grpc.StatusCode.CANCELLED, "TURN_CANCELLED", message)
        return result

    async def _abandon(self, attempt: Try, claim: Claim, request: pb.SampleRequest) -> None:
        await asyncio.sleep(_RETRY_GRACE_S)
        with contextlib.suppress(RollpoolError):  # without Redis nothing can be cancelled
            if await self._records.drop(attempt, claim):
                self._dispatchers.cancel(request, [request.request_id])

    async def _mark(self, attempt: Try, reply: str, written: bool) -> None:
        for _ in range(_MARK_TRIES):
            with contextlib.suppress(RollpoolError):
                return await self._records.mark(attempt, reply, written=written)
            await asyncio.sleep(_MARK_RETRY_S)
