"""Runs an engine so that none of its processes outlives its front process or the agent.

The agent starts this file as the leader of a new session, with a pipe on standard input. A byte
on the pipe asks for a stop; its end means that the agent is dead, and then the guard also removes
the replica's temporary folder, its first argument. The guard exits, with the engine's status, only
once the whole tree is gone. It imports nothing of Rollpool, to stay small.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

# Time for vLLM to remove its shared memory and sockets.
TERMINATE_GRACE_S = 3.0
SWEEP_INTERVAL_S = 0.02
PR_SET_CHILD_SUBREAPER = 36


def living_members(leader: int) -> list[int]:
    """The processes of the leader's session that can still hold a device, but for the leader."""
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid not in (0, leader) and os.getsid(pid) == leader and _lives(psutil.Process(pid)):
                members.append(pid)
    return members


def _lives(process: psutil.Process) -> bool:
    # A zombie's other threads may still be releasing its devices.
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def kill_all(pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def _tree() -> list[int]:
    descendants = [each.pid for each in psutil.Process().children(recursive=True) if _lives(each)]
    return [*descendants, *living_members(os.getpid())]


def _stop_when_told(engine: subprocess.Popen[bytes], orphaned: threading.Event) -> None:
    with suppress(OSError):
        if os.read(0, 1):
            engine.terminate()
            time.sleep(TERMINATE_GRACE_S)
        else:
            orphaned.set()
    engine.kill()


def _main(scratch: str, argv: list[str]) -> int:
    if sys.platform == "linux":
        # Orphans become our children, so one that starts its own session is still found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        engine = subprocess.Popen(argv, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"Error: cannot run {argv[0]}: {error.strerror}")
        return 127
    signal.signal(signal.SIGTERM, lambda *_: engine.terminate())
    orphaned = threading.Event()
    threading.Thread(target=_stop_when_told, args=(engine, orphaned), daemon=True).start()
    status = engine.wait()
    while pids := _tree():
        kill_all(pids)
        time.sleep(SWEEP_INTERVAL_S)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    if orphaned.is_set():
        shutil.rmtree(scratch, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], sys.argv[2:]))
