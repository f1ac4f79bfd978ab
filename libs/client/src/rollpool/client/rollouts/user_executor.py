"""Runs rewards in the user's own `reward_executor`, and frees its workers when their time is up."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any

from rollpool.client.rollouts.failures import broken
from rollpool.client.rollouts.tasks import waker

# A verifier with a bare `except:` swallows an interrupt, so it is sent again this often.
INTERRUPT_AGAIN_S = 0.2
# A worker's own interrupt comes this much after the caller's limit, which thus names the failure.
INTERRUPT_GRACE_S = 0.1
# An executor's worker counts as lost when its call is over its limit by the limit again, and by at
# least this much.
LOST_AFTER_S = 10.0
USE_PROCESSES = "pass reward_processes, where such calls are killed"


class UserExecutor:
    """The user's own executor, whose workers we cannot kill.

    A call is submitted only when a worker is free, so one that is stuck never makes another run out
    of time in the queue.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._workers: int = getattr(executor, "_max_workers", sys.maxsize)
        self._free = asyncio.Semaphore(self._workers)
        self._lost_at_s: dict[Future[Any], float] = {}  # for each call that has a worker

    async def submit(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout_s: float
    ) -> Future[Any]:
        await self._take_worker()
        try:
            if isinstance(self._executor, ProcessPoolExecutor):
                limit_s = timeout_s + INTERRUPT_GRACE_S
                running = self._executor.submit(interruptible, limit_s, function, arguments)
            else:
                running = self._executor.submit(function, *arguments)
        except BaseException:
            self._free.release()
            raise
        self._lost_at_s[running] = time.monotonic() + timeout_s + max(timeout_s, LOST_AFTER_S)

        def free() -> None:
            del self._lost_at_s[running]
            self._free.release()

        running.add_done_callback(waker(free))
        return running

    async def _take_worker(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOST_AFTER_S / 10):
                    await self._free.acquire()
                return
            now_s = time.monotonic()
            if sum(at_s < now_s for at_s in self._lost_at_s.values()) == self._workers:
                raise broken(
                    f"all {self._workers} workers of reward_executor are stuck in calls that timed "
                    f"out; {USE_PROCESSES}"
                )


class _Overtime(BaseException):
    """Not an Exception, so that a verifier's catch-all does not swallow it."""


def interruptible(
    timeout_s: float, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    """Frees a worker of the user's pool when the time is up, unless it is stuck in C code.

    A thread sends the signal, and it is not SIGALRM, because verifiers set and disarm alarms.
    """
    if not hasattr(signal, "pthread_kill"):
        return function(*arguments)
    caller, ended, running = threading.get_ident(), threading.Event(), True

    def interrupt(*_: object) -> None:
        if running:
            raise _Overtime

    def watch() -> None:
        wait_s = timeout_s
        while not ended.wait(wait_s):
            signal.pthread_kill(caller, signal.SIGUSR2)
            wait_s = INTERRUPT_AGAIN_S

    before = signal.signal(signal.SIGUSR2, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        return function(*arguments)
    finally:
        running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        ended.set()
        watcher.join()
        signal.signal(signal.SIGUSR2, before)
