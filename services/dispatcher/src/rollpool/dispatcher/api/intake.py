"""Accepts requests: checks each, then stores it exactly once under its id."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from rollpool.common import tracing
from rollpool.common.constraints import constraint_of
from rollpool.common.errors import RollpoolError
from rollpool.common.redis_client import REDIS_DOWN, redis_unavailable
from rollpool.dispatcher.api.candidates import make_candidate
from rollpool.dispatcher.api.constraints import Constraints
from rollpool.dispatcher.api.verdicts import Answer, answer, being_restored
from rollpool.dispatcher.batching import Batcher
from rollpool.dispatcher.cluster import Cluster, KnownJob
from rollpool.dispatcher.store.keys import JobRef, RequestRecord
from rollpool.dispatcher.store.requests import Candidate, RequestStore
from rollpool.dispatcher.store.room import RedisRoom
from rollpool.v1.sampling_pb2 import SampleRequest

# What these mean depends on whether the pool-manager has what Redis lacks.
_NEEDING_A_FRESH_VIEW = ("revision", "resumes")


class Intake:
    def __init__(self, store: RequestStore, room: RedisRoom, cluster: Cluster) -> None:
        self._store, self._room, self._cluster = store, room, cluster
        self._accept = Batcher(self._run_script)
        self._constraints = Constraints()
        self._tracer = tracing.tracer()
        self.refusals: Counter[str] = Counter()  # by reason

    async def submit(
        self, requests: Sequence[SampleRequest], endpoint: str, partition: str
    ) -> list[Answer]:
        """An answer for each, in order. `partition` is for those that name none."""
        positions: dict[tuple[str, str], list[int]] = defaultdict(list)
        for position, request in enumerate(requests):
            positions[request.job_id, request.job_uid].append(position)
            if partition and not request.partition:
                request.partition = partition
        if self._tracer:
            _join_traces(self._tracer, requests)
        answers: dict[int, Answer] = {}
        for (job_id, uid), members in positions.items():
            try:
                batch = await self._submit(job_id, uid, [requests[p] for p in members], endpoint)
            except RollpoolError as error:
                batch = [error] * len(members)
            self.refusals.update(each.reason for each in batch if isinstance(each, RollpoolError))
            answers.update(zip(members, batch, strict=True))
        return [answers[position] for position in range(len(requests))]

    async def _submit(
        self, job_id: str, uid: str, requests: list[SampleRequest], endpoint: str
    ) -> list[Answer]:
        job = await self._cluster.find_job(job_id, uid)
        answers = await self._try(job, requests, endpoint)
        if answers is None:
            # The job has ended, and another may have its id.
            job = await self._cluster.find_job(job_id, uid, fresh=True)
            answers = await self._try(job, requests, endpoint)
        if answers is None:
            raise being_restored(f"job {job_id!r}")
        self._cluster.submitting_jobs.add(job.ref.uid)
        return answers

    async def _try(
        self, job: KnownJob, requests: list[SampleRequest], endpoint: str
    ) -> list[Answer] | None:
        limits, now_ms = self._cluster.config.limits, int(time.time() * 1000)
        checked: list[Candidate | RollpoolError] = []
        for request in requests:
            try:
                candidate = make_candidate(now_ms, job, request, endpoint, limits)
                if candidate.constrained and (constraint := constraint_of(request.params)):
                    await self._constraints.check(job.ref.uid, constraint)
                checked.append(candidate)
            except RollpoolError as error:
                checked.append(error)
        verdicts = await self._accept(job.ref, [c for c in checked if isinstance(c, Candidate)])
        causes = {verdict for verdict in verdicts if type(verdict) is not RequestRecord}
        if None in causes:
            return None
        if not causes.isdisjoint(_NEEDING_A_FRESH_VIEW):
            with contextlib.suppress(RollpoolError):
                job = await self._cluster.find_job(job.view.job_id, job.ref.uid, fresh=True)
        remaining, usable_bytes = iter(verdicts), self._room.usable_bytes
        return [
            answer(job, c, next(remaining), limits, usable_bytes) if isinstance(c, Candidate) else c
            for c in checked
        ]

    async def _run_script(
        self, job: JobRef, batch: list[Candidate]
    ) -> list[RequestRecord | str | None]:
        limits, now_ms = self._cluster.config.limits, int(time.time() * 1000)
        try:
            verdicts = await self._store.accept(now_ms, job, batch, limits, self._room.free_bytes)
        except REDIS_DOWN as error:
            raise redis_unavailable(error) from None
        if verdicts is None:
            return [None] * len(batch)
        self._room.take(verdicts.taken_bytes)
        return list(verdicts.each)


def _join_traces(tracer: tracing.Tracer, requests: Sequence[SampleRequest]) -> None:
    """The call's span is linked to each request's trace, and is the parent of those with none."""
    tracer.link_current(request.traceparent for request in requests)
    own = tracer.traceparent()
    for request in requests:
        if not tracing.is_traceparent(request.traceparent):
            request.traceparent = own
