"""One call of `publish` or `resume`: copy in the caller's time, then send in the job's turn.

Weights in memory are copied first, so the trainer may change them while they are sent. A folder
is left to the pool-manager if that sees the very same files, or if the client sees none.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import functools
import logging
import time
import uuid
import warnings
from collections.abc import Iterable
from typing import Any

from rollpool.client import loop_thread
from rollpool.client.options import fill
from rollpool.client.pool_managers import LONG_CALL_S
from rollpool.client.publishing import folders, models
from rollpool.client.publishing.future import PublishFuture
from rollpool.client.publishing.options import PublishOptions, PublishSettings, Weights, folder_of
from rollpool.client.publishing.progress import Progress
from rollpool.client.publishing.publisher import Publisher, QueuedPublish
from rollpool.client.publishing.ranks import Ranks, in_process_group, own_stream
from rollpool.client.publishing.snapshot import Snapshot
from rollpool.client.publishing.tensors import Cast, read_values
from rollpool.client.publishing.upload import Uploader
from rollpool.client.resources import Revision, read_revision
from rollpool.common.errors import RollpoolError, client_closed, invalid
from rollpool.v1 import pool_pb2, uploads_pb2

log = logging.getLogger(__name__)


class Publication:
    def __init__(
        self,
        publisher: Publisher,
        revision: str,
        weights: Weights,
        options: PublishOptions,
        *,
        keep: bool,
        move: bool = False,
        wait: bool = True,
        resume: bool = False,
    ) -> None:
        self._publisher, self._job = publisher, publisher.job
        self._settings = PublishSettings(options)
        self._path = folder_of(weights)
        self._weights: Weights = None if self._path else weights
        self._move, self._wait, self._resume = move, wait, resume
        self._check_arguments()
        request: Any = pool_pb2.ResumeJobRequest() if resume else pool_pb2.PublishRevisionRequest()
        self._request = fill(request, revision=revision, keep=keep)
        self._visible = bool(self._path and folders.is_visible(self._path))
        self._stamp = ""
        # Without a copy, the trainer may not touch its folder until the pool-manager has read it.
        self._copies_first = self._weights is not None or (self._visible and not wait and not move)
        self._awaited = wait or not self._copies_first
        self._snapshot, self._ranks, self._progress = Snapshot(), Ranks(), Progress()
        self._served = uploads_pb2.GetServedTypeResponse()
        self._failure: Exception | None = None
        self._copied = asyncio.Event()
        self._copy_s = 0.0
        self._turn: QueuedPublish | None = None
        self._abandoned = False

    def run(self) -> Any:
        """For `Job`. The caller's own thread reads the weights."""
        try:
            loop_thread.run(self._begin())
            self._copy()
            return self._outcome(loop_thread.run(self._go_on()))
        except BaseException:
            self._abandon()
            raise

    async def run_async(self) -> Any:
        """For `AsyncJob`. A thread reads the weights, so that the loop goes on."""

        def copy(stream: contextlib.AbstractContextManager[Any]) -> None:
            with stream:
                self._copy()

        try:
            await self._begin()
            await asyncio.to_thread(copy, own_stream())
            return self._outcome(await self._go_on())
        except BaseException:
            self._abandon()
            raise

    def _check_arguments(self) -> None:
        weights, settings = self._weights, self._settings
        is_tensors = isinstance(weights, Iterable) and not models.is_model(weights)
        if weights is not None and not is_tensors and not models.is_model(weights):
            raise invalid(
                f"the weights are a {type(weights).__name__}; they must be a torch module, a "
                "mapping or an iterator of (name, tensor), or the path of a folder"
            )
        if settings.adapter_config is not None and not is_tensors:
            raise invalid("adapter_config goes with tensors; a model or a folder has its own")
        if settings.dtype and weights is None:
            raise invalid("dtype goes with a model or tensors; a folder is published as it is")
        if self._move and not self._path:
            raise invalid("move goes with a folder")

    async def _begin(self) -> None:
        self._job._check_open()
        earlier = [turn.task for turn in self._publisher.turns]
        name = self._request.revision
        self._turn = self._publisher.start(self._run(earlier), name, awaited=self._awaited)
        self._turn.task.add_done_callback(functools.partial(self._end, self._turn.future))
        if self._abandoned:
            self._turn.task.cancel()
        if self._copies_first:  # this bounds the copies: one is sent, and one waits
            await _ended(earlier[:-1])
        if not self._resume:
            self._failure = self._publisher.take_unread_failure()
        if self._failure and self._path:
            raise self._failure
        if self._weights is not None and not self._failure:
            request = uploads_pb2.GetServedTypeRequest(**self._job._courier.job)
            try:
                self._served = await self._job._pool_managers.stub().GetServedType(request)
            except RollpoolError as error:  # the other ranks still need this one's shards
                self._failure = error

    def _copy(self) -> None:
        if not self._copies_first:
            # Here, since a thread that outlives the main one has no thread pool to ask.
            self._stamp = folders.stamp(self._path) if self._path and self._visible else ""
            return
        started = time.monotonic()
        self._progress.begin("copying")
        if self._path:
            with contextlib.closing(folders.OwnFolder(self._path, self._job.tuning)) as folder:
                self._copy_folder(folder)
        else:
            self._copy_weights()
        self._copy_s = time.monotonic() - started
        self._progress.begin("waiting")

    def _copy_weights(self) -> None:
        weights, self._weights, ranks = self._weights, None, self._ranks
        checkpoint = None
        try:
            if models.is_model(weights):
                any(map(ranks.meet, weights.parameters()))
                checkpoint = models.read_model(weights, ranks.gather)
            else:
                config = self._settings.adapter_config
                checkpoint = models.read_tensors(weights, config, ranks.gather)
            if self._failure is None:
                self._copy_checkpoint(checkpoint)
        except Exception as error:
            self._failure = error
        if checkpoint and in_process_group():  # the others wait in the gathers that are left
            collections.deque(checkpoint.tensors, maxlen=0)
        ranks.agree(self._failure)

    def _copy_checkpoint(self, checkpoint: models.Checkpoint) -> None:
        checkpoint.check(self._job.tuning, self._served.vocab_size)
        dtype = self._settings.dtype or self._served.dtype
        cast = Cast(dtype, tuple(self._served.wider_tensors), checkpoint.wider_patterns)
        copier = self._publisher.cache.copier(self._snapshot, self._settings)
        self._snapshot.files = checkpoint.files
        for name, tensor in checkpoint.tensors:
            if self._ranks.sends:
                copier.add(name, read_values(name, tensor, cast), self._count)
        if self._ranks.sends and not self._snapshot.tensors and self._job.tuning == "full":
            raise invalid("the weights have no tensors; an iterator can be published only once")

    def _copy_folder(self, folder: folders.OwnFolder) -> None:
        copier = self._publisher.cache.copier(self._snapshot, self._settings)
        self._snapshot.files = folder.files
        for name, values in folder.values():
            copier.add(name, values, self._count)
        folder.check_unchanged()

    def _count(self, size_bytes: int) -> None:
        """It also stops a thread that copies for a call that has ended."""
        if self._turn and self._turn.task.done():
            raise client_closed()
        self._progress.count(size_bytes)

    async def _go_on(self) -> PublishFuture:
        assert self._turn
        self._copied.set()
        if self._awaited:
            await asyncio.wait([self._turn.task])
        return self._turn.future

    def _outcome(self, future: PublishFuture) -> Revision | PublishFuture:
        """Warnings are shown at the line that called the job's method."""
        assert self._turn
        if self._awaited and isinstance(future._outcome, Revision):
            for warning in self._turn.task.result().warnings:
                warnings.warn(warning, stacklevel=4)
        return future.result() if self._wait else future

    def _abandon(self) -> None:
        self._abandoned = True
        if self._turn and not self._turn.task.done():
            self._turn.task.get_loop().call_soon_threadsafe(self._turn.task.cancel)

    async def _run(self, earlier: list[asyncio.Task[Any]]) -> Any:
        wanted = self._settings.progress
        wanted = wanted if self._awaited else bool(wanted)
        bar = asyncio.create_task(self._progress.show(self._request.revision, wanted))
        try:
            await self._copied.wait()
            answer = await (self._send_for_all if self._ranks.sends else self._hear)(earlier)
            if self._resume:
                self._job._resumed(answer.job.resumes)
                self._publisher.failed.clear()
            return answer
        finally:
            bar.cancel()
            await asyncio.wait([bar])

    async def _hear(self, earlier: list[asyncio.Task[Any]]) -> Any:
        await _ended(earlier)
        return await self._ranks.hear()

    async def _send_for_all(self, earlier: list[asyncio.Task[Any]]) -> Any:
        try:
            await _ended(earlier)
            answer = await self._send()
        except BaseException as error:
            await self._ranks.tell(error)
            raise
        await self._ranks.tell(answer)
        return answer

    async def _send(self) -> Any:
        if self._copies_first:
            return await self._upload()
        self._progress.begin("checking and storing")
        if not self._path:
            return await self._commit()
        try:
            move = self._move or None
            return await self._commit(path=self._path, folder_stamp=self._stamp, move=move)
        except RollpoolError as error:
            if error.reason != "FOLDER_DIFFERS":
                raise
        opened = await asyncio.to_thread(folders.OwnFolder, self._path, self._job.tuning)
        with contextlib.closing(opened):
            return await self._upload_folder(opened)

    async def _upload_folder(self, folder: folders.OwnFolder) -> Any:
        if self._move:
            folder.check_movable(self._job.base_model)
        if self._settings.cache:
            started = time.monotonic()
            self._progress.begin("copying")
            await asyncio.to_thread(self._copy_folder, folder)
            self._copy_s = time.monotonic() - started
        else:
            self._snapshot.files, self._snapshot.tensors = folder.files, folder.in_place()
        answer = await self._upload(None if self._settings.cache else folder)
        if self._move:
            answer.warnings.extend(await asyncio.to_thread(folder.remove))
        return answer

    async def _upload(self, read_in_place: folders.OwnFolder | None = None) -> Any:
        async def commit(upload: uploads_pb2.Upload) -> Any:
            if read_in_place:
                read_in_place.check_unchanged()
            return await self._commit(upload)

        cache = self._publisher.cache
        uploader = Uploader(self._job._pool_managers, self._job._courier.job, self._progress)
        answer = await uploader.send(self._snapshot, cache, commit)
        if self._settings.cache:
            cache.keep(self._snapshot, answer.revision.digest)
            self._snapshot = Snapshot()
        else:
            cache.keep(None, "")
        return answer

    async def _commit(self, upload: uploads_pb2.Upload | None = None, **fields: Any) -> Any:
        courier = self._job._courier
        run = {"resume_id": uuid.uuid4().hex} if self._resume else {"resumes": courier.resumes}
        request = type(self._request)(upload=upload, **courier.job)
        request.MergeFrom(self._request)
        method = "ResumeJob" if self._resume else "PublishRevision"
        call = self._job._pool_managers.call
        return await call(method, fill(request, **fields, **run), timeout_s=LONG_CALL_S)

    def _end(self, future: PublishFuture, task: asyncio.Task[Any]) -> None:
        self._snapshot.drop()
        if error := client_closed() if task.cancelled() else task.exception():
            if not self._wait and not self._abandoned:  # its future may never be asked
                log.error("could not publish %r: %s", future.revision, error)
                if self._ranks.sends:  # its next call fails on every rank, and so only once
                    self._publisher.failed.append(future)
            future._finish(error)
            return
        for warning in () if self._awaited else task.result().warnings:
            log.warning("%s", warning)
        revision = read_revision(task.result().revision)
        future._finish(dataclasses.replace(revision, copy_s=self._copy_s))


async def _ended(tasks: list[asyncio.Task[Any]]) -> None:
    if tasks:
        await asyncio.wait(tasks)
