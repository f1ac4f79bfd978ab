"""PoolService's calls for uploads. Threads do all that touches the bytes."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import grpc

from rollpool.common.errors import RollpoolError, invalid, unavailable
from rollpool.common.limits import check_id, check_known_fields
from rollpool.common.server import Context
from rollpool.pool_manager.core import growth, jobs, pools
from rollpool.pool_manager.core.records import Job, Pool
from rollpool.pool_manager.core.state import State
from rollpool.pool_manager.leader import Leader
from rollpool.pool_manager.permissions import own_job
from rollpool.pool_manager.resolving import base_of
from rollpool.pool_manager.weights.base_model import read_layout
from rollpool.pool_manager.weights.served_type import served_type, wider_tensors
from rollpool.pool_manager.weights.spool import (
    MAX_PART_BYTES,
    Spool,
    UploadBounds,
    stays_after,
    too_large,
)
from rollpool.pool_manager.weights.store import WeightsStore
from rollpool.pool_manager.weights.uploads import room_for
from rollpool.v1 import resources_pb2 as pb
from rollpool.v1 import uploads_pb2 as api

MAX_WRITES = 16
# A caller asks within seconds why its stream ended, so few other refusals can come between.
MAX_REFUSALS = 256

T = TypeVar("T")
_Request = api.BeginUploadRequest | api.WriteUploadRequest | api.CancelUploadRequest


class UploadCalls:
    def __init__(self, leader: Leader, store: WeightsStore) -> None:
        self._leader = leader
        self._store = store
        self._uploads = store.uploads
        self._threads = ThreadPoolExecutor(MAX_WRITES, "upload")
        # gRPC may hide a refusal from a caller that is still writing. It then begins again.
        self._refusals: dict[tuple[str, str], RollpoolError] = {}

    async def GetServedType(
        self, request: api.GetServedTypeRequest, _: Context
    ) -> api.GetServedTypeResponse:
        state = self._leader.term().state
        pool = state.pools[own_job(state, request.job_id, request.job_uid).pool_id]
        engine_args, reported = pools.engine_args(state, pool), _reported_types(state, pool)

        def answer() -> api.GetServedTypeResponse:
            layout = read_layout(base := base_of(pool))
            dtype = served_type(layout, engine_args, reported)
            return api.GetServedTypeResponse(
                dtype=dtype, wider_tensors=wider_tensors(layout, dtype), vocab_size=base.vocab_size
            )

        return await self._run(answer)

    async def BeginUpload(
        self, request: api.BeginUploadRequest, _: Context
    ) -> api.BeginUploadResponse:
        job, pool = self._find(request)
        growth.check_served(job, pool)
        if refusal := self._refusals.pop((job.uid, request.upload_id), None):
            raise refusal
        # The answer depends on this job's revisions alone, never on what else the store holds.
        is_own = any(each.digest == request.base_digest for each in job.revisions)
        base = request.base_digest if is_own else ""

        def begin() -> api.BeginUploadResponse:
            with self._uploads.begin(job.uid, request.upload_id, base) as spool:
                return api.BeginUploadResponse(
                    received_parts=spool.parts, base_digest=spool.base_digest
                )

        return await self._run(begin)

    async def WriteUpload(
        self, requests: AsyncIterator[api.WriteUploadRequest], _: Context
    ) -> api.WriteUploadResponse:
        requests = aiter(requests)
        if (request := await anext(requests, None)) is None:
            raise invalid("WriteUpload needs a message that names the upload")
        job, pool = self._find(request)
        upload_id = request.upload_id
        try:
            return await self._receive(job, pool, request, requests)
        except RollpoolError as error:
            if not stays_after(error) and error.code is not grpc.StatusCode.NOT_FOUND:
                self._refusals[job.uid, upload_id] = copy.copy(error)  # without its frames
                if len(self._refusals) > MAX_REFUSALS:
                    del self._refusals[next(iter(self._refusals))]
                await self._run(lambda: self._uploads.drop(job.uid, upload_id))
            raise

    async def CancelUpload(
        self, request: api.CancelUploadRequest, _: Context
    ) -> api.CancelUploadResponse:
        job, _pool = self._find(request)
        await self._run(lambda: self._uploads.drop(job.uid, request.upload_id))
        return api.CancelUploadResponse()

    async def _receive(
        self,
        job: Job,
        pool: Pool,
        first: api.WriteUploadRequest,
        rest: AsyncIterator[api.WriteUploadRequest],
    ) -> api.WriteUploadResponse:
        upload_id = first.upload_id
        request: api.WriteUploadRequest | None = first
        room = await self._run(functools.partial(_room, job, pool))
        spool = await self._run(lambda: self._uploads.open(job.uid, upload_id, writing=True))
        try:
            while request is not None:
                # A stream ends with the lease, so that its caller finds the next leader.
                term = self._leader.term()
                jobs.renew(term.state, jobs.find(term.state, job.job_id, job.uid), term.now())
                await self._run(functools.partial(self._write, spool, request, room))
                request = await anext(rest, None)
        finally:
            self._threads.submit(self._uploads.stop_writing, job.uid, upload_id, spool)
        return api.WriteUploadResponse(received_parts=spool.parts)

    def _find(self, request: _Request) -> tuple[Job, Pool]:
        term = self._leader.term()
        job = own_job(term.state, request.job_id, request.job_uid)
        check_id("upload_id", request.upload_id, term.state.config.limits)
        jobs.renew(term.state, job, term.now())
        return job, term.state.pools[job.pool_id]

    def _write(self, spool: Spool, request: api.WriteUploadRequest, room: UploadBounds) -> None:
        check_known_fields(request)
        if (size := request.ByteSize()) > MAX_PART_BYTES:
            raise too_large(f"A message has {size} bytes; the limit is {MAX_PART_BYTES}")
        self._uploads.check_disk()
        spool.append(request.first_part, request.parts, room)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except OSError as error:
            raise self._store.failure("The upload", error) from error


def _room(job: Job, pool: Pool) -> UploadBounds:
    rank = job.spec.max_lora_rank or pool.max_lora_rank
    adapter = pool.tuning == pb.TUNING_LORA
    return room_for(read_layout(base_of(pool)), adapter=adapter, max_lora_rank=rank)


def _reported_types(state: State, pool: Pool) -> set[str]:
    """Those of the pool's nodes or, until it has any, of all that could be."""
    names = {replica.node for replica in pool.replicas if replica.node} or state.agents
    agents = [state.agents[name] for name in names if state.agents[name].alive]
    if not all(agent.agent_id for agent in agents):
        raise unavailable("POOL_MANAGER_UNAVAILABLE", "The pool-manager waits for its nodes")
    return {agent.engine_dtype for agent in agents}
