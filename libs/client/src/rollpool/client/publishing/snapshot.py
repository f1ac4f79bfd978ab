"""Copies of weights that stay as they are while the trainer goes on.

A snapshot is what gets sent, as often as breaks require, and then the base of the next difference.
A job's snapshots share a bound on memory. What does not fit lies in a file with no name, which
goes with the snapshot or the process.
"""

from __future__ import annotations

import functools
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import grpc
import numpy as np

from rollpool.client.publishing.options import PublishSettings
from rollpool.client.publishing.tensors import Block, Values
from rollpool.common.errors import RollpoolError, invalid
from rollpool.common.weights.tensor_file import TensorType

# What a copy takes at a time, which bounds the memory of a cast and of a write to disk.
_BLOCK_BYTES = 8 << 20


class Held(NamedTuple):
    type: TensorType
    read: Callable[[int, int], memoryview]  # so many bytes from an offset on


class Snapshot:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.tensors: dict[str, Held] = {}
        self.buffers: list[Block] = []
        self.memory_bytes = 0

    @property
    def size_bytes(self) -> int:
        return sum(each.type.size_bytes for each in self.tensors.values())

    def drop(self) -> None:
        """Frees it, although an error's traceback may still refer to it."""
        self.tensors.clear()
        self.buffers, self.memory_bytes = [], 0


class SnapshotCache:
    """One job's snapshots."""

    def __init__(self) -> None:
        self.base: Snapshot | None = None  # the last one that was published
        self.base_digest = ""
        self._snapshots: list[weakref.ref[Snapshot]] = []
        # The buffers of the base before. Filling them again is far quicker than fresh memory.
        self._spare: list[Snapshot] = []

    def copier(self, snapshot: Snapshot, settings: PublishSettings) -> Copier:
        """Any thread may call it. The spare is taken in one step, so no two copies share it."""
        try:
            spare = self._spare.pop().buffers
        except IndexError:
            spare = []
        self._snapshots.append(weakref.ref(snapshot, self._snapshots.remove))
        return Copier(snapshot, spare, settings, self._memory_bytes)

    def keep(self, snapshot: Snapshot | None, digest: str) -> None:
        """Only a finished snapshot's buffers are used again, since no thread can be filling it."""
        old, self._spare = self.base or Snapshot(), []
        if snapshot:
            old.tensors.clear()
            self._spare.append(old)
        else:
            old.drop()
        self.base, self.base_digest = snapshot, digest if snapshot else ""

    def _memory_bytes(self) -> int:
        return sum(snapshot.memory_bytes for each in self._snapshots.copy() if (snapshot := each()))


class Copier:
    """Fills one snapshot."""

    def __init__(
        self,
        snapshot: Snapshot,
        spare: list[Block],
        settings: PublishSettings,
        used: Callable[[], int],
    ) -> None:
        self._snapshot = snapshot
        self._settings = settings
        self._used_bytes = used
        self._file: _File | None = None
        self._spare: dict[int, list[Block]] = defaultdict(list)
        for buffer in spare:
            self._spare[len(buffer)].append(buffer)

    def add(self, name: str, values: Values, count: Callable[[int], None]) -> None:
        if name in self._snapshot.tensors:
            raise invalid(f"the weights have two tensors that would be saved as {name!r}")
        size = values.type.size_bytes
        if self._used_bytes() + size > self._settings.memory_bytes:
            read = self._add_to_file(values, count)
        else:
            buffer = self._allocate(size)
            for start in range(0, size, _BLOCK_BYTES):
                values.copy(start, block := buffer[start : start + _BLOCK_BYTES])
                count(len(block))
            read = functools.partial(_read_memory, buffer)
        self._snapshot.tensors[name] = Held(values.type, read)

    def _allocate(self, size: int) -> Block:
        if not self._spare[size]:  # these are other tensors than before
            self._spare.clear()
            self._spare[size].append(np.empty(size, np.uint8))
        self._snapshot.buffers.append(buffer := self._spare[size].pop())
        self._snapshot.memory_bytes += size
        return buffer

    def _add_to_file(
        self, values: Values, count: Callable[[int], None]
    ) -> Callable[[int, int], memoryview]:
        size, folder = values.type.size_bytes, self._settings.cache_dir
        scratch = np.empty(min(size, _BLOCK_BYTES), np.uint8)
        try:
            file = self._file = self._file or _File(folder)
            offset = file.size_bytes
            for start in range(0, size, _BLOCK_BYTES):
                values.copy(start, block := scratch[: size - start])
                file.append(block.data)
                count(len(block))
        except OSError as error:
            raise RollpoolError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                "PUBLISH_CACHE_FAILED",
                f"the weights do not fit in cache_memory_bytes ({self._settings.memory_bytes}), "
                f"and the rest cannot be written to {folder or tempfile.gettempdir()} "
                f"({error.strerror}); raise that bound, or name another cache_dir",
            ) from error
        return functools.partial(file.read, offset)


class _File:
    """It closes when nothing refers to it, so a thread that outlives its publish is safe."""

    def __init__(self, folder: str | None) -> None:
        self.size_bytes = 0
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: memoryview) -> None:
        while data:
            written = os.pwrite(self._file.fileno(), data, self.size_bytes)
            data = data[written:]
            self.size_bytes += written

    def read(self, offset: int, start: int, size: int) -> memoryview:
        return memoryview(os.pread(self._file.fileno(), size, offset + start))


def _read_memory(buffer: Block, start: int, size: int) -> memoryview:
    return buffer[start : start + size].data
