"""A name means the same weights for as long as it exists, and a number is never used again."""

from __future__ import annotations

from collections.abc import Collection

import grpc
from msgspec.structs import replace

from rollpool.common.errors import RollpoolError, invalid, not_found
from rollpool.common.limits import BASE_REVISION, Limits, check_id
from rollpool.pool_manager.core.records import Job, Revision
from rollpool.pool_manager.core.specs import MAX_KEEP_REVISIONS

# Room for the most that keep_revisions allows, and as many again that are kept or pinned.
MAX_REVISIONS = 2 * MAX_KEEP_REVISIONS


def named(job: Job, name: str) -> Revision | None:
    return next((revision for revision in job.revisions if revision.name == name), None)


def find(job: Job, name: str, limits: Limits) -> Revision:
    check_id("revision", name, limits)
    if revision := named(job, name):
        return revision
    raise not_found(
        "REVISION_NOT_FOUND",
        f"Job {job.job_id!r} has no revision {name!r}; its newest is {job.revisions[-1].name!r}. "
        f"It keeps the newest {job.spec.keep_revisions}, and any published with keep",
    )


def check_publishable(job: Job, name: str, limits: Limits) -> None:
    check_id("revision", name, limits)
    if name == BASE_REVISION:
        raise invalid(f"revision {BASE_REVISION!r} is the base model; choose another name")
    if len(job.revisions) >= MAX_REVISIONS and not named(job, name):
        raise RollpoolError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            "TOO_MANY_REVISIONS",
            f"Job {job.job_id!r} has {MAX_REVISIONS} revisions, which is the limit; delete some",
        )


def publish(job: Job, revision: Revision, rewinds_at_start: int) -> Revision:
    """Numbers `revision` and makes it the newest, unless its name is known."""
    if known := named(job, revision.name):
        if known.digest != revision.digest:
            raise RollpoolError(
                grpc.StatusCode.ALREADY_EXISTS,
                "REVISION_CONFLICT",
                f"Job {job.job_id!r} has a revision {known.name!r} with other weights; choose "
                "another name, or rewind to before it",
            )
        return known
    if job.rewinds != rewinds_at_start:
        raise RollpoolError(
            grpc.StatusCode.ABORTED,
            "JOB_REWOUND",
            f"Job {job.job_id!r} was rewound while {revision.name!r} was being published",
        )
    job.last_number += 1
    job.revisions.append(replace(revision, number=job.last_number))
    return job.revisions[-1]


def rewind(job: Job, revision: Revision) -> None:
    """Later revisions go even if they are pinned; the reader then ends their requests.

    A rewind to the newest counts too, since the count is what aborts a publish in progress.
    """
    job.revisions = [each for each in job.revisions if each.number <= revision.number]
    job.rewinds += 1


def surplus(job: Job) -> list[Revision]:
    """What should go as soon as no request pins it."""
    return [each for each in job.revisions[1 : -job.spec.keep_revisions] if not each.keep]


def check_deletable(job: Job, revision: Revision) -> None:
    if revision.number == 0:
        raise in_use(job, revision, "it is the base model")
    if revision is job.revisions[-1]:
        raise in_use(job, revision, "it is the newest; publish another or rewind first")


def in_use(job: Job, revision: Revision, cause: str) -> RollpoolError:
    return RollpoolError(
        grpc.StatusCode.FAILED_PRECONDITION,
        "REVISION_IN_USE",
        f"Revision {revision.name!r} of job {job.job_id!r} cannot be deleted: {cause}",
    )


def forget(job: Job, numbers: Collection[int]) -> None:
    """Call it only for revisions that have left the catalog, so that nothing can pin them."""
    job.revisions = [each for each in job.revisions if each.number not in numbers]


def catalog(job: Job) -> dict[str, str]:
    """The pool-manager's fields of the job's catalog."""
    fields = {"latest": str(job.revisions[-1].number)}
    if job.rewinds:
        fields["rewinds"] = str(job.rewinds)
    for revision in job.revisions:
        fields[f"name:{revision.name}"] = str(revision.number)
        fields[f"number:{revision.number}"] = revision.name
    return fields
