"""A revision is named only after its weights are stored, and named weights are never removed."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from rollpool.common.errors import RollpoolError
from rollpool.pool_manager.core import jobs, revisions
from rollpool.pool_manager.core.records import Job, Pool, Revision
from rollpool.pool_manager.core.specs import check_path
from rollpool.pool_manager.core.state import State
from rollpool.pool_manager.leader import Leader
from rollpool.pool_manager.permissions import AllowedPaths, own_job
from rollpool.pool_manager.weights.base_model import BaseModel, resolve_base_model
from rollpool.pool_manager.weights.claims import Claims
from rollpool.pool_manager.weights.folder import ADAPTER_WEIGHTS, MODEL_INDEX, MODEL_WEIGHTS
from rollpool.pool_manager.weights.store import StoredWeights, WeightsStore
from rollpool.v1 import resources_pb2 as pb
from rollpool.v1.pool_pb2 import PublishRevisionRequest

log = logging.getLogger(__name__)

COLLECT_EVERY_S = 2.0
# Copies that run at once, each job having at most one. More would only share the same disk.
MAX_COPIES = 16
MAX_UNRECORDED_MOVES = 16


class _Move(NamedTuple):
    job_uid: str
    rewinds: int
    revision: str
    path: str


class Publisher:
    def __init__(self, leader: Leader, store: WeightsStore, paths: AllowedPaths) -> None:
        self._paths = paths
        self._leader = leader
        self._store = store
        self._threads = ThreadPoolExecutor(MAX_COPIES, "publish")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by job uid
        self._running: set[asyncio.Task[Revision]] = set()
        self._claims = Claims()  # by job uid, from storing weights until they are named
        # Files that were handed over just as Redis failed. The repeated call finds them here.
        self._unrecorded: OrderedDict[_Move, StoredWeights] = OrderedDict()

    async def publish(self, request: PublishRevisionRequest) -> Revision:
        term = self._leader.term()
        job = own_job(term.state, request.job_id, request.job_uid)
        revisions.check_publishable(job, request.revision, term.state.config.limits)
        check_path("path", request.path)
        jobs.renew(term.state, job, term.now())
        rewinds = job.rewinds
        await asyncio.to_thread(self._paths.check, Path(request.path))
        # Until its turn it ends with its caller, who may by then be writing other weights there.
        turn = self._turns.setdefault(job.uid, asyncio.Lock())
        await turn.acquire()

        def finish(task: asyncio.Task[Revision]) -> None:
            self._running.discard(task)
            self._claims.release(job.uid)
            turn.release()
            if not task.cancelled():
                task.exception()  # its caller may be gone

        # Now it goes on if its caller hangs up: its thread cannot be stopped, and may take files.
        task = asyncio.create_task(self._publish(request, job.uid, rewinds))
        self._running.add(task)
        task.add_done_callback(finish)
        return await asyncio.shield(task)

    async def collect(self) -> None:
        """Removes weights that are no longer needed, for as long as the process runs."""
        while True:
            await asyncio.sleep(COLLECT_EVERY_S)
            try:
                await self._remove_unused(await asyncio.to_thread(self._store.digests))
                await asyncio.to_thread(self._store.clear_unfinished)
            except RollpoolError:
                continue  # only the leader collects
            except OSError as error:
                log.warning("the weights store cannot be cleaned: %s", error)

    async def _remove_unused(self, stored: set[str]) -> None:
        """Decides anew before each removal, since a publish may have named any of the rest."""
        while True:
            with self._claims.removing(self._removable(stored)) as digest:
                if not digest:
                    return
                await asyncio.to_thread(self._store.remove, digest)
            stored.remove(digest)

    def _removable(self, stored: set[str]) -> set[str]:
        term = self._leader.term()
        runs = {(job.uid, job.rewinds) for job in term.state.jobs.values()}
        waiting = {
            weights.digest
            for move, weights in self._unrecorded.items()
            if (move.job_uid, move.rewinds) in runs
        }
        return term.retention.removable(term.state, stored - waiting, term.now())

    async def _publish(self, request: PublishRevisionRequest, uid: str, rewinds: int) -> Revision:
        emptied = request.move and not await asyncio.to_thread(_has_weights, request.path)
        state = self._leader.term().state
        job = jobs.find(state, request.job_id, uid)
        known = revisions.named(job, request.revision)
        if known and emptied and known.moved_from == request.path:
            return await self._leader.apply(lambda *_: known)  # it may not be written yet
        key = _Move(uid, rewinds, request.revision, request.path)
        weights = self._unrecorded.get(key) if emptied else None
        move = request.move and not known  # a name that may be refused takes no files
        weights = weights or await self._add(job, state.pools[job.pool_id], request.path, move)
        if move:
            self._unrecorded[key] = weights
            if len(self._unrecorded) > MAX_UNRECORDED_MOVES:
                self._unrecorded.popitem(last=False)

        def record(state: State, now: float) -> Revision:
            self._unrecorded.pop(key, None)
            job = jobs.find(state, request.job_id, uid)
            jobs.renew(state, job, now)
            revision = Revision(
                name=request.revision,
                number=0,
                created_at=now,
                digest=weights.digest,
                path=str(weights.path),
                size_bytes=weights.size_bytes,
                keep=request.keep,
                moved_from=request.path if move else "",
            )
            return revisions.publish(job, revision, rewinds)

        return await self._leader.apply(record)

    async def _add(self, job: Job, pool: Pool, path: str, move: bool) -> StoredWeights:
        loop = asyncio.get_running_loop()
        add = functools.partial(
            self._store.add,
            Path(path),
            await loop.run_in_executor(self._threads, _base_model, pool),
            adapter=pool.tuning == pb.TUNING_LORA,
            max_lora_rank=job.spec.max_lora_rank or pool.max_lora_rank,
            move=move,
            allowed=self._paths.check,
            claim=functools.partial(self._claims.claim, job.uid),
        )
        return await loop.run_in_executor(self._threads, add)


def _base_model(pool: Pool) -> BaseModel:
    """What the engines really started with, which for an attached one may not be its name."""
    name = pool.model_path or pool.base_model
    if pool.model is None:
        return resolve_base_model(name)
    if pool.model.name != name and Path(name).is_dir():
        return resolve_base_model(name)
    model = pool.model
    return BaseModel(model.name, model.commit, model.vocab_size, model.max_context, model.tied)


def _has_weights(path: str) -> bool:
    names = ADAPTER_WEIGHTS, MODEL_WEIGHTS, MODEL_INDEX
    return any(os.path.lexists(Path(path, name)) for name in names)
