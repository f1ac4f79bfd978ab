"""Finds a key's endpoint, with its tree of turns as Redis has it now.

Trees are cached, and each call reads only the replies that are new. Redis alone says whether an
endpoint is open, and the view whether its job's run goes on.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import OrderedDict
from dataclasses import dataclass, field

import grpc

from rollpool.common.errors import RollpoolError
from rollpool.common.limits import MIB
from rollpool.gateway.chat.tree import Tree
from rollpool.gateway.cluster import Cluster, KnownJob
from rollpool.gateway.store import formats
from rollpool.gateway.store.records import Records, StoredEndpoint
from rollpool.v1.sampling_pb2 import SampleRequest

_CACHE_BYTES = 256 * MIB
# What Python's objects take beside the stored bytes, for an endpoint or a reply.
_OVERHEAD_BYTES = 1024
# An endpoint that another gateway closes, or that ends with its run, is never asked for again.
_CACHE_IDLE_S = 60.0
_SWEEP_EVERY_S = 2.0


def key_ended() -> RollpoolError:
    return RollpoolError(
        grpc.StatusCode.UNAUTHENTICATED,
        "ENDPOINT_NOT_FOUND",
        "the API key has no endpoint: it was closed, or its job has ended or been resumed",
    )


@dataclass(eq=False)
class Endpoint:
    id: str
    settings: SampleRequest
    spec: formats.EndpointSpec
    tree: Tree = field(default_factory=Tree)
    replies: list[str] = field(default_factory=list)
    turn_ids: dict[str, list[str]] = field(default_factory=dict)  # by reply
    unsent: set[str] = field(default_factory=set)
    size_bytes: int = _OVERHEAD_BYTES
    used_s: float = 0.0

    def catch_up(self, reading: StoredEndpoint) -> None:
        """Calls that read at the same time may each bring the same replies."""
        for reply, data in reading.replies:
            if reply not in self.turn_ids:
                turns = formats.decode_turns(data)
                self.replies.append(reply)
                self.turn_ids[reply] = [turn.id for turn in turns]
                self.size_bytes += len(data) + _OVERHEAD_BYTES
                for turn in turns:
                    self.tree.add(turn)
        for reply in self.unsent.symmetric_difference(reading.unsent):
            for turn_id in self.turn_ids[reply]:
                if reply in reading.unsent:
                    self.tree.set_aside(turn_id)
                else:
                    self.tree.add(self.tree.turns[turn_id])
        self.unsent = set(reading.unsent)


class Endpoints:
    def __init__(self, records: Records, cluster: Cluster) -> None:
        self._records, self._cluster = records, cluster
        self._cached: OrderedDict[str, Endpoint] = OrderedDict()  # the last used comes last
        self._cached_bytes = 0

    async def find(self, key: str) -> tuple[Endpoint, KnownJob]:
        endpoint_id = formats.endpoint_id(key)
        endpoint = self._cached.get(endpoint_id)
        replies = endpoint.replies if endpoint else []
        have = len(replies)
        reading = await self._records.read(endpoint_id, have, replies[-1] if have else "")
        self.forget(endpoint_id)
        if reading is None:
            raise key_ended()
        if endpoint is None or reading.start < have:
            spec = formats.decode_spec(reading.spec)
            settings = SampleRequest.FromString(spec.settings)
            endpoint = Endpoint(endpoint_id, settings, spec)
        endpoint.catch_up(reading)
        self._keep(endpoint)
        if not (job := await self.live_job(endpoint.settings)):
            raise key_ended()
        return endpoint, job

    async def live_job(self, settings: SampleRequest) -> KnownJob | None:
        """The endpoint's job, unless that has ended or been resumed."""
        job = await self._cluster.find_job(settings.job_id, settings.job_uid)
        return job if job and job.view.resumes <= settings.resumes else None

    def forget(self, endpoint_id: str) -> None:
        if endpoint := self._cached.pop(endpoint_id, None):
            self._cached_bytes -= endpoint.size_bytes

    def forget_idle(self, now_s: float) -> None:
        while self._cached and now_s - next(iter(self._cached.values())).used_s > _CACHE_IDLE_S:
            self.forget(next(iter(self._cached)))

    async def sweep(self) -> None:
        """Deletes the endpoints of runs that have ended."""
        while True:
            await asyncio.sleep(_SWEEP_EVERY_S)
            self.forget_idle(time.monotonic())
            with contextlib.suppress(RollpoolError):
                if runs := await self._records.runs() - self._live_runs():
                    await self._cluster.refresh()  # another gateway's view may be newer
                    for run in runs - self._live_runs():
                        await self._records.delete_run(run)

    def _live_runs(self) -> set[str]:
        jobs = self._cluster.jobs.values()
        return {formats.run_key(job.view.uid, job.view.resumes) for job in jobs}

    def _keep(self, endpoint: Endpoint) -> None:
        self._cached[endpoint.id], endpoint.used_s = endpoint, time.monotonic()
        self._cached_bytes += endpoint.size_bytes
        while self._cached_bytes > _CACHE_BYTES:
            self.forget(next(iter(self._cached)))
