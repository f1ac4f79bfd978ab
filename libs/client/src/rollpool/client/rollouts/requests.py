"""One rollout's requests. Their tokens are counted whether or not anyone still waits for them.

Once it is closed, none is sent; once it has drained, nothing more reaches the ledger.
"""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import grpc

from rollpool.client.future import SampleFuture
from rollpool.client.resources import Revision
from rollpool.client.results import Sequence
from rollpool.client.rollouts.draws import UNKNOWN_REVISION, Draw
from rollpool.client.rollouts.ledger import Ledger
from rollpool.common.errors import RollpoolError

if TYPE_CHECKING:
    from rollpool.client.async_job import AsyncJob

# Tokens whose revision cannot be looked up in this time are still used, but not carried over.
LOOKUP_TIMEOUT_S = 5.0

# These say nothing about one prompt, so every other would fail alike.
_BATCH_CODES = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNAVAILABLE,
}
_BATCH_REASONS = {"JOB_NOT_FOUND", "JOB_DELETED", "JOB_EXPIRED", "REVISION_NOT_FOUND"}

_alive: set[asyncio.Task[Any]] = set()  # asyncio holds its tasks only weakly


def spawn(coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """A task that nobody has to wait for."""
    task = asyncio.create_task(coroutine)
    _alive.add(task)
    task.add_done_callback(_alive.discard)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


async def list_revisions(job: AsyncJob, ledger: Ledger) -> list[Revision]:
    """The job's revisions, which the ledger also hears of."""

    async def rewinds() -> int | None:
        # With no staleness allowed, only tokens of a listed revision are ever used.
        return int((await job.info()).rewinds) if ledger.max_staleness else None

    before = await rewinds()
    revisions = await job.revisions()
    steady = before if before == await rewinds() else None
    ledger.observe((revision.number for revision in revisions), steady)
    return revisions


def _closed(message: str) -> RollpoolError:
    return RollpoolError(grpc.StatusCode.FAILED_PRECONDITION, "ROLLOUT_CLOSED", message)


class Requests:
    def __init__(
        self,
        job: AsyncJob,
        ledger: Ledger,
        revision: Revision,
        abort: Callable[[BaseException], None],
    ) -> None:
        self.rollout_id = f"rollout-{uuid.uuid4().hex}"
        self.revision = revision
        self.closed = False
        self._job = job
        self._ledger = ledger
        self._abort = abort  # ends the whole batch
        self._pending: set[asyncio.Task[Any]] = set()
        self._numbers = {revision.name: revision.number}
        self._looking_up = asyncio.Lock()

    async def sample(
        self,
        draw: Draw,
        prompt: list[int],
        arguments: dict[str, Any],
        record: Callable[[Sequence], None] | None = None,
    ) -> list[Sequence]:
        """Finished sequences. `record` also gets the unfinished ones, after a cancel or close."""
        if self.closed:
            raise _closed("the batch has ended, so its rollout takes no more turns")
        future = self._job._sample(
            prompt, rollout_id=self.rollout_id, revision=self.revision.name, **arguments
        )
        task = spawn(self._collect(future, draw, record))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        try:
            sequences: list[Sequence] = await asyncio.shield(task)
            if any(sequence.finish_reason == "cancelled" for sequence in sequences):
                raise RollpoolError(
                    grpc.StatusCode.CANCELLED,
                    "ROLLOUT_INTERRUPTED",
                    f"work on revision {self.revision.name!r} was cancelled from elsewhere, as by "
                    "a rewind; no prompt is lost, so call next_batch again",
                )
        except asyncio.CancelledError:
            if not self.closed:  # closing cancels them all with one call
                future.cancel()
            raise
        except RollpoolError as error:
            if error.code in _BATCH_CODES or error.reason in _BATCH_REASONS:
                self._abort(error)
            raise
        return sequences

    def close(self, timeout_s: float) -> asyncio.Task[Any]:
        """Refuses requests from now on, and has the server do so. It outlives a cancelled batch."""
        self.closed = True
        return spawn(self._job._close_rollout(self.rollout_id, timeout_s))

    async def drain(self, closing: asyncio.Task[Any], timeout_s: float) -> bool:
        """Whether every request ended in time. Those that did not are cancelled one by one."""
        try:
            if self._pending:
                await asyncio.wait({closing, *self._pending}, timeout=timeout_s)
            return not self._pending
        finally:
            for task in self._pending:
                task.cancel()

    async def _collect(
        self, future: SampleFuture, draw: Draw, record: Callable[[Sequence], None] | None
    ) -> list[Sequence]:
        sequences = (await future).sequences
        names = {span.revision for sequence in sequences for span in sequence.spans}
        if names - self._numbers.keys():
            await self._look_up(names)
        draw.made_by |= {self._numbers[name] for name in names}
        self._ledger.generated_tokens += sum(len(sequence.token_ids) for sequence in sequences)
        if record:
            for sequence in sequences:
                record(sequence)
        return sequences

    async def _look_up(self, names: set[str]) -> None:
        """Spans give names, which a rewind frees, so carried tokens go by number."""
        async with self._looking_up:
            if names <= self._numbers.keys():
                return
            numbers = dict.fromkeys(names, UNKNOWN_REVISION)
            with contextlib.suppress(RollpoolError, TimeoutError):
                async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                    revisions = await list_revisions(self._job, self._ledger)
                numbers |= {r.name: r.number for r in revisions if r.name in names}
            self._numbers = numbers | self._numbers
