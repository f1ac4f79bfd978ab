"""What a rollout knows of the job's revisions. A rewind frees names, so tokens go by number.

While the pool-manager is down a batch on a named revision goes on, and carries no token in or out.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable

import grpc

from rollpool.client.rollouts.account import Account
from rollpool.client.rollouts.draws import UNKNOWN
from rollpool.client.rollouts.plan import Listing
from rollpool.client.rollouts.sampler import Sampler
from rollpool.client.rollouts.tasks import ended
from rollpool.common.errors import RollpoolError, not_found
from rollpool.v1 import resources_pb2

# A pool-manager that is up answers in milliseconds; a batch that can do without waits this long.
LOOKUP_TIMEOUT_S = 5.0


class Revisions:
    """Tracks the job's revisions for one rollout. Call `begin` before any other method."""

    def __init__(self, job: Sampler, account: Account) -> None:
        self.on_listing: Callable[[Listing], None] = lambda listing: None
        self._job = job
        self._account = account
        self._first = self._last = Listing({})
        self._unknown: set[str] = set()  # names that the last look did not find
        self._looking = asyncio.Lock()

    @property
    def changed_course(self) -> bool:
        """Whether the job has been seen to rewind or resume since `begin`."""
        first, last = self._first, self._last
        return (first.rewinds, first.resumes) != (last.rewinds, last.resumes)

    async def begin(self, name: str | None, timeout_s: float | None) -> Listing:
        """The revisions once this trainer's publishes have ended. `name` is among them."""
        try:
            async with asyncio.timeout(timeout_s):
                while name is None or name in self._job._publishes_under_way():
                    if not await self.next_publish():
                        break
        except TimeoutError:
            raise RollpoolError(
                grpc.StatusCode.DEADLINE_EXCEEDED,
                "PUBLISH_UNFINISHED",
                "the timeout passed while the batch waited for a publish to end",
            ) from None
        if name:
            timeout_s = min(LOOKUP_TIMEOUT_S, timeout_s or LOOKUP_TIMEOUT_S)
        try:
            self._first = listing = await self.look(timeout_s)
        except RollpoolError as error:
            if not name or error.code is not grpc.StatusCode.UNAVAILABLE:
                raise
            self._unknown = {name}
            return Listing({name: UNKNOWN})
        if name and name not in listing.numbers:
            raise not_found(
                "REVISION_NOT_FOUND",
                f"job {self._job.job_id!r} has no revision {name!r}; its newest is "
                f"{listing.newest!r}",
            )
        return listing

    async def look(self, timeout_s: float | None = None) -> Listing:
        try:
            async with asyncio.timeout(timeout_s), self._looking:
                return await self._list()
        except (TimeoutError, RollpoolError) as error:
            if isinstance(error, RollpoolError) and error.code is not grpc.StatusCode.UNAVAILABLE:
                raise
            raise RollpoolError(
                grpc.StatusCode.UNAVAILABLE,
                "POOL_MANAGER_UNAVAILABLE",
                "the pool-manager did not say which revision is the newest; try again, or "
                "name the revision in next_batch",
            ) from error

    async def next_publish(self) -> bool:
        """Waits for the oldest publish that is under way to end. False if there is none."""
        for future in self._job._publishes_under_way().values():
            if not future.done():
                return await ended(future, None)
        return False

    async def numbers(self, names: set[str]) -> set[int]:
        """It asks only about a name that following the latest weights has brought in."""
        if self._are_new(names):
            with contextlib.suppress(RollpoolError, TimeoutError):
                async with asyncio.timeout(LOOKUP_TIMEOUT_S), self._looking:
                    if self._are_new(names):
                        await self._list()
            self._unknown |= names - self._account.numbers.keys()
        known = self._account.numbers
        return {UNKNOWN if name in self._unknown else known[name] for name in names}

    async def successor(self, retired: str) -> str:
        """The newest revision. Only the first draw to miss one has the pool-manager asked."""
        async with self._looking:
            if self._last.newest == retired:
                await self._list()
        return self._last.newest

    async def rewound(self, numbers: Iterable[int]) -> bool:
        """Whether a rewind since `begin` is seen to have taken one of these away.

        A resume takes them all.
        """
        if not self._first.numbers:
            return False
        with contextlib.suppress(RollpoolError):
            await self.look(LOOKUP_TIMEOUT_S)
        if self._last.resumes != self._first.resumes:
            return True
        return self.changed_course and not set(numbers) <= self._account.lineage

    def _are_new(self, names: set[str]) -> bool:
        return any(n not in self._account.numbers and n not in self._unknown for n in names)

    async def _list(self) -> Listing:
        """The account hears of it too. It is read again if the job rewound meanwhile."""
        # A publish that ends from here on is either listed or still counted as coming.
        under_way = [name for name, f in self._job._publishes_under_way().items() if not f.done()]
        after = await self._job.info()
        while True:
            before, listed, after = after, await self._job.revisions(), await self._job.info()
            if _counts(before) == _counts(after):
                break
        numbers = {revision.name: revision.number for revision in listed}
        coming = tuple(name for name in under_way if name not in numbers)
        self._account.observe(numbers.values(), after.rewinds)
        self._account.name(numbers, {each.number: each.skipped_numbers for each in listed})
        self._unknown = set()
        self._last = Listing(numbers, coming, *_counts(after))
        self.on_listing(self._last)
        return self._last


def _counts(job: resources_pb2.Job) -> tuple[int, int]:
    return job.rewinds, job.resumes
