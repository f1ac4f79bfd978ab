"""Finds a checked folder for each revision that a replica wants, once for the whole node.

A fetch runs beside the engines' work. While the store is away it waits, and reports no fault.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from rollpool.agent.core.eviction import NoRoom, shown
from rollpool.agent.weights.base_models import BaseModels
from rollpool.agent.weights.cache import Cache
from rollpool.agent.weights.checks import NO_FOLDER, Check, Checks, as_it_is, inspect
from rollpool.agent.weights.sources import (
    Abandoned,
    NotOffered,
    PoolManagerSource,
    Transfer,
)
from rollpool.common.threads import in_own_thread
from rollpool.common.weights import fetching
from rollpool.common.weights.manifest import DIGEST, check_folder, decode_manifest, manifest_key
from rollpool.common.weights.stored import BUCKET_SCHEME, STORE_MARK, DamagedWeights, verify

log = logging.getLogger(__name__)

# So many checks, and so many fetches. Each takes about 10 MiB of buffers and four threads.
AT_ONCE = 4
# A shared file system may show a new folder to this node late. After this long it is fetched.
MOUNT_WAIT_S = 5.0
MOUNT_POLL_S = 0.1
# A cached folder keeps its manifest, so that it can be checked while the store is away.
MANIFEST_FILE = ".manifest"


class WeightsDemand(NamedTuple):
    digests: set[str]  # that an engine holds, is to load, or may read again
    pool_ids: set[str]


class Supply:
    def __init__(
        self,
        cache: Cache,
        pool_managers: PoolManagerSource,
        demand: Callable[[], WeightsDemand],
        on_arrival: Callable[[str], None],
    ) -> None:
        self.cache = cache
        self._pool_managers = pool_managers
        self._demand = demand
        self._checks = Checks(on_arrival)
        self.base_models = BaseModels(cache, pool_managers, self._checks, self._needed)
        self._expected: dict[str, str] = {}  # paths by digest
        self._transfers: dict[str, Transfer] = {}
        # Apart, so that a store that is away holds up no weights that are here.
        self._checking, self._fetching = asyncio.Semaphore(AT_ONCE), asyncio.Semaphore(AT_ONCE)
        self._fetched_bytes = 0

    @property
    def fetched_bytes(self) -> int:
        under_way = sum(transfer.read_bytes for transfer in self._transfers.values())
        return self._fetched_bytes + under_way + self.base_models.fetched_bytes

    async def look(self, digest: str, path: str) -> Check | None:
        """None while the weights are on their way. `on_arrival` says when to look again."""
        if not path:
            return NO_FOLDER
        return await self._checks.look(digest, path, partial(self._find, digest, path))

    def expect(self, weights: Iterable[tuple[str, str]]) -> None:
        """Replicas are told of full weights only once they are idle, which is too late to fetch."""
        self._expected = {digest: path for digest, path in weights if path}
        self.tick()

    @property
    def prepared(self) -> list[str]:
        return sorted(filter(self._checks.has_ended, self._expected))

    def note(self, pool_id: str, awaited: Iterable[str]) -> str:
        """What `status` says of a replica that has nothing worse to tell."""
        if progress := self.base_models.progress(pool_id):
            return f"waits for the base model: {progress}"
        for digest in awaited:
            if transfer := self._transfers.get(digest):
                return f"waits for weights {digest[:12]}: {transfer.progress}"
        return self.cache.trouble

    def tick(self) -> None:
        self.base_models.keep_only(self._demand().pool_ids)
        needed = self._needed()
        self.cache.touch(needed)
        for digest, transfer in self._transfers.items():
            transfer.wanted = digest in needed or digest in self._expected
        for digest, path in self._expected.items():
            # Not during a fetch, since these weights may be a difference from those.
            if digest not in self._checks and not self._transfers:
                self._checks.begin(digest, path, partial(self._find, digest, path))

    async def close(self) -> None:
        for task in self._checks.running:
            task.cancel()
        await self._pool_managers.close()

    def _needed(self) -> set[str]:
        return self._demand().digests | self.base_models.names

    def _useful(self) -> set[str]:
        return {*self._expected, *(each.start_name for each in self._transfers.values())}

    async def _find(self, digest: str, path: str) -> Check:
        in_place = NO_FOLDER.failed(f"{path} cannot be read")
        if not path.startswith(BUCKET_SCHEME):
            async with self._checking:
                in_place = await in_own_thread(_check_in_place, Path(path), digest)
        if not in_place.fault or not DIGEST.fullmatch(digest):
            return in_place
        transfer = self._transfers[digest] = Transfer(path, self._pool_managers)
        try:
            async with self._checking:
                if cached := await self.cache.checked(digest, partial(_check_cached, digest)):
                    return replace(cached, instead_of=in_place)
            async with self._fetching:
                return replace(await self._fetch(digest, transfer), instead_of=in_place)
        except NotOffered:
            return in_place
        except (DamagedWeights, NoRoom, Abandoned) as error:
            fault = str(error)
        except OSError as error:
            fault = self.cache.trouble = f"the weights cache cannot be written: {error}"
        finally:
            self._fetched_bytes += self._transfers.pop(digest).read_bytes
        log.warning("cannot fetch weights %s: %s", digest[:12], fault)
        # What is wrong with a folder that the node sees is the better clue.
        return in_place.failed(in_place.fault if in_place.files else fault, transfer.cost_s)

    async def _fetch(self, digest: str, transfer: Transfer) -> Check:
        cache, began_s = self.cache, time.monotonic()
        manifest = await in_own_thread(fetching.read_manifest, transfer, digest)
        chain = await in_own_thread(fetching.read_chain, transfer, digest)
        count = chain.whole_after
        for steps, link in enumerate(chain.links, 1):
            if cache.folder(link.digest):
                transfer.start_name, count = link.digest, steps
                break
        text = msgspec.json.encode(manifest)
        # The differences lie beside the folder while it is made.
        size_bytes = manifest.size_bytes + len(text)
        size_bytes += sum(link.size_bytes for link in chain.links[:count])
        needed, useful = self._needed(), self._useful()
        kept = needed if digest in needed else needed | useful
        async with cache.adding(digest, size_bytes, kept, useful) as draft:
            fetched = await in_own_thread(fetching.fetch, transfer, manifest, draft, cache.folder)
            (draft / MANIFEST_FILE).write_bytes(text)
        log.info(
            "fetched weights %s in %.1f s: %s for %s, as %s%d differences",
            digest[:12],
            time.monotonic() - began_s,
            shown(fetched.fetched_bytes),
            shown(manifest.size_bytes),
            "whole weights and " * fetched.whole,
            fetched.differences,
        )
        cache.trim({digest, *self._needed(), *self._expected})
        folder = cache.folder(digest)
        assert folder
        return as_it_is(folder)


def _check_in_place(folder: Path, digest: str) -> Check:
    def prove(folder: Path) -> None:
        try:
            manifest = decode_manifest((folder.parent / manifest_key(digest)).read_bytes(), digest)
        except (OSError, DamagedWeights):  # the first release stored none
            return verify(folder, digest)
        return check_folder(folder, manifest)

    # Unlike Path's methods, these never raise.
    exists, give_up_s = os.path.exists, time.monotonic() + MOUNT_WAIT_S
    while (
        exists(folder.parent / STORE_MARK) and not exists(folder) and time.monotonic() < give_up_s
    ):
        time.sleep(MOUNT_POLL_S)
    return inspect(folder, prove)


def _check_cached(digest: str, folder: Path) -> None:
    check_folder(folder, decode_manifest((folder / MANIFEST_FILE).read_bytes(), digest))
