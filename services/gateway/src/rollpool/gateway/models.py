"""Each job's tokenizer and chat template, copied from the pool-manager and loaded once."""

from __future__ import annotations

import asyncio
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from rollpool.common.errors import RollpoolError, unavailable
from rollpool.common.weights.model_files import PASSING_CODES, fetch_model, list_model
from rollpool.gateway.chat.loading import load_model
from rollpool.gateway.chat.prompts import ChatModel
from rollpool.gateway.cluster import Cluster, KnownJob
from rollpool.internal.v1.weights_pb2_grpc import WeightsServiceStub

if TYPE_CHECKING:
    from rollpool.internal.v1.weights_pb2_grpc import WeightsServiceAsyncStub

# Other jobs' tokenizers wait behind a fetch, so one that stalls must end.
FETCH_TIMEOUT_S = 60.0


class Models:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By job uid, with the stamp of the files. Jobs on the same files share one model.
        self._loads: dict[str, asyncio.Task[tuple[str, ChatModel]]] = {}
        self._loading = asyncio.Lock()  # two threads must not import transformers at once
        cluster.listeners.append(self._forget_ended_jobs)

    def preload(self, job: KnownJob) -> None:
        if job.view.uid not in self._loads:
            self._start(job)

    async def get(self, job: KnownJob) -> ChatModel:
        """A load that failed is tried again."""
        load = self._loads.get(job.view.uid)
        if load is None or (load.done() and load.exception()):
            load = self._start(job)
        return (load.result() if load.done() else await asyncio.shield(load))[1]

    def _start(self, job: KnownJob) -> asyncio.Task[tuple[str, ChatModel]]:
        load = self._loads[job.view.uid] = asyncio.create_task(self._load(job))
        # A call that needs the model gets the error, and the token route needs none.
        load.add_done_callback(lambda _: load.cancelled() or load.exception())
        return load

    def _forget_ended_jobs(self) -> None:
        live = {job.view.uid for job in self._cluster.jobs.values()}
        self._loads = {uid: load for uid, load in self._loads.items() if uid in live}

    async def _load(self, job: KnownJob) -> tuple[str, ChatModel]:
        name, cause = job.pool.base_model, ""
        for channel in self._cluster.feed.channels():
            try:
                return await self._load_from(WeightsServiceStub(channel), job.pool.pool_id)
            except RollpoolError as error:
                if error.reason == "TOKENIZER_UNAVAILABLE":
                    raise
                cause = f"the tokenizer of {name!r} could not be fetched: {error.message}"
                if error.code not in PASSING_CODES:
                    code = grpc.StatusCode.FAILED_PRECONDITION
                    raise RollpoolError(code, "TOKENIZER_UNAVAILABLE", cause) from None
            except TimeoutError:
                cause = f"the tokenizer of {name!r} did not arrive within {FETCH_TIMEOUT_S:g} s"
        raise unavailable("POOL_MANAGER_UNAVAILABLE", cause)

    async def _load_from(
        self, stub: WeightsServiceAsyncStub, pool_id: str
    ) -> tuple[str, ChatModel]:
        listed = await list_model(stub, pool_id, without_weights=True)
        async with self._loading:
            if not (model := self._loaded(listed.stamp)):
                with tempfile.TemporaryDirectory(prefix="rollpool-tokenizer-") as folder:
                    async with asyncio.timeout(FETCH_TIMEOUT_S):
                        await fetch_model(stub, pool_id, listed, Path(folder))
                    model = await asyncio.to_thread(load_model, Path(folder))
        return listed.stamp, model

    def _loaded(self, stamp: str) -> ChatModel | None:
        done = (load for load in self._loads.values() if load.done() and not load.exception())
        return dict(load.result() for load in done).get(stamp)
