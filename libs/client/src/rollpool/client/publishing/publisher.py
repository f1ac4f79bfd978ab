"""A job's publishes and resumes reach the pool-manager one at a time, in the order of the calls.

One that no caller waits for is finished before the process exits, and its failure is not missed.
"""

from __future__ import annotations

import asyncio
import concurrent.futures.thread  # noqa: F401 - its exit hook must be added before ours
import logging
import threading
from collections.abc import Coroutine
from typing import Any, NamedTuple, Protocol

import grpc

from rollpool.client import forks
from rollpool.client.courier import Courier
from rollpool.client.pool_managers import PoolManagers
from rollpool.client.publishing.future import PublishFuture
from rollpool.client.publishing.snapshot import SnapshotCache
from rollpool.common.errors import RollpoolError

log = logging.getLogger(__name__)

# The publishes of this process that are under way with no caller waiting, and their loops.
_unattended: dict[Any, asyncio.AbstractEventLoop] = {}


class PublishingJob(Protocol):
    """What publishing needs of a job."""

    tuning: str
    base_model: str

    @property
    def _courier(self) -> Courier: ...

    @property
    def _pool_managers(self) -> PoolManagers: ...

    def _check_open(self) -> None: ...

    def _resumed(self, resumes: int) -> None: ...


class QueuedPublish(NamedTuple):
    task: asyncio.Task[Any]
    future: PublishFuture
    awaited: bool  # by a caller that is still in `publish` or `resume`


class Publisher:
    """It is used on the client's loop."""

    def __init__(self, job: PublishingJob) -> None:
        self.job = job
        self.cache = SnapshotCache()
        self.turns: list[QueuedPublish] = []  # those that have not ended, oldest first
        self.failed: list[PublishFuture] = []  # with `wait=False`, since the last call

    def under_way(self) -> dict[str, PublishFuture]:
        """Those that no caller waits for."""
        return {turn.future.revision: turn.future for turn in self.turns.copy() if not turn.awaited}

    def start(
        self, work: Coroutine[Any, Any, Any], revision: str, *, awaited: bool
    ) -> QueuedPublish:
        turn = QueuedPublish(asyncio.create_task(work), PublishFuture(revision), awaited)
        self.turns.append(turn)
        turn.task.add_done_callback(lambda _: self.turns.remove(turn))
        if not awaited:
            _unattended[turn.future] = turn.task.get_loop()
            turn.future.add_done_callback(_unattended.pop)
        return turn

    async def settle(self) -> None:
        """Waits for the publishes whose calls have returned, which the caller takes as done."""
        self.job._check_open()
        if tasks := [turn.task for turn in self.turns if not turn.awaited]:
            await asyncio.wait(tasks)

    def take_unread_failure(self) -> RollpoolError | None:
        """Without it, a trainer that never asks its futures would go on sampling old weights."""
        unread, self.failed = [each for each in self.failed if not each._was_read], []
        if not unread:
            return None
        error = RollpoolError(
            grpc.StatusCode.ABORTED,
            "EARLIER_PUBLISH_FAILED",
            f"this call has published nothing, because {unread[0].revision!r} failed and its "
            f"future was never asked; call again to go on without it. {unread[0].exception()}",
        )
        error.__cause__ = unread[0].exception()
        return error

    async def close(self) -> None:
        """Finishes what the trainer was told it could leave to the client, and ends the rest."""
        while self.turns:
            for turn in self.turns:
                if turn.awaited:
                    turn.task.cancel()
            await asyncio.wait([turn.task for turn in self.turns])
        self.cache = SnapshotCache()


def _finish_at_exit() -> None:
    if forks.is_forked():  # they are the parent's
        return
    for future, loop in _unattended.copy().items():
        if loop.is_running():
            log.warning("waiting to exit until %r is published", future.revision)
            future.exception()
        else:
            log.error("%r may not be published: its event loop stopped first", future.revision)


# Sending needs thread pools, which take no more work by the time that `atexit` has its turn.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
