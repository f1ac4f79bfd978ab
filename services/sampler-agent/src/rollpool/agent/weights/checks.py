"""Remembers which folders hold their weights: checked once for a node, again if a file changes."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from rollpool.common.weights.stored import DamagedWeights

log = logging.getLogger(__name__)

# More than the adapters that a node's engines hold at once.
MAX_REMEMBERED = 1024
# A read can fail for a while with no file changing, so a fault is not final. It stands for this
# long, or for twice the time that it took to find.
MIN_FAULT_S = 1.0

_Files = frozenset[tuple[str, int, int, int]]


@dataclass(frozen=True)
class Check:
    path: str
    files: _Files  # as they were before they were read
    fault: str = ""  # why the weights cannot be had; "" if the folder holds them
    until_s: float = math.inf
    instead_of: Check | None = None  # the store's own folder, as it was when this one was chosen

    async def is_current(self) -> bool:
        return not self.path or await asyncio.to_thread(_files, self.path) == self.files

    async def stands(self) -> bool:
        """Whether there is no need to look again.

        A copy gives way once the store's folder shows or is mended, because an attached engine on
        another machine may see only that folder.
        """
        if time.monotonic() >= self.until_s or not await self.is_current():
            return False
        return self.instead_of is None or await self.instead_of.is_current()

    def failed(self, fault: str, cost_s: float = 0.0) -> Check:
        return replace(self, fault=fault, until_s=time.monotonic() + max(MIN_FAULT_S, 2 * cost_s))


# The base weights have no path, and no digest to be checked against.
NO_FOLDER = Check("", frozenset())


def as_it_is(folder: Path) -> Check:
    return Check(str(folder), _files(str(folder)))


def inspect(folder: Path, prove: Callable[[Path], None]) -> Check:
    """Blocks while `prove` reads the folder."""
    check, began_s = as_it_is(folder), time.monotonic()
    try:
        prove(folder)
    except (DamagedWeights, OSError) as error:
        return check.failed(str(error), time.monotonic() - began_s)
    return check


class Checks:
    def __init__(self, on_done: Callable[[str], None]) -> None:
        self._on_done = on_done
        # By name: where the weights were said to be, and the task that finds them.
        self._tasks: OrderedDict[str, tuple[str, asyncio.Task[Check]]] = OrderedDict()

    def __contains__(self, name: str) -> bool:
        return name in self._tasks

    def has_ended(self, name: str) -> bool:
        return name in self._tasks and self._tasks[name][1].done()

    @property
    def running(self) -> list[asyncio.Task[Check]]:
        return [task for _, task in self._tasks.values() if not task.done()]

    async def look(
        self, name: str, origin: str, find: Callable[[], Awaitable[Check]]
    ) -> Check | None:
        """None while `find` runs, for this caller or another. Then `on_done` gets the name."""
        while known := self._tasks.get(name):
            self._tasks.move_to_end(name)
            if not known[1].done():
                return None
            check = known[1].result()
            if known[0] == origin and await check.stands():
                return check
            if self._tasks.get(name) is known:  # else another replica has begun again
                del self._tasks[name]
        self.begin(name, origin, find)
        return None

    async def wait(self, name: str, origin: str, find: Callable[[], Awaitable[Check]]) -> Check:
        while not (check := await self.look(name, origin, find)):
            await asyncio.wait([self._tasks[name][1]])
        return check

    def begin(self, name: str, origin: str, find: Callable[[], Awaitable[Check]]) -> None:
        task = asyncio.create_task(_contained(find))
        task.add_done_callback(lambda _: self._on_done(name))
        self._tasks[name] = origin, task
        done = (each for each, (_, its_task) in self._tasks.items() if its_task.done())
        for oldest in list(islice(done, max(len(self._tasks) - MAX_REMEMBERED, 0))):
            del self._tasks[oldest]


async def _contained(find: Callable[[], Awaitable[Check]]) -> Check:
    try:
        return await find()
    except Exception as error:  # a surprise with one revision must not end the engines that wait
        log.exception("cannot get weights")
        return NO_FOLDER.failed(f"the agent failed: {error!r}")


def _files(path: str) -> _Files:
    try:
        with os.scandir(path) as entries:
            stats = [(entry.name, entry.stat()) for entry in entries]
    except OSError:
        return frozenset()
    return frozenset((name, s.st_ino, s.st_size, s.st_mtime_ns) for name, s in stats)
