"""Joins calls that arrive while an earlier one is in flight. An idle caller waits for no timer."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
R = TypeVar("R")

# Redis runs nothing else during a script, so one call stays within a few milliseconds.
MAX_BATCH_ITEMS = 256


class Batcher(Generic[K, T, R]):
    """`run` gives one answer for each item. Items under one key keep their order."""

    def __init__(self, run: Callable[[K, list[T]], Awaitable[list[R]]]) -> None:
        self._run = run
        self._waiting: dict[K, deque[tuple[list[T], asyncio.Future[list[R]]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, key: K, items: list[T]) -> list[R]:
        answers: list[R] = []
        for start in range(0, len(items), MAX_BATCH_ITEMS):
            if key not in self._waiting:
                self._waiting[key] = deque()
                task = asyncio.create_task(self._drain(key))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            future: asyncio.Future[list[R]] = asyncio.get_running_loop().create_future()
            self._waiting[key].append((items[start : start + MAX_BATCH_ITEMS], future))
            answers += await future
        return answers

    async def _drain(self, key: K) -> None:
        waiting = self._waiting[key]
        while waiting:
            calls, items = [], list[T]()
            while waiting and len(items) + len(waiting[0][0]) <= MAX_BATCH_ITEMS:
                calls.append(waiting.popleft())
                items += calls[-1][0]
            try:
                answers = await self._run(key, items)
            except Exception as error:
                for _, future in calls:
                    if not future.done():
                        future.set_exception(error)
                continue
            start = 0
            for part, future in calls:
                if not future.done():
                    future.set_result(answers[start : start + len(part)])
                start += len(part)
        del self._waiting[key]
