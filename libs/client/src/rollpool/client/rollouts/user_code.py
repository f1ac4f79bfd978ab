"""Runs the user's functions so that none can hold up the client's loop, a batch or the exit.

A call ends in its value or in `GroupFailure`, within its time limit. Any other error means that no
call can run, and ends the batch.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from rollpool.client.rollouts.failures import GroupFailure, raised, timed_out
from rollpool.client.rollouts.tasks import waker
from rollpool.client.rollouts.user_executor import USE_PROCESSES, UserExecutor

# Python cannot stop a thread, so one that overran is left behind. This many, and calls fail.
MAX_STUCK_THREADS = 256


class UserCode:
    """Plain functions run in daemon threads. Async ones run on the caller's loop, or on another."""

    def __init__(self, concurrency: int, own_loop: bool) -> None:
        self._slots = asyncio.Semaphore(concurrency)
        self._threads = threading.Semaphore(concurrency + MAX_STUCK_THREADS)
        self._own_loop = own_loop
        self._loop: asyncio.AbstractEventLoop | None = None

    async def call(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        timeout_s: float,
        *,
        executor: UserExecutor | None = None,
        in_slot: bool = True,
    ) -> Any:
        """The time limit starts once the call has its slot, which it holds until it ends."""

        async def start() -> Future[Any]:
            if inspect.iscoroutinefunction(function):
                return self._on_loop(lambda: function(*arguments))
            if executor:
                return await executor.submit(function, arguments, timeout_s)
            return self._in_thread(name, lambda: function(*arguments))

        async def finish() -> Future[Any]:
            return self._on_loop(lambda: value)

        value = await self._run(name, start, timeout_s, in_slot)
        if inspect.isawaitable(value):  # a lambda around an async function, say
            return await self._run(name, finish, timeout_s, in_slot)
        return value

    async def _run(
        self,
        name: str,
        start: Callable[[], Awaitable[Future[Any]]],
        timeout_s: float,
        in_slot: bool,
    ) -> Any:
        slots = self._slots if in_slot else asyncio.Semaphore()
        await slots.acquire()
        try:
            running = await start()
        except BaseException:
            slots.release()
            raise
        ended = asyncio.Event()

        def end() -> None:
            timer.cancel()
            if not ended.is_set():
                slots.release()
            ended.set()

        timer = asyncio.get_running_loop().call_later(timeout_s, end)
        running.add_done_callback(waker(end))
        try:
            await ended.wait()
            in_time = running.done()
        finally:
            running.cancel()
        if not in_time:
            raise timed_out(name, timeout_s)
        error = asyncio.CancelledError() if running.cancelled() else running.exception()
        if isinstance(error, BrokenExecutor) and error.__traceback__ is None:
            # Every call in the executor gets this, whichever of them was at fault.
            raise error
        if error is not None:
            raise raised(name, error)
        return running.result()

    def _in_thread(self, name: str, call: Callable[[], Any]) -> Future[Any]:
        if not self._threads.acquire(blocking=False):
            raise GroupFailure(
                f"{name} threads stuck",
                f"{MAX_STUCK_THREADS} calls that timed out are still running; {USE_PROCESSES}",
            )
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            self._threads.release()

        threading.Thread(target=work, name=f"rollpool-{name}", daemon=True).start()
        return future

    def _on_loop(self, call: Callable[[], Any]) -> Future[Any]:
        async def work() -> Any:
            try:
                return await call()
            except SystemExit as error:  # asyncio would let it end the loop
                raise RuntimeError(f"it called exit({error.code!r})") from error

        if self._own_loop and self._loop is None:
            self._loop = loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(loop,), name="rollpool-user", daemon=True).start()
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return asyncio.run_coroutine_threadsafe(work(), self._loop or asyncio.get_running_loop())


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # cancels what is left, and closes
        runner.get_loop().run_forever()
