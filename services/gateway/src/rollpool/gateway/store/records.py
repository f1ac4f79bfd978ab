"""Every change to an endpoint is one script, so any gateway may serve any of its calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from redis.asyncio import Redis

from rollpool.common import errors
from rollpool.common.errors import RollpoolError
from rollpool.common.redis_client import REDIS_DOWN, redis_unavailable
from rollpool.gateway.chat.tree import Turn
from rollpool.gateway.limits import GatewayLimits
from rollpool.gateway.store import formats
from rollpool.gateway.store.formats import RUNS_KEY, Claim, EndpointSpec, record_key
from rollpool.v1 import sampling_pb2 as pb

# An endpoint that its trainer forgot ends after this long without a call.
_IDLE_MS = 24 * 3600 * 1000
_DELETES_PER_CALL = 256
_SCRIPTS = ("open", "read", "claim", "drop", "save", "sent", "refused", "close")


class StoredEndpoint(NamedTuple):
    spec: bytes
    unsent: dict[str, float]  # when each was last tried, in Redis's milliseconds; 0 if that failed
    start: int  # the place of the first of `replies`
    replies: list[tuple[str, bytes]]  # each one's id and stored turns


class Try(NamedTuple):
    """One HTTP request's part in a call. The last try to claim a running reply holds it."""

    endpoint: str
    call: str  # a digest that all tries of the call share
    holder: str  # unique, and the id of the reply if this try starts it
    n: int


class Records:
    def __init__(self, redis: Redis, limits: GatewayLimits) -> None:
        self._redis: Any = redis
        self._limits = limits
        self._scripts = {name: redis.register_script(_script(name)) for name in _SCRIPTS}

    async def open(self, endpoint: str, run: str, spec: EndpointSpec) -> None:
        keys, most = [record_key(endpoint), run, RUNS_KEY], self._limits.max_endpoints
        with _needing_redis():
            args: list[Any] = [endpoint, formats.encode(spec), _IDLE_MS, most]
            if await self._scripts["open"](keys, args):
                return
        raise RollpoolError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            "TOO_MANY_ENDPOINTS",
            f"the job has {most} open endpoints (the gateway's --max-endpoints); close some",
        )

    async def read(self, endpoint: str, have: int = 0, last: str = "") -> StoredEndpoint | None:
        """The replies after the first `have`, the last of which has the id `last`."""
        if not (found := await self._run("read", endpoint, endpoint, _IDLE_MS, have, last)):
            return None
        spec, unsent, start, *rest = found
        replies = [(i.decode(), turns) for i, turns in zip(rest[::2], rest[1::2], strict=True)]
        return StoredEndpoint(spec, formats.decode_unsent(unsent), start, replies)

    async def spec(self, endpoint: str) -> EndpointSpec | None:
        with _needing_redis():
            data = await self._redis.hget(record_key(endpoint), "spec")
        return formats.decode_spec(data) if data else None

    async def claim(
        self, attempt: Try, *, joins: bool, added_bytes: int
    ) -> tuple[Claim, pb.Result | None] | None:
        """With `joins`, the call's earlier claim if it has one, and its result if that is saved."""
        limits = self._limits
        sizes = attempt.n, added_bytes, limits.max_turns, limits.max_record_bytes
        found = await self._run(
            "claim", attempt.endpoint, attempt.call, int(joins), attempt.holder, *sizes
        )
        if found == b"turns":
            raise _full(f"{limits.max_turns} turns (the gateway's --max-turns)")
        if found == b"bytes":
            raise _full(f"{limits.max_record_bytes} bytes (the gateway's --max-record-bytes)")
        if not found:
            return None
        saved = pb.Result.FromString(found[1]) if found[1:] else None
        return formats.decode_claim(found[0]), saved

    async def drop(self, attempt: Try, claim: Claim) -> bool:
        """Whether this try still held the reply, which no retry can then join."""
        args = attempt.call, claim.id, attempt.holder, claim.number, attempt.n
        return bool(await self._run("drop", attempt.endpoint, *args))

    async def save(
        self, attempt: Try, reply: str, turns: list[Turn], result: pb.Result
    ) -> pb.Result | None:
        """The result that is on record, which another try may have saved first."""
        stored = formats.encode(turns), result.SerializeToString()
        parent = formats.reply_of(turns[0].parent)
        args = reply, parent, *stored, len(turns), attempt.holder
        found = await self._run("save", attempt.endpoint, *args)
        if isinstance(found, bytes):
            return pb.Result.FromString(found)
        return result if found else None

    async def mark(self, attempt: Try, reply: str, *, written: bool) -> None:
        await self._run("sent", attempt.endpoint, reply, attempt.holder, int(written))

    async def note_refusal(self, endpoint: str, error: RollpoolError) -> None:
        await self._run("refused", endpoint, errors.to_proto(error).SerializeToString())

    async def results(
        self, endpoint: str, replies: list[str]
    ) -> tuple[list[pb.Result], pb.Error | None] | None:
        """Of these replies, with the endpoint's last refusal."""
        fields = ["spec", "refusal", *(f"result:{reply}" for reply in replies)]
        with _needing_redis():
            spec, refusal, *results = await self._redis.hmget(record_key(endpoint), fields)
        if not (spec and all(results)):
            return None
        return list(map(pb.Result.FromString, results)), refusal and pb.Error.FromString(refusal)

    async def now_ms(self) -> float:
        with _needing_redis():
            seconds, microseconds = await self._redis.time()
        return float(seconds * 1000 + microseconds / 1000)

    async def close(self, endpoint: str) -> list[str]:
        """The ids of the replies that were running."""
        return [reply.decode() for reply in await self._run("close", endpoint, endpoint)]

    async def runs(self) -> set[str]:
        with _needing_redis():
            return {run.decode() for run in await self._redis.smembers(RUNS_KEY)}

    async def delete_run(self, run: str) -> None:
        with _needing_redis():
            while endpoints := await self._redis.zrange(run, 0, _DELETES_PER_CALL - 1):
                await self._redis.unlink(*(record_key(each.decode()) for each in endpoints))
                await self._redis.zrem(run, *endpoints)
            await self._redis.srem(RUNS_KEY, run)

    async def _run(self, script: str, endpoint: str, *args: str | bytes | int) -> Any:
        with _needing_redis():
            return await self._scripts[script]([record_key(endpoint)], args)


def _script(name: str) -> str:
    """A script's flags must stay on its first line."""
    folder = Path(__file__).parent
    first, _, rest = (folder / f"{name}.lua").read_text().partition("\n")
    shared = (folder / "shared.lua").read_text()
    return f"{first}\n{shared}{rest}"


def _full(limit: str) -> RollpoolError:
    return RollpoolError(
        grpc.StatusCode.OUT_OF_RANGE,
        "RECORD_FULL",
        f"this turn would take the endpoint over its limit of {limit}",
    )


@contextlib.contextmanager
def _needing_redis() -> Iterator[None]:
    try:
        yield
    except REDIS_DOWN as error:
        raise redis_unavailable(error) from None
