"""Reports to whichever pool-manager answers. While none does, the assignments stay as they are."""

from __future__ import annotations

import asyncio
import itertools
import logging
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeAlias

import grpc

from rollpool.agent.node import Node
from rollpool.agent.weights.sources import PoolManagerSource
from rollpool.common.channels import open_channel
from rollpool.common.credentials import Credentials
from rollpool.common.errors import from_rpc
from rollpool.common.standby import until_replaced
from rollpool.internal.v1.control_pb2 import SyncNodeRequest, SyncNodeResponse
from rollpool.internal.v1.control_pb2_grpc import ControlServiceStub

log = logging.getLogger(__name__)

RECONNECT_DELAY_S = 0.2
# A pool-manager that takes the connection and says nothing is passed over.
FIRST_ANSWER_TIMEOUT_S = 5.0
# Changes that come closer together than this share a report.
MIN_REPORT_INTERVAL_S = 0.01

_Sync: TypeAlias = "grpc.aio.StreamStreamCall[SyncNodeRequest, SyncNodeResponse]"


async def sync_forever(
    node: Node, pool_managers: PoolManagerSource, credentials: Credentials
) -> None:
    complaints: dict[str, str] = {}
    async with AsyncExitStack() as stack:
        channels = {
            address: await stack.enter_async_context(open_channel(address, credentials))
            for address in pool_managers.addresses
        }
        for address, channel in itertools.cycle(channels.items()):
            pool_managers.address = address
            call = ControlServiceStub(channel).SyncNode()
            reporting = asyncio.create_task(_report(node, call))
            endings: list[asyncio.Task[Any]] = [
                asyncio.create_task(_obey(node, call, complaints)),
                asyncio.create_task(until_replaced(channel, list(channels.values()))),
            ]
            try:
                done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in (reporting, *endings):
                    each.cancel()
                call.cancel()
            node.lose_pool_manager()
            complaint = done.pop().result() or "another has taken over"
            if complaints.get(address) != complaint:
                log.warning("the pool-manager at %s: %s", address, complaint)
                complaints[address] = complaint
            await asyncio.sleep(RECONNECT_DELAY_S)


async def _obey(node: Node, call: _Sync, complaints: dict[str, str]) -> str:
    """Says why the stream ended."""
    try:
        async with asyncio.timeout(FIRST_ANSWER_TIMEOUT_S):
            response = await call.read()
        while isinstance(response, SyncNodeResponse):
            complaints.clear()
            node.assign(response.assignments)
            node.expect(response.newest)
            response = await call.read()
    except grpc.aio.AioRpcError as error:
        refusal = from_rpc(error)
        return f"{refusal.reason}: {refusal.message}"
    except TimeoutError:
        return "it does not answer"
    return "it ended the stream"


async def _report(node: Node, call: _Sync) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the read gives the cause
        while True:
            node.changed.clear()
            await call.write(node.report())
            await asyncio.sleep(MIN_REPORT_INTERVAL_S)
            await node.changed.wait()
