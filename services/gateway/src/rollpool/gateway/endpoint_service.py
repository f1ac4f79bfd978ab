"""EndpointService, which trainers call."""

from __future__ import annotations

import asyncio

import grpc

from rollpool.common.access import check_owner
from rollpool.common.errors import RollpoolError, invalid, not_found
from rollpool.common.server import Context
from rollpool.gateway import listing, settings
from rollpool.gateway.cluster import Cluster, KnownJob
from rollpool.gateway.dispatchers import Dispatchers
from rollpool.gateway.endpoints import Endpoints
from rollpool.gateway.models import Models
from rollpool.gateway.store import formats
from rollpool.gateway.store.records import Records
from rollpool.gateway.turns import request_id
from rollpool.v1 import endpoint_pb2 as api
from rollpool.v1.sampling_pb2 import SampleRequest

# How a reply's writing went is noted a moment later. After this long, no note is to be expected.
_SENDING_MS = 5000
_FIRST_POLL_S = 0.005


class EndpointService:
    def __init__(
        self,
        url: str,
        cluster: Cluster,
        records: Records,
        endpoints: Endpoints,
        dispatchers: Dispatchers,
        models: Models,
    ) -> None:
        self._url, self._cluster, self._records = url, cluster, records
        self._endpoints, self._dispatchers, self._models = endpoints, dispatchers, models

    async def OpenEndpoint(
        self, request: api.OpenEndpointRequest, _: Context
    ) -> api.OpenEndpointResponse:
        chosen, key = request.settings, formats.new_key()
        fixed, endpoint = (
            settings.fixed_params(chosen, request.fixed_params),
            formats.endpoint_id(key),
        )
        job = await self._job(chosen, "" if request.outlive_revision else chosen.revision)
        chosen.job_uid, chosen.resumes = job.view.uid, job.view.resumes
        chosen.session_id = chosen.session_id or f"endpoint-{endpoint}"
        spec = formats.EndpointSpec(
            job.view.owner, chosen.SerializeToString(), fixed, request.outlive_revision
        )
        await self._records.open(endpoint, formats.run_key(chosen.job_uid, chosen.resumes), spec)
        self._models.preload(job)
        return api.OpenEndpointResponse(
            endpoint_id=endpoint, base_url=f"{self._url}/v1", api_key=key
        )

    async def ListTurns(self, request: api.ListTurnsRequest, _: Context) -> api.ListTurnsResponse:
        endpoint = request.endpoint_id
        chosen = await self._own_settings(endpoint)
        if not (chosen and await self._endpoints.live_job(chosen)):
            raise _no_endpoint()
        began_ms, pause_s = await self._records.now_ms(), _FIRST_POLL_S
        while True:
            if not (reading := await self._records.read(endpoint)):
                raise _no_endpoint()
            turns = [turn for _, data in reading.replies for turn in formats.decode_turns(data)]
            doubtful = listing.unconfirmed(turns, reading.unsent)
            tried_ms = [ms for reply in doubtful if (ms := reading.unsent[reply]) <= began_ms]
            if not tried_ms or await self._records.now_ms() > max(tried_ms) + _SENDING_MS:
                break
            await asyncio.sleep(pause_s)
            pause_s *= 2
        if not (found := await self._records.results(endpoint, [i for i, _ in reading.replies])):
            raise _no_endpoint()
        results, refusal = found
        sequences = [sequence for result in results for sequence in result.sequences]
        response = listing.list_turns(turns, sequences, listing.undelivered(turns, reading.unsent))
        if refusal:
            response.refusal.CopyFrom(refusal)
        return response

    async def CloseEndpoint(
        self, request: api.CloseEndpointRequest, _: Context
    ) -> api.CloseEndpointResponse:
        if chosen := await self._own_settings(request.endpoint_id):
            running = await self._records.close(request.endpoint_id)
            self._endpoints.forget(request.endpoint_id)
            self._dispatchers.cancel(chosen, list(map(request_id, running)), [chosen.session_id])
        return api.CloseEndpointResponse()

    async def _own_settings(self, endpoint: str) -> SampleRequest | None:
        if not (spec := await self._records.spec(endpoint)):
            return None
        chosen = SampleRequest.FromString(spec.settings)
        check_owner(chosen.job_id, spec.owner)
        return chosen

    async def _job(self, chosen: SampleRequest, revision: str) -> KnownJob:
        """The job, if it has this revision and the run that `chosen` names."""
        job = await self._cluster.find_job(chosen.job_id, chosen.job_uid)
        in_doubt = False  # whether a newer view could take the refusal back
        try:
            _check(job, chosen, revision)
            if job and chosen.HasField("resumes"):
                return job
        except RollpoolError as error:
            in_doubt = error.code in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT)
        try:
            await self._cluster.refresh()  # the view may be a moment behind the trainer
        except RollpoolError:
            if in_doubt:
                raise
        job = await self._cluster.find_job(chosen.job_id, chosen.job_uid)
        return _check(job, chosen, revision)


def _check(job: KnownJob | None, chosen: SampleRequest, revision: str) -> KnownJob:
    name = f"{chosen.job_id!r:.200}"
    if job is None:
        raise not_found("JOB_NOT_FOUND", f"there is no job {name}, or it has ended")
    check_owner(chosen.job_id, job.view.owner)
    if chosen.HasField("resumes") and chosen.resumes < job.view.resumes:
        message = f"job {name} was resumed, and this endpoint is of the run that was abandoned"
        raise RollpoolError(grpc.StatusCode.CANCELLED, "JOB_RESUMED", message)
    if chosen.resumes > job.view.resumes:
        message = f"resumes is {chosen.resumes}, but that of job {name} is {job.view.resumes}"
        raise invalid(message, fields="resumes")
    if revision and all(each.name != revision for each in job.view.revisions):
        raise not_found(
            "REVISION_NOT_FOUND",
            f"job {name} has no revision {revision!r:.200}; its newest is "
            f"{job.view.revisions[-1].name!r}",
        )
    return job


def _no_endpoint() -> RollpoolError:
    return not_found(
        "ENDPOINT_NOT_FOUND",
        "there is no such endpoint: it was closed, its job has ended or been resumed, it had no "
        "call for a day, or Redis has lost it",
    )
