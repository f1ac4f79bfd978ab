"""The background event loop behind every `Client` of a process.

There is one, because gRPC's asyncio layer wakes every loop that uses it for each event.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_THREAD_NAME = "rollpool-client"
_starting = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id, since a fork keeps no thread


def run(work: Coroutine[Any, Any, T]) -> T:
    """Blocks until `work` is done on the background loop. Ctrl-C cancels it."""
    if threading.current_thread().name == _THREAD_NAME:
        work.close()
        raise RuntimeError("a blocking Client call was made in a callback on the client's own loop")
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    finally:
        future.cancel()


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = _new_loop()
            loop.set_exception_handler(_report)
            threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
        return _loops[os.getpid()]


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # Harmless: another loop of this process has read gRPC's wake-up byte first.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
