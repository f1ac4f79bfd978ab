"""Ends this process's children if it dies without doing so, even by `kill -9`.

A small process reads "+PID" and "-PID" lines from a pipe. The pipe ends when its writer dies. Each
child leads a process group, and the groups that are still listed then are ended, newest first.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time

# Long enough for an agent to stop its engines.
STOP_GRACE_S = 15.0
_POLL_S = 0.02


def watch(pid: int) -> None:
    _tell(f"+{pid}\n")


def forget(pid: int) -> None:
    _tell(f"-{pid}\n")


def signal_group(pid: int, number: int) -> bool:
    """Whether the group still had a process to take the signal."""
    try:
        os.killpg(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _tell(line: str) -> None:
    pipe = _watchdog().stdin
    assert pipe is not None
    with contextlib.suppress(BrokenPipeError):
        pipe.write(line.encode())


@functools.cache
def _watchdog() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


def _main() -> None:
    groups: list[int] = []
    for line in sys.stdin:
        pid = int(line[1:])
        if line.startswith("+"):
            groups.append(pid)
        elif pid in groups:
            groups.remove(pid)
    for pid in reversed(groups):
        signal_group(pid, signal.SIGTERM)
        signal_group(pid, signal.SIGCONT)
    deadline = time.monotonic() + STOP_GRACE_S
    while groups and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        groups = [pid for pid in groups if signal_group(pid, 0)]
    for pid in groups:
        signal_group(pid, signal.SIGKILL)


if __name__ == "__main__":
    _main()
