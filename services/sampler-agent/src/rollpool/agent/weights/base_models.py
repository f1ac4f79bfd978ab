"""Copies a base model that is a folder on the pool-manager's machine alone into the cache."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc
import xxhash

from rollpool.agent.core.eviction import NoRoom, shown
from rollpool.agent.core.health import EngineLost
from rollpool.agent.weights.cache import MODEL_PREFIX, Cache
from rollpool.agent.weights.checks import NO_FOLDER, Check, Checks, as_it_is
from rollpool.agent.weights.sources import RETRY_DELAY_S, PoolManagerSource
from rollpool.common.errors import RollpoolError
from rollpool.common.threads import in_own_thread
from rollpool.common.weights.model_files import PASSING_CODES, fetch_model, list_model
from rollpool.common.weights.stored import MODEL_CONFIG, DamagedWeights
from rollpool.internal.v1.control_pb2 import Assignment
from rollpool.internal.v1.weights_pb2 import ListModelFilesResponse

if TYPE_CHECKING:
    from rollpool.internal.v1.weights_pb2_grpc import WeightsServiceAsyncStub

log = logging.getLogger(__name__)

# Of the files as they arrived, so that later damage shows.
CHECKSUM_FILE = ".rollpool-checksum"

_UNKNOWN = grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED
_T = TypeVar("_T")


class BaseModels:
    def __init__(
        self,
        cache: Cache,
        pool_managers: PoolManagerSource,
        checks: Checks,
        needed: Callable[[], set[str]],
    ) -> None:
        self.fetched_bytes = 0
        self._cache = cache
        self._pool_managers = pool_managers
        self._checks = checks
        self._needed = needed
        # By pool. While it has a replica here, its engines restart without the pool-manager.
        self._listed: dict[str, ListModelFilesResponse] = {}
        self._copies: dict[str, set[str]] = {}  # the names of all that its engines were given
        self._progress: dict[str, str] = {}

    @property
    def names(self) -> set[str]:
        return {name for names in self._copies.values() for name in names}

    def progress(self, pool_id: str) -> str:
        return self._progress.get(pool_id, "")

    def keep_only(self, pool_ids: Collection[str]) -> None:
        for pool_id in self._copies.keys() - pool_ids:
            self._listed.pop(pool_id, None)
            del self._copies[pool_id]

    async def copy_of(self, assignment: Assignment) -> Path | None:
        """None if the engine is to find the model itself. Raises EngineLost if it cannot be had."""
        model, pool_id = Path(assignment.base_model), assignment.pool_id
        if not model.is_absolute() or await asyncio.to_thread(os.path.exists, model / MODEL_CONFIG):
            return None
        copies = self._copies.setdefault(pool_id, set())
        try:
            listed = self._listed.get(pool_id) or await self._patiently(
                pool_id, lambda stub: list_model(stub, pool_id)
            )
        except RollpoolError as error:
            if error.code in _UNKNOWN:
                return None
            raise EngineLost(f"cannot fetch the base model: {error.message}") from None
        listed = self._listed.setdefault(pool_id, listed)
        name = MODEL_PREFIX + listed.stamp
        copies.add(name)
        check = await self._checks.wait(name, "", partial(self._find, name, pool_id, listed))
        if check.fault:
            self._listed.pop(pool_id, None)  # the folder may have changed
            raise EngineLost(f"cannot fetch the base model: {check.fault}")
        return Path(check.path)

    async def _find(self, name: str, pool_id: str, listed: ListModelFilesResponse) -> Check:
        size_bytes = sum(file.size_bytes for file in listed.files)
        try:
            if cached := await self._cache.checked(name, partial(_check, listed)):
                return cached
            async with self._cache.adding(name, size_bytes, self._needed(), ()) as draft:
                await self._patiently(
                    pool_id, lambda stub: fetch_model(stub, pool_id, listed, draft), size_bytes
                )
                (draft / CHECKSUM_FILE).write_bytes(await in_own_thread(_checksum, listed, draft))
        except (RollpoolError, NoRoom, OSError) as error:
            return NO_FOLDER.failed(str(error))
        log.info("fetched a base model of %s", shown(size_bytes))
        self.fetched_bytes += size_bytes
        folder = self._cache.folder(name)
        assert folder
        return as_it_is(folder)

    async def _patiently(
        self,
        pool_id: str,
        call: Callable[[WeightsServiceAsyncStub], Awaitable[_T]],
        size_bytes: int = 0,
    ) -> _T:
        try:
            while True:
                self._progress[pool_id] = f"fetching {shown(size_bytes)}" if size_bytes else ""
                try:
                    return await call(self._pool_managers.stub)
                except RollpoolError as error:
                    if error.code not in PASSING_CODES or pool_id not in self._copies:
                        raise
                    self._progress[pool_id] = f"the pool-manager is away ({error.message})"
                await asyncio.sleep(RETRY_DELAY_S)
        finally:
            self._progress.pop(pool_id, None)


def _checksum(listed: ListModelFilesResponse, folder: Path) -> bytes:
    checksums = []
    for file in listed.files:
        with (folder / file.name).open("rb") as copy:
            checksums.append(hashlib.file_digest(copy, xxhash.xxh3_64).digest())
    return b"".join(checksums)


def _check(listed: ListModelFilesResponse, folder: Path) -> None:
    if _checksum(listed, folder) != (folder / CHECKSUM_FILE).read_bytes():
        raise DamagedWeights(f"The files of {folder} were altered.")
