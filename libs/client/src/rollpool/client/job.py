"""One training run, for ordinary code. Leases and holds are renewed while the trainer computes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from rollpool.client.async_job import AsyncJob
from rollpool.client.future import SampleFuture
from rollpool.client.loop_thread import run
from rollpool.client.options import JobChanges, RequestOptions, SampleOptions
from rollpool.client.resources import RequestStatus, Revision
from rollpool.client.results import Result
from rollpool.client.stream import Stream
from rollpool.client.tokens import TokenIds
from rollpool.v1 import resources_pb2

if TYPE_CHECKING:
    from rollpool.client.rollouts import RolloutOptions, Rollouts


class Job:
    """Made by `Client.create_job` or `Client.get_job`."""

    def __init__(self, job: AsyncJob) -> None:
        self._job = job
        self.job_id = job.job_id
        self.uid = job.uid
        self.base_model = job.base_model
        self.tuning = job.tuning
        self.pool_id = job.pool_id

    def __repr__(self) -> str:
        return repr(self._job)

    def sample(self, prompt_token_ids: TokenIds, **options: Unpack[SampleOptions]) -> SampleFuture:
        """Asks for `n` sequences, and returns at once."""
        return self._job.sample(prompt_token_ids, **options)

    def stream(self, prompt_token_ids: TokenIds, **options: Unpack[SampleOptions]) -> Stream:
        """The same, giving the tokens as they come."""

        async def start() -> Stream:
            return Stream(self._job.stream(prompt_token_ids, **options))

        return run(start())

    def score(self, token_ids: TokenIds, **options: Unpack[RequestOptions]) -> NDArray[np.float32]:
        """The raw logprob of each token given those before it. The first is NaN."""
        return run(self._job.score(token_ids, **options))

    def rollouts(self, prompts: Iterable[Any], **options: Unpack[RolloutOptions]) -> Rollouts:
        """Draws exact batches of useful groups from `prompts`."""
        from rollpool.client.rollouts import Rollouts

        return Rollouts(self._job, run, prompts, **options)

    def result(self, request_id: str, timeout: float | None = None) -> Result:
        """Finds a request again and waits for its outcome. Giving up does not cancel it."""
        return run(self._job.result(request_id, timeout))

    def status(self, request_id: str) -> RequestStatus:
        """How far a request is, and why it waits."""
        return run(self._job.status(request_id))

    def publish(
        self, revision: str, path: str | os.PathLike[str], *, keep: bool = False, move: bool = False
    ) -> Revision:
        """Makes a folder's weights the newest revision. On return the folder may be overwritten."""
        return run(self._job.publish(revision, path, keep=keep, move=move))

    def revisions(self) -> list[Revision]:
        """Oldest first, starting with "base"."""
        return run(self._job.revisions())

    def rewind(self, revision: str) -> None:
        """Makes a revision the newest, cancels work on later ones and frees their names."""
        run(self._job.rewind(revision))

    def delete_revision(self, revision: str) -> None:
        """Deletes a revision that is not the newest and that no request needs."""
        run(self._job.delete_revision(revision))

    def update(self, **changes: Unpack[JobChanges]) -> None:
        """Changes the number of replicas, or of revisions that stay."""
        run(self._job.update(**changes))

    def delete(self) -> None:
        """Ends the job, if it has not ended. Its pending requests fail."""
        run(self._job.delete())

    def info(self) -> resources_pb2.Job:
        """The job as the pool-manager has it now."""
        return run(self._job.info())

    def pool(self) -> resources_pb2.Pool:
        """Its pool, with the replicas and the backlog."""
        return run(self._job.pool())

    def wait_ready(self, replicas: int | None = None, timeout: float = 600.0) -> None:
        """Waits until this many replicas take work: by default, all that the job asks for."""
        run(self._job.wait_ready(replicas, timeout))

    @contextlib.contextmanager
    def hold_devices(self, hold_s: float = 60.0) -> Iterator[None]:
        """Inside, the replicas on the job's `colocate` devices are asleep and requests wait.

        If this process dies, the hold ends after `hold_s`.
        """
        hold = self._job.hold_devices(hold_s)
        run(hold.__aenter__())
        try:
            yield
        finally:
            run(hold.__aexit__(None, None, None))
