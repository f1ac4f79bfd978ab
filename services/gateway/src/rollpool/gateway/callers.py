"""Who makes an HTTP call. A key reaches its endpoint, and a trainer's token its jobs."""

from __future__ import annotations

from typing import NamedTuple

import grpc
from aiohttp import web

from rollpool.common.access import Access, Caller, denied
from rollpool.common.errors import RollpoolError, not_found
from rollpool.gateway.cluster import Cluster, KnownJob
from rollpool.gateway.endpoints import Endpoint, Endpoints
from rollpool.gateway.store.formats import KEY_PREFIX
from rollpool.v1.sampling_pb2 import SampleRequest


class KeyHolder(NamedTuple):
    endpoint: Endpoint
    job: KnownJob


class Callers:
    def __init__(self, access: Access, cluster: Cluster, endpoints: Endpoints) -> None:
        self._access, self._cluster, self._endpoints = access, cluster, endpoints

    async def identify(self, http: web.Request) -> KeyHolder | Caller:
        """An endpoint's key that has ended is refused, even where no token is needed."""
        scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", "")
        keys = [key.strip() for key in given if key and key.isascii()]
        for key in keys:
            if key.startswith(KEY_PREFIX):
                return KeyHolder(*await self._endpoints.find(key))
        if self._access.mutual_tls and not http.get_extra_info("peercert"):
            raise _unknown("a client certificate")
        for key in keys or [""]:
            try:
                return self._access.admit("rollpool.v1.SamplingService", "", f"Bearer {key}")
            except RollpoolError:
                continue
        raise _unknown("a trainer's token")

    async def find_model(self, caller: Caller, model: str) -> tuple[KnownJob, SampleRequest]:
        """For `JOB` or `JOB@REVISION`, either of which may have an @ of its own."""
        if not (found := self._split(model)):
            await self._cluster.refresh()
        if not (found := found or self._split(model)):
            raise not_found(
                "JOB_NOT_FOUND",
                f"there is no model {model!r:.200}: name JOB or JOB@REVISION, or use an "
                "endpoint's key",
            )
        job, revision = found
        if not caller.reaches(job.view.owner):
            raise denied(f"job {job.view.job_id!r} belongs to somebody else")
        return job, SampleRequest(job_id=job.view.job_id, job_uid=job.view.uid, revision=revision)

    def models(self, caller: Caller) -> list[str]:
        return [
            name
            for job_id, job in sorted(self._cluster.jobs.items())
            if caller.reaches(job.view.owner)
            for name in (job_id, *(f"{job_id}@{each.name}" for each in job.view.revisions))
        ]

    def _split(self, model: str) -> tuple[KnownJob, str] | None:
        names = [
            name for name in self._cluster.jobs if model == name or model.startswith(f"{name}@")
        ]
        if not names:
            return None
        job_id = max(names, key=len)
        return self._cluster.jobs[job_id], model[len(job_id) + 1 :]


def _unknown(other_way: str) -> RollpoolError:
    message = f"the call needs an endpoint's key as its API key, or {other_way}"
    return RollpoolError(grpc.StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED", message)
