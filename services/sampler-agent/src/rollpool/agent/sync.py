"""Reports to whichever pool-manager answers. While none does, the assignments stay as they are."""

from __future__ import annotations

import asyncio
import itertools
import logging
from contextlib import AsyncExitStack, suppress
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from rollpool.agent.node import Node
from rollpool.common.channels import open_channel
from rollpool.common.credentials import Credentials
from rollpool.common.errors import from_rpc
from rollpool.internal.v1.control_pb2_grpc import ControlServiceStub

log = logging.getLogger(__name__)

RECONNECT_DELAY_S = 0.2
# A pool-manager that takes the connection and says nothing is passed over.
FIRST_ANSWER_TIMEOUT_S = 5.0
# Changes that come closer together than this share a report.
MIN_REPORT_INTERVAL_S = 0.01
# A frozen pool-manager keeps its stream open until keepalive ends it, half a minute later.
HEALTH_INTERVAL_S = 0.5
HEALTH_TIMEOUT_S = 1.0


async def sync_forever(node: Node, addresses: list[str], credentials: Credentials) -> None:
    complaints: dict[str, str] = {}
    async with AsyncExitStack() as stack:
        channels = {
            address: await stack.enter_async_context(open_channel(address, credentials))
            for address in addresses
        }
        for address, channel in itertools.cycle(channels.items()):
            stub: Any = ControlServiceStub(channel)  # its types know no `read` and `write`
            call = stub.SyncNode()
            others = [each for each in channels.values() if each is not channel]
            reporting = asyncio.create_task(_report(node, call))
            endings = [asyncio.create_task(_obey(node, call, complaints))]
            if others:
                endings.append(asyncio.create_task(_replaced(channel, others)))
            try:
                done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in (reporting, *endings, call):
                    each.cancel()
            complaint = done.pop().result()
            if complaints.get(address) != complaint:
                log.warning("the pool-manager at %s: %s", address, complaint)
                complaints[address] = complaint
            await asyncio.sleep(RECONNECT_DELAY_S)


async def _obey(node: Node, call: Any, complaints: dict[str, str]) -> str:
    """Says why the stream ended."""
    try:
        response = await asyncio.wait_for(call.read(), FIRST_ANSWER_TIMEOUT_S)
        while response is not grpc.aio.EOF:
            complaints.clear()
            node.assign(response.assignments)
            response = await call.read()
    except grpc.aio.AioRpcError as error:
        refusal = from_rpc(error)
        return f"{refusal.reason}: {refusal.message}"
    except TimeoutError:
        return "it does not answer"
    return "it ended the stream"


async def _report(node: Node, call: Any) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the read gives the cause
        while True:
            node.changed.clear()
            await call.write(node.report())
            await asyncio.sleep(MIN_REPORT_INTERVAL_S)
            await node.changed.wait()


async def _replaced(channel: grpc.aio.Channel, others: list[grpc.aio.Channel]) -> str:
    while True:
        await asyncio.sleep(HEALTH_INTERVAL_S)
        if not await _serves(channel) and any(await asyncio.gather(*map(_serves, others))):
            return "another has taken over"


async def _serves(channel: grpc.aio.Channel) -> bool:
    with suppress(grpc.aio.AioRpcError):
        stub: Any = HealthStub(channel)
        health = await stub.Check(HealthCheckRequest(), timeout=HEALTH_TIMEOUT_S)
        return bool(health.status == HealthCheckResponse.SERVING)
    return False
