"""A request's one outcome, which any thread can wait for and any event loop can await."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, Protocol

import grpc

from rollpool.client.results import Result
from rollpool.common.errors import RollpoolError

# How much longer a wait that has timed out may take to learn why.
EXPLAIN_S = 2.0


class WaitTimeout(RollpoolError, TimeoutError):
    """The caller's own time limit has passed. The work goes on."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.DEADLINE_EXCEEDED, "WAIT_TIMEOUT", message)

    def __str__(self) -> str:
        return self.message


class Owner(Protocol):
    """Whoever brings the outcome."""

    loop: asyncio.AbstractEventLoop
    thread_id: int

    def cancel(self, future: SampleFuture) -> None: ...

    async def timed_out(self, request_id: str, timeout: float | None) -> WaitTimeout: ...


class SampleFuture(Future[Result]):
    """A `concurrent.futures.Future` that can also be awaited, and that keeps cancelled work."""

    def __init__(self, request_id: str, owner: Owner) -> None:
        super().__init__()
        self.request_id = request_id
        self._owner = owner

    def cancel(self) -> bool:
        """Asks for the request to end, and says whether it was still pending.

        The outcome still comes: the tokens so far, with `finish_reason` "cancelled".
        """
        if self.done():
            return False
        self._owner.cancel(self)
        return True

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the outcome. After `timeout` it says why the request is still pending."""
        if not self.done():
            if threading.get_ident() == self._owner.thread_id:
                raise RuntimeError("result() would block the client's event loop; use `await`")
            try:
                self.exception(timeout)
            except TimeoutError:
                error = self._explain(timeout)
                if not self.done():
                    raise error from None
        return super().result()

    def _explain(self, timeout: float | None) -> WaitTimeout:
        loop = self._owner.loop
        if loop.is_running():
            asking = self._owner.timed_out(self.request_id, timeout)
            with contextlib.suppress(TimeoutError):
                return asyncio.run_coroutine_threadsafe(asking, loop).result(2 * EXPLAIN_S)
        return WaitTimeout(
            f"request {self.request_id!r} has no result after {timeout:g} s; "
            "its client's event loop is blocked or has stopped"
        )

    def __await__(self) -> Generator[Any, None, Result]:
        """Cancelling the task that awaits cancels the request."""
        if not self.done():
            try:
                yield from when_done(self).__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return super().result()


def when_done(future: SampleFuture) -> asyncio.Future[None]:
    """Completes on the running loop when `future` does. Cancelling it leaves the request alone."""
    loop, thread_id = asyncio.get_running_loop(), threading.get_ident()
    waiter: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def on_done(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the waiter's loop has closed
            if threading.get_ident() == thread_id:
                wake()
            else:
                loop.call_soon_threadsafe(wake)

    future.add_done_callback(on_done)
    return waiter
