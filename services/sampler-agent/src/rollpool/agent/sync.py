"""Reports to whichever pool-manager answers. While none does, the assignments stay as they are."""

from __future__ import annotations

import asyncio
import itertools
import logging
from contextlib import suppress
from typing import Any

import grpc

from rollpool.agent.node import Node
from rollpool.common.channels import open_channel
from rollpool.common.errors import from_rpc
from rollpool.internal.v1.control_pb2_grpc import ControlServiceStub

log = logging.getLogger(__name__)

RECONNECT_DELAY_S = 0.2
# A pool-manager that takes the connection and says nothing is passed over.
FIRST_ANSWER_TIMEOUT_S = 5.0
# Changes that come closer together than this share a report.
MIN_REPORT_INTERVAL_S = 0.01


async def sync_forever(node: Node, addresses: list[str]) -> None:
    complaints: dict[str, str] = {}
    for address in itertools.cycle(addresses):
        async with open_channel(address) as channel:
            stub: Any = ControlServiceStub(channel)  # its types know no `read` and `write`
            call = stub.SyncNode()
            reporting = asyncio.create_task(_report(node, call))
            try:
                response = await asyncio.wait_for(call.read(), FIRST_ANSWER_TIMEOUT_S)
                while response is not grpc.aio.EOF:
                    complaints.clear()
                    node.assign(response.assignments)
                    response = await call.read()
                complaint = "it ended the stream"
            except grpc.aio.AioRpcError as error:
                complaint = from_rpc(error).message
            except TimeoutError:
                complaint = "it does not answer"
            finally:
                reporting.cancel()
                call.cancel()
        if complaints.get(address) != complaint:
            log.warning("the pool-manager at %s: %s", address, complaint)
            complaints[address] = complaint
        await asyncio.sleep(RECONNECT_DELAY_S)


async def _report(node: Node, call: Any) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the read gives the cause
        while True:
            node.changed.clear()
            await call.write(node.report())
            await asyncio.sleep(MIN_REPORT_INTERVAL_S)
            await node.changed.wait()
