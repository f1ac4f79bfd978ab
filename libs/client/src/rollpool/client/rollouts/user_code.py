"""Runs the user's functions so that none can hold up the client's loop, a batch or the exit.

A call ends in its value or in `GroupFailure`, within its time limit.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any

# Python cannot stop a thread, so one that overran is left behind. This many, and calls fail.
MAX_STUCK_THREADS = 256
# A worker's own alarm comes this much after the caller's, which thus names the failure.
ALARM_GRACE_S = 0.1


class GroupFailure(Exception):
    """Fails one group, and not its batch."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message


def waker(callback: Callable[[], object]) -> Callable[..., None]:
    """A function for any thread that runs `callback` on this loop, unless the loop has closed."""
    loop = asyncio.get_running_loop()

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)

    return wake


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
        executor: Executor | None = None,
        in_slot: bool = True,
    ) -> Any:
        """The time limit starts once the call has its slot, which it holds until it ends."""

        def start() -> Future[Any]:
            if inspect.iscoroutinefunction(function):
                return self._on_loop(lambda: function(*arguments))
            if isinstance(executor, ProcessPoolExecutor):
                return executor.submit(_with_alarm, timeout_s + ALARM_GRACE_S, function, arguments)
            if executor:
                return executor.submit(function, *arguments)
            return self._in_thread(name, lambda: function(*arguments))

        value = await self._run(name, start, timeout_s, in_slot)
        if inspect.isawaitable(value):  # a lambda around an async function, say
            return await self._run(name, lambda: self._on_loop(lambda: value), timeout_s, in_slot)
        return value

    async def _run(
        self, name: str, start: Callable[[], Future[Any]], timeout_s: float, in_slot: bool
    ) -> Any:
        if in_slot:
            await self._slots.acquire()
        ended = asyncio.Event()

        def end() -> None:
            timer.cancel()
            if in_slot and not ended.is_set():
                self._slots.release()
            ended.set()

        timer = asyncio.get_running_loop().call_later(timeout_s, end)
        try:
            running = start()
        except BaseException:
            end()
            raise
        running.add_done_callback(waker(end))
        try:
            await ended.wait()
            in_time = running.done()
        finally:
            running.cancel()
        if not in_time:
            raise GroupFailure(f"{name} timed out", f"{name} took more than {timeout_s:g} s")
        error = asyncio.CancelledError() if running.cancelled() else running.exception()
        if error is not None:
            kind = type(error).__name__
            raise GroupFailure(f"{name} raised {kind}", f"{name} raised {kind}: {error}")
        return running.result()

    def _in_thread(self, name: str, call: Callable[[], Any]) -> Future[Any]:
        if not self._threads.acquire(blocking=False):
            raise GroupFailure(
                f"{name} threads stuck",
                f"{MAX_STUCK_THREADS} calls that timed out are still running; pass a process pool "
                "as reward_executor, where they can be stopped",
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


class _Overtime(BaseException):
    """Not an Exception, so that a verifier's catch-all does not swallow it."""


def _with_alarm(timeout_s: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Runs in a pool's process, and frees it for the next call when the time is up."""
    if not hasattr(signal, "setitimer"):
        return function(*arguments)

    def interrupt(*_: object) -> None:
        raise _Overtime

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, timeout_s)
    try:
        return function(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
