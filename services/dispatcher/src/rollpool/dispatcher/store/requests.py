"""What any dispatcher does in Redis for its callers: accept, fetch, release and cancel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import grpc
import msgspec
from redis.asyncio import Redis

from rollpool.common.catalog import catalog_key, pool_prefix
from rollpool.common.errors import RollpoolError
from rollpool.common.limits import MIB, Limits
from rollpool.dispatcher import admission
from rollpool.dispatcher.store.keys import (
    PIECE_BYTES,
    RESERVED_KEY,
    RUNS_LUA,
    JobRef,
    RequestRecord,
    script,
)
from rollpool.internal.v1.stream_pb2 import Cancellation

UNKNOWN, PENDING, EXPIRED, UNREAD = 0, 1, 2, 3  # what `fetch` gives in place of a result

_FETCH_BYTES = 32 * MIB
# A cancel that has overtaken its submit waits this long for it: the default deadline.
_EARLY_CANCEL_MS = 3600 * 1000
_CLOSED_ROLLOUT_MS = 24 * 3600 * 1000


class Claim(msgspec.Struct, array_like=True, gc=False):
    """What the accept script judges a request by, in the order that it reads them."""

    request_id: str
    record_head: str
    n: int
    limit: int  # the most tokens that a sequence may make
    prompt_bytes: int
    reserve_bytes: int  # the most that it may take in Redis beside its prompt
    continues: bool  # it says that it goes on from a cancelled sequence
    revision: str
    first_number: int  # the revision's number when it was first accepted; -1 for a new request
    resumes: int  # of the run that it belongs to; -1 for whichever is current
    rollout_id: str
    partition: str


class Candidate(msgspec.Struct, gc=False):
    """A checked request."""

    claim: Claim
    fingerprint: str
    entry: bytes
    constrained: bool = False  # it is checked only once its constraint has been compiled


class Verdicts(NamedTuple):
    each: list[RequestRecord | str]  # a request's record, or the cause of its refusal
    taken_bytes: int  # the room that the accepted ones have taken


# redis-py spends microseconds on each argument, so a batch's small fields travel as one.
pack = msgspec.msgpack.Encoder().encode


class RequestStore:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._accept = redis.register_script(script("accept", RUNS_LUA, admission.LUA))
        self._fetch, self._release, self._cancel = (
            redis.register_script(script(name, RUNS_LUA)) for name in ("fetch", "release", "cancel")
        )

    async def accept(
        self,
        now_ms: int,
        job: JobRef,
        batch: Sequence[Candidate],
        limits: Limits,
        room_bytes: int | None,
    ) -> Verdicts | None:
        """None if the job has no catalog, or one from before a resume that the view has.

        `room_bytes` is what Redis can still give to all jobs, or None if it has no maxmemory.
        """
        prefix = pool_prefix(job.pool_id)
        args: list[str | bytes | int] = [
            prefix,
            job.uid,
            now_ms,
            limits.max_pending_requests,
            limits.max_pending_prompt_bytes,
            limits.max_stored_result_bytes,
            "" if room_bytes is None else room_bytes,
            job.resumes,
            pack([candidate.claim for candidate in batch]),
        ]
        args += [candidate.entry for candidate in batch]
        keys = [catalog_key(job.pool_id, job.uid), prefix + "stream", RESERVED_KEY]
        reply = await self._accept(keys, args)
        if reply is None:
            return None
        resumes, taken_bytes, *answers = reply
        each = [
            a[1:].decode() if a.startswith(b"-") else RequestRecord.parse(a, resumes)
            for a in answers
        ]
        return Verdicts(each, taken_bytes)

    async def fetch(self, job: JobRef, request_ids: Sequence[str]) -> list[bytes | int]:
        """Each one's serialized result, or UNKNOWN, PENDING or EXPIRED.

        Once the results come to `_FETCH_BYTES` the rest are UNREAD, which the first never is.
        """
        ids = pack(request_ids)
        args: list[str | bytes | int] = [job.uid, job.resumes, _FETCH_BYTES, PIECE_BYTES, ids]
        answers: list[bytes | int] = [
            await self._pieces(*answer) if type(answer) is list else answer
            for answer in await self._fetch([pool_prefix(job.pool_id)], args)
        ]
        return answers + [UNREAD] * (len(request_ids) - len(answers))

    async def record(self, job: JobRef, request_id: str) -> RequestRecord | None:
        resumes = await self._redis.hget(catalog_key(job.pool_id, job.uid), "resumes")
        job = job._replace(resumes=max(job.resumes, int(resumes or 0)))
        data = await self._redis.get(f"{pool_prefix(job.pool_id)}request:{job.run}:{request_id}")
        return (
            RequestRecord.parse(data, job.resumes)
            if isinstance(data, bytes) and data != b"c"
            else None
        )

    async def release(self, job: JobRef, request_ids: Sequence[str]) -> None:
        await self._release([pool_prefix(job.pool_id)], [job.uid, job.resumes, pack(request_ids)])

    async def cancel(
        self, job: JobRef, request_ids: Sequence[str], session_ids: Sequence[str], limits: Limits
    ) -> None:
        cancellation = Cancellation(
            job_uid=job.uid, request_ids=request_ids, session_ids=session_ids
        )
        await self._store(job, cancellation, "request", request_ids, _EARLY_CANCEL_MS, limits)

    async def close_rollout(self, job: JobRef, rollout_id: str, limits: Limits) -> bytes:
        """Returns the id of the entry that stays in the stream until the rollout has drained."""
        cancellation = Cancellation(job_uid=job.uid, rollout_id=rollout_id)
        return await self._store(
            job, cancellation, "closed", [rollout_id], _CLOSED_ROLLOUT_MS, limits
        )

    async def has_entry(self, job: JobRef, entry_id: bytes) -> bool:
        stream = pool_prefix(job.pool_id) + "stream"
        return bool(await self._redis.xrange(stream, entry_id, entry_id))

    async def reader_address(self, pool_id: str) -> str:
        address = await self._redis.hget(pool_prefix(pool_id) + "lease", "address")
        return address.decode() if isinstance(address, bytes) else ""

    async def _pieces(self, key: bytes, size: int) -> bytes | int:
        pieces = []
        for start in range(0, size, PIECE_BYTES):
            piece = await self._redis.getrange(key, start, start + PIECE_BYTES - 1)
            if not piece or not isinstance(piece, bytes):
                return EXPIRED
            pieces.append(piece)
        return b"".join(pieces)

    async def _store(
        self,
        job: JobRef,
        cancellation: Cancellation,
        kind: str,
        names: Sequence[str],
        ttl_ms: int,
        limits: Limits,
    ) -> bytes:
        """`kind` and `names` say which keys to mark."""
        message, most = cancellation.SerializeToString(), limits.max_pending_requests
        entry_id: bytes | None = await self._cancel(
            [pool_prefix(job.pool_id)],
            [job.uid, job.resumes, message, kind, pack(names), ttl_ms, most],
        )
        if entry_id is None:
            raise RollpoolError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                "BACKLOG_FULL",
                f"within an hour the job has closed rollouts or cancelled unknown ids {most} times "
                "(limits.max_pending_requests). Its pending requests are cancelled all the same",
            )
        return entry_id
