"""A job is live from its creation until it is deleted or its lease runs out, and never again."""

from __future__ import annotations

import grpc
from msgspec.structs import replace

from rollpool.common.errors import RollpoolError, not_found
from rollpool.common.limits import BASE_REVISION, check_id
from rollpool.pool_manager.core import growth, pools, specs
from rollpool.pool_manager.core.needs import check_needs
from rollpool.pool_manager.core.records import EndedJob, Job, ModelFacts, Revision, Spec
from rollpool.pool_manager.core.state import State
from rollpool.v1 import resources_pb2 as pb

# Every pass goes over all jobs, and each dispatcher gets them all in its view.
MAX_JOBS = 1000
MAX_ENDED_JOBS = 1000
# As long as a request waits by default, so its failure can still say what became of its job.
ENDED_KEPT_S = 3600.0


def create(
    state: State, job_id: str, spec: Spec, model: ModelFacts | None, now: float, owner: str = ""
) -> Job:
    uid = state.random_hex(16)
    shared = spec.tuning == pb.TUNING_LORA
    pool_id = pools.shared_id(spec.base_model) if shared else pools.own_id(job_id, uid)
    known = state.jobs.get(job_id)
    pool = state.pools.get(known.pool_id if known else pool_id)
    if not spec.gpus_per_replica:
        spec = replace(spec, gpus_per_replica=pool.gpus_per_replica if pool else 1)
    if known:
        return _repeated(state, known, spec, now)
    if len(state.jobs) >= MAX_JOBS:
        raise RollpoolError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            "TOO_MANY_JOBS",
            f"There are {MAX_JOBS} live jobs, which is the limit; delete one",
        )
    check_needs(state, spec, model, pool)
    base = Revision(BASE_REVISION, 0, now)
    job = Job(job_id, uid, pool_id, now, spec, spec, pool.model if pool else model, [base], owner)
    state.add_job(job, now)
    if pool:
        pools.try_again(state, pool)
        growth.grow(state, pool, spec)
    else:
        pools.create(state, job, now)
    return job


def find(state: State, job_id: str, uid: str = "") -> Job:
    check_id("job_id", job_id, state.config.limits)
    job = state.jobs.get(job_id)
    if job and uid in ("", job.uid):
        return job
    for ended in reversed(state.ended.values()):
        if ended.job_id != job_id or uid not in ("", ended.uid):
            continue
        if ended.expired:
            raise not_found(
                "JOB_EXPIRED", f"The lease of job {job_id!r} ran out; create the job again"
            )
        raise not_found("JOB_DELETED", f"Job {job_id!r} was deleted")
    raise not_found("JOB_NOT_FOUND", f"There is no job {job_id!r}; create it first")


def renew(state: State, job: Job, now: float) -> None:
    state.lease_ends[job.uid] = now + job.spec.lease_s


def delete(state: State, job_id: str, uid: str, now: float) -> None:
    """With a uid the call can be repeated, since it cannot mean another job."""
    if uid not in state.ended or state.ended[uid].job_id != job_id:
        _end(state, find(state, job_id, uid), now, expired=False)


def expire(state: State, now: float) -> None:
    for job in list(state.jobs.values()):
        if state.lease_ends[job.uid] <= now:
            _end(state, job, now, expired=True)
    for ended in list(state.ended.values()):
        if len(state.ended) <= MAX_ENDED_JOBS and now - ended.ended_at < ENDED_KEPT_S:
            break
        del state.ended[ended.uid]


def _repeated(state: State, job: Job, spec: Spec, now: float) -> Job:
    if spec not in (job.first_spec, job.spec):
        raise RollpoolError(
            grpc.StatusCode.ALREADY_EXISTS,
            "JOB_CONFLICT",
            f"Job {job.job_id!r} exists with another "
            f"{', '.join(specs.differences(job.first_spec, spec))}; attach to it with GetJob, "
            "delete it, or choose another id",
        )
    renew(state, job, now)
    return job


def _end(state: State, job: Job, now: float, *, expired: bool) -> None:
    state.remove_job(job)
    if job.pool_id not in state.members:
        state.pools.pop(job.pool_id, None)
    state.ended[job.uid] = EndedJob(
        job.job_id, job.uid, job.pool_id, job.spec.base_model, job.spec.tuning, expired, now
    )
