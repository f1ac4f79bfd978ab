"""Words the accept script's verdict on a request for its caller."""

from __future__ import annotations

import grpc

from rollpool.common.errors import RollpoolError, invalid, not_found, unavailable
from rollpool.common.limits import Limits
from rollpool.dispatcher.cluster import KnownJob
from rollpool.dispatcher.store.keys import RequestRecord
from rollpool.dispatcher.store.requests import Candidate, Claim
from rollpool.v1.sampling_pb2 import Acceptance

_BACKLOG_RETRY_S = 1.0

_BACKLOG_LIMITS = {
    "requests": ("max_pending_requests", "pending requests", ""),
    "prompt_bytes": ("max_pending_prompt_bytes", "bytes of pending prompts", ""),
    "stored_bytes": (
        "max_stored_result_bytes",
        "bytes of results that nobody has released",
        ". Free those sent under your own request ids with job.release (ReleaseResults)",
    ),
}

Answer = Acceptance | RollpoolError


def answer(
    job: KnownJob,
    candidate: Candidate,
    verdict: RequestRecord | str | None,
    limits: Limits,
    usable_bytes: int,
) -> Answer:
    """`usable_bytes` is all the room that Redis has for jobs."""
    claim = candidate.claim
    if isinstance(verdict, RequestRecord):
        if verdict.fingerprint == candidate.fingerprint:
            return verdict.acceptance(claim.request_id)
        message = f"request {claim.request_id!r} exists with other content; use a new id"
        return RollpoolError(grpc.StatusCode.ALREADY_EXISTS, "REQUEST_CONFLICT", message)
    codes, job_id = grpc.StatusCode, job.view.job_id
    cause, _, delay_ms = (verdict or "").partition(":")
    if cause == "revision":
        return _missing_revision(job, claim)
    if cause == "abandoned":
        message = f"job {job_id!r} was resumed, and this request is of the run that was abandoned"
        return RollpoolError(codes.CANCELLED, "JOB_RESUMED", message)
    if cause == "resumes":
        if claim.resumes <= job.view.resumes:
            return being_restored(f"the last resume of job {job_id!r}")
        message = f"resumes is {claim.resumes}, but that of job {job_id!r} is {job.view.resumes}"
        return invalid(message, fields="resumes")
    if cause == "closed":
        message = f"rollout {claim.rollout_id!r} is closed and takes no new request"
        return RollpoolError(codes.FAILED_PRECONDITION, "ROLLOUT_CLOSED", message)
    if cause == "admission":
        message = f"job {job_id!r} has more work ahead than its share of the pool; try again later"
        return RollpoolError(
            codes.RESOURCE_EXHAUSTED, "ADMISSION_REFUSED", message, int(delay_ms) / 1000
        )
    if cause == "memory":
        return _no_room(job_id, claim.prompt_bytes + claim.reserve_bytes, usable_bytes)
    limit, what, remedy = _BACKLOG_LIMITS[cause]
    message = f"job {job_id!r} is at its limit of {getattr(limits, limit)} {what} (limits.{limit})"
    return RollpoolError(
        codes.RESOURCE_EXHAUSTED,
        "BACKLOG_FULL",
        message + remedy,
        _BACKLOG_RETRY_S,
        {"limit": limit},
    )


def _no_room(job_id: str, needed_bytes: int, usable_bytes: int) -> RollpoolError:
    code = grpc.StatusCode.RESOURCE_EXHAUSTED
    if 0 < usable_bytes < needed_bytes:
        return RollpoolError(
            code,
            "REDIS_FULL",
            f"the request and its result could take {needed_bytes} bytes, and Redis's maxmemory "
            f"leaves {usable_bytes} for all jobs. Lower n or max_tokens, or raise maxmemory",
        )
    return RollpoolError(
        code,
        "REDIS_FULL",
        f"Redis has no room under its maxmemory for {needed_bytes} more bytes of job {job_id!r}. "
        "Room comes back as requests finish and their results are freed, which under your own "
        "request ids takes job.release (ReleaseResults)",
        _BACKLOG_RETRY_S,
    )


def _missing_revision(job: KnownJob, claim: Claim) -> RollpoolError:
    name, revisions = claim.revision, job.view.revisions
    if any(r.name == name and claim.first_number in (-1, r.number) for r in revisions):
        return being_restored(f"revision {name!r}")
    newest = ", ".join(repr(revision.name) for revision in list(revisions)[-5:])
    return not_found(
        "REVISION_NOT_FOUND",
        f"job {job.view.job_id!r} has no revision {name!r}: it was never published, or has been "
        f"removed or rewound. The newest are {newest}",
    )


def being_restored(what: str) -> RollpoolError:
    return unavailable(
        "REDIS_UNAVAILABLE", f"Redis has lost {what}, which the pool-manager restores; try again"
    )
