"""Streams a snapshot to the pool-manager, as differences where both hold the same base.

After a break it goes on from the last part that arrived. If the base turns out to be of no use, or
the parts were damaged on the way, it sends the snapshot once more, whole.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from rollpool.client.pool_managers import LONG_CALL_S, PoolManagers
from rollpool.client.publishing.progress import Progress
from rollpool.client.publishing.snapshot import Snapshot, SnapshotCache
from rollpool.common.errors import RollpoolError
from rollpool.common.retries import can_retry, retry_delay_s
from rollpool.common.weights.difference import pack
from rollpool.common.weights.hashing import CHUNK_BYTES, THREADS
from rollpool.common.weights.upload_parts import file_part, tensor_part
from rollpool.v1 import uploads_pb2 as pb

log = logging.getLogger(__name__)

# An upload is given up after this many breaks with no new part received. An outage does not count,
# because BeginUpload waits it out.
_MAX_FRUITLESS_BREAKS = 8
_CANCEL_S = 2.0
# What a tensor's header is taken to add to a message.
_HEADER_BYTES = 512
# A message costs both sides more than a small difference does, so these wait for each other until
# they have this many bytes, or stand for this many.
_FULL_PACKED_BYTES = 512 << 10
_FULL_BYTES = 32 * CHUNK_BYTES
_BEGIN_AGAIN = frozenset({"UPLOAD_NOT_FOUND", "UPLOAD_OUT_OF_STEP"})
_SEND_WHOLE = frozenset({"UPLOAD_BASE_UNUSABLE", "UPLOAD_DAMAGED"})

# Makes a revision of a finished upload, and gives the answer.
Commit = Callable[[pb.Upload], Awaitable[Any]]


class _Part(NamedTuple):
    name: str
    start: int | None = None  # of a chunk; None for a tensor's header or a file
    size_bytes: int = 0
    is_file: bool = False


class _Packed(NamedTuple):
    message: pb.WriteUploadRequest
    packed_bytes: int
    size_bytes: int  # of the tensors that it stands for

    def join(self, following: _Packed) -> _Packed:
        self.message.parts.extend(following.message.parts)
        packed_bytes = self.packed_bytes + following.packed_bytes
        return _Packed(self.message, packed_bytes, self.size_bytes + following.size_bytes)

    @property
    def is_full(self) -> bool:
        return self.packed_bytes >= _FULL_PACKED_BYTES or self.size_bytes >= _FULL_BYTES


class Uploader(NamedTuple):
    pool_managers: PoolManagers
    job: dict[str, str]  # its id and its uid
    progress: Progress

    async def send(self, snapshot: Snapshot, cache: SnapshotCache, commit: Commit) -> Any:
        try:
            return await self._send(snapshot, cache.base, cache.base_digest, commit)
        except RollpoolError as error:
            if error.reason not in _SEND_WHOLE:
                raise
            log.warning("sending the weights again, whole: %s", error)
        return await self._send(snapshot, None, "", commit)

    async def _send(
        self, snapshot: Snapshot, base: Snapshot | None, digest: str, commit: Commit
    ) -> Any:
        upload = pb.Upload(upload_id=uuid.uuid4().hex, parts=sum(1 for _ in _parts(snapshot)))
        ids: dict[str, Any] = {**self.job, "upload_id": upload.upload_id}
        furthest = breaks = 0
        async with self._cancelling(ids):
            while True:
                request = pb.BeginUploadRequest(base_digest=digest, **ids)
                begun = await self.pool_managers.stub().BeginUpload(request)
                if begun.received_parts > furthest:
                    furthest, breaks = begun.received_parts, 0
                shared = base if begun.base_digest else None
                stream = _Stream(ids, snapshot, shared, begun.received_parts, self.progress)
                try:
                    if begun.received_parts < upload.parts:
                        await stream.write(self.pool_managers)
                    self.progress.begin("checking and storing")
                    return await commit(upload)
                except RollpoolError as error:
                    breaks += 1
                    broke = error.reason in _BEGIN_AGAIN or (stream.open and can_retry(error))
                    if not broke or breaks > _MAX_FRUITLESS_BREAKS:
                        raise
                    await asyncio.sleep(retry_delay_s(error, breaks))

    @contextlib.asynccontextmanager
    async def _cancelling(self, ids: dict[str, Any]) -> AsyncIterator[None]:
        """Frees the pool-manager's disk at once. If this fails too, the upload expires there."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(RollpoolError):
                stub = self.pool_managers.stub(timeout_s=_CANCEL_S, patience_s=0)
                await stub.CancelUpload(pb.CancelUploadRequest(**ids))
            raise


class _Stream:
    """The messages from one part on. A few threads pack them ahead of the network."""

    def __init__(
        self,
        ids: dict[str, Any],
        snapshot: Snapshot,
        base: Snapshot | None,
        first_part: int,
        progress: Progress,
    ) -> None:
        self.open = False
        self._ids = ids
        self._snapshot = snapshot
        self._base = base.tensors if base else {}
        self._first_part = first_part
        self._progress = progress
        self._failure: Exception | None = None

    async def write(self, pool_managers: PoolManagers) -> None:
        self.open = True
        # An iterable and not an iterator, so that a try at another pool-manager starts it again.
        messages: Any = self
        try:
            await pool_managers.stub(timeout_s=LONG_CALL_S, patience_s=0).WriteUpload(messages)
        except RollpoolError:
            if not self._failure:  # a failure to pack is the real cause, and is raised below
                raise
        if self._failure:
            raise self._failure
        self.open = False

    async def __aiter__(self) -> AsyncIterator[pb.WriteUploadRequest]:
        parts, number = _parts(self._snapshot), self._first_part
        self._progress.begin("sending", self._snapshot.size_bytes)
        self._progress.count(sum(part.size_bytes for part in itertools.islice(parts, number)))
        loop, groups = asyncio.get_running_loop(), _groups(parts)
        ahead: deque[asyncio.Future[_Packed]] = deque()
        ready: _Packed | None = None
        try:
            while True:
                for group in itertools.islice(groups, THREADS - len(ahead)):
                    ahead.append(loop.run_in_executor(None, self._message, number, group))
                    number += len(group)
                if ready and (ready.is_full or not ahead):
                    yield ready.message
                    self._progress.count(ready.size_bytes)
                    ready = None
                if not ahead:
                    return
                packed = await ahead.popleft()
                ready = ready.join(packed) if ready else packed
        except Exception as error:  # gRPC would log it, and report a cancelled call
            self._failure = error
        finally:
            for packing in ahead:
                if not packing.cancel():
                    packing.exception()

    def _message(self, number: int, parts: list[_Part]) -> _Packed:
        message, packed_bytes = pb.WriteUploadRequest(first_part=number, **self._ids), 0
        for name, start, size, is_file in parts:
            if is_file:
                message.parts.append(file_part(name, self._snapshot.files[name]))
                packed_bytes += len(self._snapshot.files[name])
                continue
            new, old = self._snapshot.tensors[name], self._base.get(name)
            if start is None:
                message.parts.append(tensor_part(name, new.type))
                packed_bytes += _HEADER_BYTES
            else:
                base = old.read(start, size) if old and old.type == new.type else None
                chunk = pack(new.read(start, size), base, new.type.dtype)
                message.parts.add().chunk = chunk
                packed_bytes += len(chunk)
        return _Packed(message, packed_bytes, sum(part.size_bytes for part in parts))


def _parts(snapshot: Snapshot) -> Iterator[_Part]:
    for name in snapshot.files:
        yield _Part(name, is_file=True)
    for name, tensor in snapshot.tensors.items():
        yield _Part(name)
        size = tensor.type.size_bytes
        for start in range(0, size, CHUNK_BYTES):
            yield _Part(name, start, min(CHUNK_BYTES, size - start))


def _groups(parts: Iterator[_Part]) -> Iterator[list[_Part]]:
    """What a thread packs at a time: up to a file, or less than two chunks' worth of tensors."""
    group, size = [], 0
    for part in parts:
        group.append(part)
        size += part.size_bytes or _HEADER_BYTES
        if part.is_file or size >= CHUNK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
