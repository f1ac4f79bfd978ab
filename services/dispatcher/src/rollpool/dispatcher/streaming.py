"""Relays a streamed request's tokens. Chunks may be missed; the result makes up for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

import numpy as np
from redis.asyncio import Redis

from rollpool.common import packed
from rollpool.common.redis_client import REDIS_DOWN
from rollpool.dispatcher.store.keys import tokens_channel
from rollpool.v1.sampling_pb2 import Chunk, Result

# A caller that falls this far behind gets the rest with the result.
_MAX_QUEUED_CHUNKS = 10_000
_SUBSCRIBE_WAIT_S = 1.0
_RETRY_S = 0.1


class Given:
    """The tokens that a caller has been given, so that its chunks always add up to the result."""

    def __init__(self) -> None:
        self._tokens: dict[int, bytearray] = defaultdict(bytearray)
        self._logprobs: dict[int, bytearray] = defaultdict(bytearray)

    def admit(self, chunk: Chunk) -> bool:
        """Whether the chunk may be passed on: one after a gap may not."""
        start = chunk.offset * packed.TOKEN_BYTES
        if start > len(self._tokens[chunk.index]):
            return False
        data = packed.unpack(chunk)
        self._tokens[chunk.index][start:] = data.token_ids
        self._logprobs[chunk.index][start:] = data.logprobs
        return True

    def remainder(self, result: Result) -> Iterator[Chunk]:
        """The chunks that turn what was given into the result's sequences."""
        for sequence in result.sequences:
            index, data = sequence.index, packed.unpack(sequence)
            right = min(
                _common_length(self._tokens[index], data.token_ids),
                _common_length(self._logprobs[index], data.logprobs),
            )
            if right * packed.TOKEN_BYTES < len(self._tokens[index]):
                yield Chunk(index=index, offset=right)
            for span in sequence.spans:
                if (start := max(span.start, right)) < span.end:
                    chunk = Chunk(index=index, offset=start, revision=span.revision)
                    part = slice(start * packed.TOKEN_BYTES, span.end * packed.TOKEN_BYTES)
                    packed.append(chunk, data.token_ids[part], data.logprobs[part])
                    yield chunk


def _common_length(given: bytearray, final: bytes) -> int:
    count = min(len(given), len(final)) // packed.TOKEN_BYTES
    first, second = (np.frombuffer(bytes(b), packed.TOKEN_DTYPE, count) for b in (given, final))
    differing = np.flatnonzero(first != second)
    return int(differing[0]) if len(differing) else count


class Relay:
    """Subscribes, on one connection, to the chunks of the requests that this dispatcher streams."""

    def __init__(self, redis: Redis) -> None:
        self._subscriber = redis.pubsub()
        self._lock = asyncio.Lock()
        self._queues: dict[bytes, list[asyncio.Queue[Chunk]]] = {}
        self._confirmed: dict[bytes, asyncio.Event] = {}
        self._wanted = asyncio.Event()

    @contextlib.asynccontextmanager
    async def chunks(self, job_uid: str, request_id: str) -> AsyncIterator[asyncio.Queue[Chunk]]:
        channel = tokens_channel(job_uid, request_id).encode()
        queue: asyncio.Queue[Chunk] = asyncio.Queue(_MAX_QUEUED_CHUNKS)
        self._queues.setdefault(channel, []).append(queue)
        confirmed = self._confirmed.setdefault(channel, asyncio.Event())
        try:
            with contextlib.suppress(*REDIS_DOWN):
                async with self._lock:
                    await self._subscriber.subscribe(channel)
                self._wanted.set()
                await asyncio.wait_for(confirmed.wait(), _SUBSCRIBE_WAIT_S)
            yield queue
        finally:
            self._queues[channel].remove(queue)
            if not self._queues[channel]:
                del self._queues[channel], self._confirmed[channel]
                with contextlib.suppress(*REDIS_DOWN):
                    async with self._lock:
                        if channel not in self._queues:
                            await self._subscriber.unsubscribe(channel)

    async def listen(self) -> None:
        await self._wanted.wait()
        while True:
            try:
                message = await self._subscriber.get_message(timeout=_SUBSCRIBE_WAIT_S)
            except REDIS_DOWN:
                await asyncio.sleep(_RETRY_S)
                continue
            if message is None or message["channel"] not in self._queues:
                continue
            if message["type"] == "subscribe":
                self._confirmed[message["channel"]].set()
            elif message["type"] == "message":
                for queue in self._queues[message["channel"]]:
                    with contextlib.suppress(asyncio.QueueFull):
                        queue.put_nowait(Chunk.FromString(message["data"]))
