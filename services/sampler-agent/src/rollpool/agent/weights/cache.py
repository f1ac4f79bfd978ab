"""The node's folder of fetched weights, which one agent holds at a time.

Folders appear and disappear by rename, so one that has its name was written to its end. Nothing is
synced: an agent checks a folder before it first uses it. Other files there are left alone.
"""

from __future__ import annotations

import asyncio
import fcntl
import itertools
import logging
import os
import re
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from rollpool.agent.core import eviction
from rollpool.agent.weights.checks import Check, inspect
from rollpool.common.host import cache_folder
from rollpool.common.threads import in_own_thread
from rollpool.common.weights.stored import STORE_MARK

log = logging.getLogger(__name__)

MODEL_PREFIX = "model-"
_FOLDER = re.compile(rf"({MODEL_PREFIX})?[0-9a-f]{{64}}")
_UNFINISHED = ".rollpool-unfinished"
_LOCK = ".rollpool-lock"


class Cache:
    def __init__(self, root: Path | None, size_bytes: int | None) -> None:
        """Without a `root` it takes a folder under ~/.cache, and only once it has a use for one."""
        self.size_bytes = size_bytes
        self.sizes: dict[str, int] = {}  # of its folders, the least recently needed first
        self.trouble = ""  # why the last weights did not fit
        self._root = root.absolute() if root else Path()
        self._chosen = root is not None
        self._drafts: dict[str, int] = {}
        self._lock: IO[str] | None = None
        self._opening = asyncio.Lock()

    async def open(self) -> None:
        """Raises OSError if the folder cannot be used."""
        async with self._opening:
            if self._lock is None:
                self.sizes = await in_own_thread(self._open)

    def folder(self, name: str) -> Path | None:
        return self._root / name if name in self.sizes else None

    async def checked(self, name: str, prove: Callable[[Path], None]) -> Check | None:
        """None if it lacks the folder, or had it damaged and has removed it."""
        await self.open()
        if folder := self.folder(name):
            check = await in_own_thread(inspect, folder, prove)
            if not check.fault:
                return check
            log.warning("a cached folder is damaged, and is fetched again: %s", check.fault)
            await self._remove([name])
        return None

    def touch(self, names: Iterable[str]) -> None:
        for name in self.sizes.keys() & names:
            self.sizes[name] = self.sizes.pop(name)

    @asynccontextmanager
    async def adding(
        self, name: str, size_bytes: int, needed: Collection[str], useful: Collection[str]
    ) -> AsyncIterator[Path]:
        """Makes room, or raises NoRoom. The folder gets its name if the block ends well."""
        self._root.mkdir(parents=True, exist_ok=True)  # people clear their caches
        free_bytes = shutil.disk_usage(self._root).free
        limit_bytes = eviction.limit_bytes(self.size_bytes, sum(self.sizes.values()), free_bytes)
        try:
            doomed = eviction.for_room(
                self.sizes | self._drafts,
                size_bytes,
                limit_bytes,
                needed={*needed, *self._drafts},
                useful={*useful, *self._models()},
            )
        except eviction.NoRoom as error:
            self.trouble = str(error)
            raise
        self.trouble, self._drafts[name] = "", size_bytes
        draft = self._unfinished()
        try:
            await self._remove(doomed)
            draft.mkdir(parents=True)
            yield draft
            draft.rename(self._root / name)
            self.sizes[name] = _size_bytes(self._root / name)
        except Exception:
            await in_own_thread(shutil.rmtree, draft, ignore_errors=True)
            raise
        finally:
            del self._drafts[name]

    def trim(self, kept: Collection[str]) -> None:
        """A base model stays until its room is needed, since the next job is likely to have it."""
        self._remove(eviction.surplus(self.sizes, {*kept, *self._models()}))

    def _models(self) -> list[str]:
        return [name for name in self.sizes if name.startswith(MODEL_PREFIX)]

    def _remove(self, names: list[str]) -> asyncio.Future[None]:
        """The folders are gone at once, and their room is free when the future is done."""
        doomed = []
        for name in self.sizes.keys() & names:
            doomed.append(self._unfinished())
            with suppress(FileNotFoundError):
                doomed[-1].parent.mkdir(exist_ok=True)
                (self._root / name).rename(doomed[-1])
            del self.sizes[name]
        return in_own_thread(_delete, doomed)

    def _unfinished(self) -> Path:
        return self._root / _UNFINISHED / uuid.uuid4().hex

    def _open(self) -> dict[str, int]:
        if self._chosen:
            lock = _hold(self._root)
        else:
            for number in itertools.count():  # a machine may run several agents
                self._root = cache_folder() / f"agent-{number}"
                with suppress(BlockingIOError):
                    lock = _hold(self._root)
                    break
        _delete([self._root / _UNFINISHED])
        folders = [path for path in self._root.iterdir() if _FOLDER.fullmatch(path.name)]
        sizes = {path.name: _size_bytes(path) for path in sorted(folders, key=os.path.getmtime)}
        self._lock = lock
        return sizes


def _hold(root: Path) -> IO[str]:
    if (root / STORE_MARK).exists():
        raise OSError("it is a weights store, whose folders the cache would remove")
    root.mkdir(parents=True, exist_ok=True)
    lock = (root / _LOCK).open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise BlockingIOError("another agent uses it") from None
    return lock


def _size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _delete(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
