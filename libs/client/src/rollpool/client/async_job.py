"""One training run, for asyncio code. Every call names its uid, so none reaches a successor."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any, Unpack

import grpc
import numpy as np
from numpy.typing import NDArray

from rollpool.client import options as arguments
from rollpool.client.courier import Courier
from rollpool.client.dispatchers import CALL_TIMEOUT_S, Dispatchers
from rollpool.client.future import SampleFuture, WaitTimeout, when_done
from rollpool.client.options import JobChanges, RequestOptions, SampleOptions
from rollpool.client.peers import Tasks, can_retry, client_closed, retry_delay_s
from rollpool.client.pool_managers import PoolManagers
from rollpool.client.readiness import Readiness
from rollpool.client.resources import RequestStatus, Revision, read_revision
from rollpool.client.results import Result
from rollpool.client.stream import AsyncStream
from rollpool.client.tokens import TokenIds
from rollpool.common.errors import RollpoolError, invalid
from rollpool.common.limits import DEFAULT_DEADLINE_S
from rollpool.v1 import pool_pb2, resources_pb2, sampling_pb2

if TYPE_CHECKING:
    from rollpool.client.rollouts import AsyncRollouts, RolloutOptions

log = logging.getLogger(__name__)

# A lease or a hold is renewed this many times within its length, so that two renewals may fail.
_RENEWALS_PER_LEASE = 3
_READY_POLL_S = 0.1
# For calls that copy a checkpoint or wait for replicas to drain.
LONG_CALL_S = DEFAULT_DEADLINE_S
# A hold that cannot be released ends by itself.
_RELEASE_PATIENCE_S = 10.0


class AsyncJob:
    """Made by `AsyncClient.create_job` or `AsyncClient.get_job`."""

    def __init__(
        self, pool_managers: PoolManagers, dispatchers: Dispatchers, job: resources_pb2.Job
    ) -> None:
        self.job_id = job.job_id
        self.uid = job.uid
        self.base_model = job.base_model
        self.tuning = "lora" if job.tuning == resources_pb2.TUNING_LORA else "full"
        self.pool_id = job.pool_id
        self._pool_managers = pool_managers
        self._courier = Courier(dispatchers, job)
        self._tasks = Tasks()
        self._renewing: asyncio.Task[None] | None = None
        self._closed = False

    def __repr__(self) -> str:
        return f"<job {self.job_id!r}: {self.tuning} on {self.base_model}>"

    def sample(self, prompt_token_ids: TokenIds, **options: Unpack[SampleOptions]) -> SampleFuture:
        """Asks for `n` sequences, and returns at once."""
        return self._courier.submit(arguments.build_request(prompt_token_ids, options))

    def stream(self, prompt_token_ids: TokenIds, **options: Unpack[SampleOptions]) -> AsyncStream:
        """The same, giving the tokens as they come."""
        return AsyncStream(self._courier, arguments.build_request(prompt_token_ids, options))

    async def score(
        self, token_ids: TokenIds, **options: Unpack[RequestOptions]
    ) -> NDArray[np.float32]:
        """The raw logprob of each token given those before it. The first is NaN."""
        arguments.check_names(options, RequestOptions.__optional_keys__)
        result = await self._sample(token_ids, max_tokens=0, prompt_logprobs=True, **options)
        if result.prompt_logprobs is None:
            message = f"request {result.request_id!r} was cancelled before it was scored"
            raise RollpoolError(grpc.StatusCode.CANCELLED, "REQUEST_CANCELLED", message)
        return result.prompt_logprobs

    def rollouts(self, prompts: Iterable[Any], **options: Unpack[RolloutOptions]) -> AsyncRollouts:
        """Draws exact batches of useful groups from `prompts`."""
        from rollpool.client.rollouts import AsyncRollouts

        return AsyncRollouts(self, prompts, **options)

    async def result(self, request_id: str, timeout: float | None = None) -> Result:
        """Finds a request again and waits for its outcome. Giving up does not cancel it."""
        future = self._courier.find(request_id)
        await asyncio.wait([when_done(future)], timeout=timeout)
        if not future.done():
            raise await self._courier.timed_out(request_id, timeout)
        return future.result()

    async def status(self, request_id: str) -> RequestStatus:
        """How far a request is, and why it waits."""
        self._check_open()
        return await self._courier.status(request_id)

    async def publish(
        self, revision: str, path: str | os.PathLike[str], *, keep: bool = False, move: bool = False
    ) -> Revision:
        """Makes a folder's weights the newest revision. On return the folder may be overwritten."""
        fields = {"revision": revision, "path": arguments.absolute(path), "keep": keep}
        answer = await self._call(
            "PublishRevision", {**fields, "move": move}, timeout_s=LONG_CALL_S
        )
        return read_revision(answer.revision)

    async def revisions(self) -> list[Revision]:
        """Oldest first, starting with "base"."""
        answer = await self._call("ListRevisions", {})
        return [read_revision(revision) for revision in answer.revisions]

    async def rewind(self, revision: str) -> None:
        """Makes a revision the newest, cancels work on later ones and frees their names."""
        await self._call("RewindJob", {"revision": revision})

    async def delete_revision(self, revision: str) -> None:
        """Deletes a revision that is not the newest and that no request needs."""
        await self._call("DeleteRevision", {"revision": revision})

    async def update(self, **changes: Unpack[JobChanges]) -> None:
        """Changes the number of replicas, or of revisions that stay."""
        arguments.check_names(changes, JobChanges.__optional_keys__)
        await self._call("UpdateJob", dict(changes))

    async def delete(self) -> None:
        """Ends the job, if it has not ended. Its pending requests fail."""
        try:
            await self._call("DeleteJob", {})
        except RollpoolError as error:
            if error.code is not grpc.StatusCode.NOT_FOUND:
                raise
        if self._renewing:
            self._renewing.cancel()

    async def info(self) -> resources_pb2.Job:
        """The job as the pool-manager has it now."""
        job: resources_pb2.Job = (await self._call("GetJob", {})).job
        return job

    async def pool(self) -> resources_pb2.Pool:
        """Its pool, with the replicas and the backlog."""
        self._check_open()
        request = pool_pb2.GetPoolRequest(pool_id=self.pool_id)
        pool: resources_pb2.Pool = (await self._pool_managers.call("GetPool", request)).pool
        return pool

    async def wait_ready(self, replicas: int | None = None, timeout: float = 600.0) -> None:
        """Waits until this many replicas take work: by default, all that the job asks for."""
        if replicas is not None and replicas < 0:
            raise invalid(f"replicas is {replicas}; it cannot be negative")
        give_up_at = time.monotonic() + timeout
        job = await self.info()
        asked = job.sampler_replicas + job.prefill_replicas + job.decode_replicas
        readiness = Readiness(asked if replicas is None else replicas)
        while not readiness.see(await self._pool_or_nothing(), time.monotonic()):
            if time.monotonic() >= give_up_at:
                raise WaitTimeout(f"after {timeout:g} s, {readiness.describe()}")
            await asyncio.sleep(_READY_POLL_S)

    @contextlib.asynccontextmanager
    async def hold_devices(self, hold_s: float = 60.0) -> AsyncIterator[None]:
        """Inside, the replicas on the job's `colocate` devices are asleep and requests wait.

        The hold is renewed on the event loop, and ends `hold_s` after the last renewal.
        """
        hold = {"hold_id": uuid.uuid4().hex}
        leaving = asyncio.Event()

        async def acquire() -> None:
            await self._call("AcquireDevices", {**hold, "hold_s": hold_s}, timeout_s=LONG_CALL_S)

        async def renew() -> None:
            left = self._tasks.start(leaving.wait())
            while not (await asyncio.wait([left], timeout=hold_s / _RENEWALS_PER_LEASE))[0]:
                await acquire()

        try:
            await acquire()
            renewing = self._tasks.start(renew())
            try:
                yield
            finally:
                # A renewal in flight must land first, or it would take the devices again.
                leaving.set()
                await asyncio.wait([renewing], timeout=_RELEASE_PATIENCE_S)
                renewing.cancel()
            if renewing.done() and not renewing.cancelled():
                renewing.result()
        finally:
            with contextlib.suppress(RollpoolError):
                await self._call("ReleaseDevices", hold, patience_s=_RELEASE_PATIENCE_S)

    def _sample(
        self,
        prompt: TokenIds,
        *,
        rollout_id: str = "",
        continued_tokens: int = 0,
        **options: Any,
    ) -> SampleFuture:
        request = arguments.build_request(prompt, options)
        request.rollout_id, request.continued_tokens = rollout_id, continued_tokens
        return self._courier.submit(request)

    async def _close_rollout(self, rollout_id: str, timeout_s: float) -> bool:
        """Whether all its requests have ended. Raises if no dispatcher could be told in time."""
        self._check_open()
        request = sampling_pb2.CloseRolloutRequest(rollout_id=rollout_id, **self._courier.job)
        give_up_at = time.monotonic() + timeout_s
        failures = itertools.count()
        while True:
            request.drain_timeout_s = left_s = max(give_up_at - time.monotonic(), 0.0)
            try:
                answer = await self._courier.call("CloseRollout", request, left_s + CALL_TIMEOUT_S)
                return bool(answer.drained)
            except RollpoolError as error:
                if not can_retry(error) or time.monotonic() >= give_up_at:
                    raise
                await asyncio.sleep(retry_delay_s(error, next(failures)))

    def _keep_alive(self, lease_s: float) -> None:
        if self._renewing is None or self._renewing.done():
            self._renewing = self._tasks.start(self._renew(lease_s))

    async def _close(self) -> None:
        self._closed = True
        await self._tasks.close()
        await self._courier.close()

    async def _renew(self, lease_s: float) -> None:
        while True:
            await asyncio.sleep(lease_s / _RENEWALS_PER_LEASE)
            try:
                await self._call("RenewJob", {})
            except RollpoolError as error:
                if error.code is grpc.StatusCode.NOT_FOUND:
                    return
                log.warning("could not renew the lease of job %r: %s", self.job_id, error)

    async def _pool_or_nothing(self) -> resources_pb2.Pool:
        try:
            return await self.pool()
        except RollpoolError as error:
            if error.code is not grpc.StatusCode.NOT_FOUND:
                raise
        await self.info()  # raises if the job has ended; a live job's pool is made again
        return resources_pb2.Pool()

    async def _call(self, method: str, fields: dict[str, Any], **timing: float) -> Any:
        self._check_open()
        request = getattr(pool_pb2, f"{method}Request")(**self._courier.job)
        return await self._pool_managers.call(method, arguments.fill(request, **fields), **timing)

    def _check_open(self) -> None:
        if self._closed:
            raise client_closed()
