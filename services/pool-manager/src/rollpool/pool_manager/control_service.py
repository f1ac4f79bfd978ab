"""ControlService. A stream lives within one term, and carries only what has been stored."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from rollpool.common.errors import unavailable
from rollpool.common.server import Context
from rollpool.internal.v1 import control_pb2 as api
from rollpool.pool_manager.core import dispatchers, nodes
from rollpool.pool_manager.core.state import State
from rollpool.pool_manager.leader import Leader, Term

Request = TypeVar("Request")
Response = TypeVar("Response")


class ControlService:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._streams = itertools.count()

    async def SyncNode(
        self, requests: AsyncIterator[api.SyncNodeRequest], context: Context
    ) -> None:
        def assignments(term: Term, first: api.SyncNodeRequest) -> api.SyncNodeResponse | None:
            return term.assignments.get(first.node.name)

        await self._converse(requests, context, nodes.report, nodes.disconnect, assignments)

    async def WatchView(
        self, requests: AsyncIterator[api.WatchViewRequest], context: Context
    ) -> None:
        def view(term: Term, first: api.WatchViewRequest) -> api.WatchViewResponse:
            return api.WatchViewResponse(view=term.view)

        await self._converse(requests, context, dispatchers.report, dispatchers.disconnect, view)

    async def GetView(self, request: api.GetViewRequest, _: Context) -> api.GetViewResponse:
        return api.GetViewResponse(view=await self._leader.view())

    async def _converse(
        self,
        requests: AsyncIterator[Request],
        context: Context,
        report: Callable[[State, int, Request, float], bool],
        disconnect: Callable[[State, int], None],
        answer: Callable[[Term, Request], Response | None],
    ) -> None:
        """Takes reports until the peer stops, and sends the answer whenever it has changed."""
        stream, term = next(self._streams), self._leader.term()
        requests = aiter(requests)
        first = await anext(requests, None)
        if first is None:
            return

        def take(request: Request) -> None:
            self._check_term(term)
            if report(term.state, stream, request, term.now()):
                self._leader.wake()

        async def listen() -> None:
            async for request in requests:
                take(request)

        async def speak() -> None:
            await self._leader.apply(lambda *_: None)  # the first answer follows from the report
            sent = None
            while True:
                self._check_term(term)
                if (response := answer(term, first)) is not None and response != sent:
                    await context.write(sent := response)
                else:
                    await self._leader.next_pass()

        take(first)
        tasks = [asyncio.create_task(listen()), asyncio.create_task(speak())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if errors := [error for task in done if (error := task.exception())]:
                raise errors[0]
        finally:
            for task in tasks:
                task.cancel()
            disconnect(term.state, stream)
            self._leader.wake()

    def _check_term(self, term: Term) -> None:
        if self._leader.term() is not term:
            raise unavailable("POOL_MANAGER_UNAVAILABLE", "The pool-manager took over anew", 0.0)
