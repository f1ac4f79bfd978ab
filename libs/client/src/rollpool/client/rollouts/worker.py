"""What runs inside one of the processes of `reward_processes`."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import pickle
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import psutil

from rollpool.client.rollouts.failures import GroupFailure, raised
from rollpool.client.rollouts.scores import Score, read_score, read_scores

GUARD_POLL_S = 0.2

_function: Callable[..., Any] | None = None
_runner = asyncio.Runner()  # one loop for all calls, so that an async reward may keep a session


def start(trainer_pid: int) -> None:
    """Leaves the trainer's process group, so that neither side's signals reach the other.

    A guard ends the new group when this process or the trainer is gone. It is a process of its
    own, since a reward stuck in C code stops every thread here. It is forked twice, so that a
    reward which waits for its children, or kills them, does not meet it.
    """
    os.setsid()
    worker = psutil.Process()
    if middle := os.fork():
        os.waitpid(middle, 0)
        return
    try:
        if not os.fork():
            _guard(trainer_pid, worker)
    finally:
        os._exit(0)


def load(pickled: bytes) -> int | str:
    """This process's id, or why the reward could not be loaded."""
    global _function
    try:
        _function = pickle.loads(pickled)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return os.getpid()


def call(name: str, pickled: bytes, used: bool) -> Score | list[Score] | GroupFailure | None:
    """Only plain data goes back, so no answer can break the pool. None asks for a fresh process."""
    if _function is None:
        return None
    folder = os.open(".", os.O_RDONLY)
    try:
        prompt, sampled = pickle.loads(pickled)
        with _forks_end():
            value = _function(prompt, sampled)
            if inspect.isawaitable(value):
                value = _runner.run(_awaited(value))
        if name == "group_reward":
            return read_scores(name, value, len(sampled))
        return read_score(name, value)
    except GroupFailure as failure:
        return failure
    except BaseException as error:
        return None if used else raised(name, error)
    finally:
        # An alarm or a working folder that is left behind would hit another group's call.
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
        os.fchdir(folder)
        os.close(folder)


@contextlib.contextmanager
def _forks_end() -> Iterator[None]:
    """A copy that the reward forked must not come back to answer this call, or take later ones."""
    pid, status = os.getpid(), 1
    try:
        yield
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    finally:
        if os.getpid() != pid:
            os._exit(status)


def alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _guard(trainer_pid: int, worker: psutil.Process) -> None:
    # The pool learns of a worker's death from a pipe, which must not stay open here.
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while alive(trainer_pid) and alive(worker.pid):
        time.sleep(GUARD_POLL_S)
    with contextlib.suppress(psutil.Error):
        for child in worker.children(recursive=True):  # some have left the group
            with contextlib.suppress(psutil.Error):
                child.kill()
    os.killpg(0, signal.SIGKILL)
