"""How much of Redis's maxmemory is left for new requests, and freeing what nobody can ask for."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from redis.asyncio import Redis

from rollpool.common.catalog import catalog_key, pool_prefix
from rollpool.common.redis_client import REDIS_DOWN
from rollpool.dispatcher.store.keys import ENDED_JOB_TTL_MS, RESERVED_KEY, JobRef, script

# The share of maxmemory that is given out. The rest is for Redis's buffers and its allocator.
MEMORY_SHARE = 0.7
_POLL_S = 0.25


class RedisRoom:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._sweep = redis.register_script(script("sweep"))
        self._jobs: set[JobRef] = set()  # each live job's current run
        self._finished: set[JobRef] = set()  # runs that are yet to be swept
        self._taken_bytes = 0  # by this dispatcher, ever
        self._ceiling_bytes = 0  # what `_taken_bytes` may reach, by the last reading
        self.usable_bytes = 0  # 0 where Redis has no maxmemory

    @property
    def free_bytes(self) -> int | None:
        """What is neither used nor reserved, or None if there is no bound."""
        return self._ceiling_bytes - self._taken_bytes if self.usable_bytes else None

    def take(self, size: int) -> None:
        """Counts what was just accepted, until the next reading has it."""
        self._taken_bytes += size

    def on_jobs(self, jobs: Iterable[JobRef]) -> None:
        """Takes the jobs of each view. A run that leaves has ended or was abandoned."""
        before, self._jobs = self._jobs, set(jobs)
        self._finished |= before - self._jobs

    async def measure(self) -> None:
        while True:
            with contextlib.suppress(*REDIS_DOWN):
                await self._measure()
            await asyncio.sleep(_POLL_S)

    async def free(self) -> None:
        while True:
            with contextlib.suppress(*REDIS_DOWN):
                for job in list(self._finished):
                    await self._free(job)
                    self._finished.remove(job)
            await asyncio.sleep(_POLL_S)

    async def _measure(self) -> None:
        """In this order, what changes hands meanwhile is counted twice and not missed."""
        taken, reserved = self._taken_bytes, 0
        if self._jobs:
            sizes: Any = await self._redis.hmget(RESERVED_KEY, [job.run for job in self._jobs])
            reserved = sum(int(size or 0) for size in sizes)
        memory = await self._redis.info("memory")
        self.usable_bytes = int(MEMORY_SHARE * memory["maxmemory"])
        self._ceiling_bytes = taken + self.usable_bytes - memory["used_memory"] - reserved

    async def _free(self, job: JobRef) -> None:
        """It scans, so that no request has to keep an index up. Any dispatcher may do it."""
        prefix = pool_prefix(job.pool_id)
        catalog = catalog_key(job.pool_id, job.uid)
        fields: Any = await self._redis.hmget(catalog, ["latest", "resumes"])
        is_current = fields[0] is not None and int(fields[1] or 0) <= job.resumes
        if is_current or not await self._redis.exists(f"{prefix}usage:{job.run}"):
            return
        cursor = b""
        while cursor != b"0":
            args: list[str | bytes | int] = [job.run, ENDED_JOB_TTL_MS, cursor or b"0"]
            cursor = await self._sweep([prefix, RESERVED_KEY], args)
