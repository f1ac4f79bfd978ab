"""Tasks and waits on the client's loop, for work that may outlive whoever started it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_alive: set[asyncio.Task[Any]] = set()  # asyncio holds its tasks only weakly


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that nobody has to wait for."""
    task = asyncio.create_task(coroutine)
    _alive.add(task)
    task.add_done_callback(_alive.discard)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return task


def waker(callback: Callable[[], object]) -> Callable[..., None]:
    """A function for any thread that runs `callback` on this loop, unless the loop has closed."""
    loop = asyncio.get_running_loop()

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)

    return wake


async def ended(future: Future[Any], timeout_s: float | None) -> bool:
    """Whether it ended in time. Neither the timeout nor a cancel touches the future."""
    done = asyncio.Event()
    future.add_done_callback(waker(done.set))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await done.wait()
    return future.done()


async def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` on `loop`, for a caller that may be on another."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
