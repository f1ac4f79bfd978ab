"""Reads the store's objects, from its bucket or from the pool-manager, and waits out an outage."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import grpc

from rollpool.agent.core.eviction import shown
from rollpool.common.channels import open_channel
from rollpool.common.credentials import Credentials
from rollpool.common.errors import from_rpc
from rollpool.common.weights.fetching import Source
from rollpool.common.weights.stored import BUCKET_SCHEME, DamagedWeights
from rollpool.internal.v1.weights_pb2 import ReadObjectRequest
from rollpool.internal.v1.weights_pb2_grpc import WeightsServiceStub

if TYPE_CHECKING:
    from rollpool.internal.v1.weights_pb2_grpc import WeightsServiceAsyncStub

log = logging.getLogger(__name__)

RETRY_DELAY_S = 0.5


class NotOffered(Exception):
    """The pool-manager is of a release that sends no weights."""


class Abandoned(Exception):
    """The store is away, and nothing on the node waits for the weights any more."""


class PoolManagerSource:
    """A source with connections of its own, so that no report queues behind weights."""

    def __init__(self, addresses: list[str], credentials: Credentials) -> None:
        self.addresses = addresses
        self.address = addresses[0]  # the one that the agent reports to
        self._channels = {address: open_channel(address, credentials) for address in addresses}
        self._loop = asyncio.get_running_loop()

    @property
    def stub(self) -> WeightsServiceAsyncStub:
        return WeightsServiceStub(self._channels[self.address])

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close(None)

    def read(self, key: str, offset: int = 0) -> Iterator[bytes]:
        """For another thread than the event loop's."""

        async def begin() -> Any:
            return self.stub.ReadObject(ReadObjectRequest(key=key, offset=offset))

        call = asyncio.run_coroutine_threadsafe(begin(), self._loop).result()
        try:
            while block := asyncio.run_coroutine_threadsafe(call.read(), self._loop).result():
                yield block.data
        except grpc.RpcError as failure:
            error = from_rpc(failure)
            kind = {
                grpc.StatusCode.NOT_FOUND: FileNotFoundError,
                grpc.StatusCode.DATA_LOSS: DamagedWeights,
                grpc.StatusCode.UNIMPLEMENTED: NotOffered,
            }.get(error.code, ConnectionError)
            raise kind(f"the pool-manager at {self.address}: {error.message}") from None
        finally:
            self._loop.call_soon_threadsafe(call.cancel)


class Transfer:
    """A source for one revision. A break or an outage only delays a read, for as long as it takes.

    It reads from the bucket if it can, and otherwise from the pool-manager.
    """

    def __init__(self, path: str, pool_managers: PoolManagerSource) -> None:
        self.wanted = True
        self.read_bytes = 0
        self.start_name = ""  # the cached folder that its differences start from
        self._path, self._pool_managers = path, pool_managers
        self._answered: Source | None = None
        self._outage = ""
        self._since_s = time.monotonic()

    @property
    def progress(self) -> str:
        if self._outage:
            return f"the store is away ({self._outage})"
        return f"{shown(self.read_bytes)} fetched"

    @property
    def cost_s(self) -> float:
        """How long it has worked since its last wait."""
        return time.monotonic() - self._since_s

    def read(self, key: str, offset: int = 0) -> Iterator[bytes]:
        while True:
            for source in sorted(self._sources, key=lambda each: each is not self._answered):
                try:
                    for block in source.read(key, offset):
                        self._answered, self._outage = source, ""
                        offset += len(block)
                        self.read_bytes += len(block)
                        yield block
                    return
                except FileNotFoundError:
                    # The pool-manager may have a copy, or another bucket of the same name.
                    if source is self._pool_managers:
                        raise
                except ConnectionError as error:
                    if not self._outage:
                        log.warning("cannot read weights: %s", error)
                    self._outage = str(error)
            self._since_s = time.monotonic()
            if not self.wanted:
                raise Abandoned(self.progress)
            time.sleep(RETRY_DELAY_S)

    @functools.cached_property
    def _sources(self) -> list[Source]:
        # With no AWS_* variable at all, obstore would go looking for a cloud's metadata service.
        if self._path.startswith(BUCKET_SCHEME) and any(v.startswith("AWS_") for v in os.environ):
            return [_bucket(self._path.rpartition("/")[0]), self._pool_managers]
        return [self._pool_managers]


@functools.lru_cache(1)
def _bucket(url: str) -> Source:
    from rollpool.common.weights.bucket import ObjectBucket  # slow to import

    return ObjectBucket(url)
