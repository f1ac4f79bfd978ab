"""A base URL and a key for an agent, and the exact tokens of the turns that it takes with them."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import grpc
import numpy as np

from rollpool.client.results import read_result
from rollpool.client.rollouts.groups import Turn, episode_turn, prompt_array
from rollpool.client.rollouts.tasks import on_loop, spawn
from rollpool.client.rollouts.transcripts import Transcript
from rollpool.common import errors
from rollpool.common.errors import RollpoolError
from rollpool.common.packed import TOKEN_DTYPE
from rollpool.internal.v1.packed_pb2 import Packed
from rollpool.v1 import endpoint_pb2, sampling_pb2

if TYPE_CHECKING:
    from rollpool.v1.endpoint_pb2_grpc import EndpointServiceAsyncStub

log = logging.getLogger(__name__)

T = TypeVar("T")


class EndpointRecord(NamedTuple):
    turns: list[Turn]
    branch_causes: Counter[str]
    undelivered_tokens: int
    refusal: RollpoolError | None


class AsyncEndpoint:
    """Made by `AsyncJob.open_endpoint` or `context.endpoint`. Any event loop may use it."""

    def __init__(
        self, opened: endpoint_pb2.OpenEndpointResponse, gateways: EndpointServiceAsyncStub
    ) -> None:
        self.endpoint_id = opened.endpoint_id
        self.base_url = opened.base_url
        self.api_key = opened.api_key
        self._gateways = gateways
        self._client_loop = asyncio.get_running_loop()
        self._closing: asyncio.Task[EndpointRecord | RollpoolError] | None = None

    def __repr__(self) -> str:
        return f"<endpoint {self.endpoint_id} at {self.base_url}>"

    @property
    def env(self) -> dict[str, str]:
        """The variables that point OpenAI's and Anthropic's SDKs at it."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
        }

    async def turns(self) -> list[Turn]:
        """Those that have reached the agent, oldest first. They can still be read after `close`."""
        return list((await self._on_client_loop(self._record())).turns)

    async def close(self) -> None:
        """Ends the key and cancels running turns."""
        await self._on_client_loop(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _on_client_loop(self, work: Coroutine[Any, Any, T]) -> T:
        if asyncio.get_running_loop() is self._client_loop:
            return await work
        return await on_loop(self._client_loop, work)

    async def _record(self) -> EndpointRecord:
        if self._closing is None:
            return await self._read()
        record = await asyncio.shield(self._closing)
        if isinstance(record, RollpoolError):
            raise record
        return record

    def _start_closing(self) -> asyncio.Task[EndpointRecord | RollpoolError]:
        self._closing = self._closing or spawn(self._read_and_close())
        return self._closing

    async def _close(self) -> None:
        await asyncio.shield(self._start_closing())

    async def _read(self) -> EndpointRecord:
        request = endpoint_pb2.ListTurnsRequest(endpoint_id=self.endpoint_id)
        return read_record(await self._gateways.ListTurns(request))

    async def _read_and_close(self) -> EndpointRecord | RollpoolError:
        """If it has ended with its job, gives the error: `close` then works, and `turns` raises."""
        try:
            record = await self._read()
        except RollpoolError as error:
            if error.code is not grpc.StatusCode.NOT_FOUND:
                raise
            return error
        if record.refusal and not record.turns:
            log.warning("an endpoint's agent got no answer: %s", record.refusal.message)
        request = endpoint_pb2.CloseEndpointRequest(endpoint_id=self.endpoint_id)
        await self._gateways.CloseEndpoint(request)
        return record


def read_record(listed: endpoint_pb2.ListTurnsResponse) -> EndpointRecord:
    turns: list[Turn] = []
    transcript = Transcript()
    sampled = read_result(sampling_pb2.Result(sequences=[turn.sequence for turn in listed.turns]))
    for turn, sequence in zip(listed.turns, sampled.sequences, strict=True):
        added = Packed.FromString(turn.SerializeToString()).token_ids
        parts: list[Any] = [np.frombuffer(added, TOKEN_DTYPE)]
        if turn.HasField("parent"):
            parent = turns[turn.parent]
            parts[:0] = prompt_array(parent), parent.sequence.token_ids
            before, own = parent.sequence.routed_experts, sequence.routed_experts
            start = turn.sequence.routed_experts.start
            if before is not None and own is not None and len(before) == start:
                sequence = replace(sequence, routed_experts=np.concatenate([before, own]))
        stored = transcript.store(np.concatenate(parts))
        turns.append(episode_turn(stored, replace(sequence, index=0)))
    causes = Counter(turn.branch_cause for turn in listed.turns if turn.branch_cause)
    refusal = errors.from_proto(listed.refusal) if listed.HasField("refusal") else None
    return EndpointRecord(turns, causes, listed.undelivered_tokens, refusal)
