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
# A job remembers where its last 4,096 retired names stood, in pages that are stored one by one.
PAGE_NAMES = 16
MAX_PAGES = 256
# A call is repeated within seconds, so few other resumes can come between.
MAX_RESUME_IDS = 4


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


def check_run(job: Job, resumes: int) -> None:
    """A trainer that was given up for dead may live on, and its weights are not the new run's."""
    if resumes < job.resumes:
        raise RollpoolError(
            grpc.StatusCode.CANCELLED,
            "JOB_RESUMED",
            f"Job {job.job_id!r} was resumed by another trainer, and these weights are of the run "
            "that was abandoned",
        )


def check_publishable(job: Job, name: str, limits: Limits) -> None:
    check_id("revision", name, limits)
    if name == BASE_REVISION:
        raise invalid(f"revision {BASE_REVISION!r} is the base model; choose another name")
    if not named(job, name):
        _check_room(job, len(job.revisions))


def publish(job: Job, revision: Revision, rewinds_at_start: int) -> Revision:
    """Numbers `revision` and makes it the newest, unless its name is known."""
    if known := named(job, revision.name):
        if known.digest != revision.digest:
            raise RollpoolError(
                grpc.StatusCode.ALREADY_EXISTS,
                "REVISION_CONFLICT",
                f"Job {job.job_id!r} has a revision {known.name!r} with other weights; choose "
                "another name, or resume from this one to replace it and all that came after",
            )
        return keep(job, known) if revision.keep else known
    if job.rewinds != rewinds_at_start:
        raise RollpoolError(
            grpc.StatusCode.ABORTED,
            "JOB_REWOUND",
            f"Job {job.job_id!r} was rewound while {revision.name!r} was being published",
        )
    newest = job.revisions[-1]
    skipped = newest.skipped_numbers + job.last_number - newest.number
    return _append(job, replace(revision, skipped_numbers=skipped))


def publish_warnings(job: Job, revision: Revision) -> list[str]:
    """A repeated publish succeeds, but its caller may believe that it went back to that name."""
    newest = job.revisions[-1]
    if revision.number == newest.number:
        return []
    return [
        f"Job {job.job_id!r} already had {revision.name!r}, so its newest revision is still "
        f"{newest.name!r}, and requests that name no revision sample from that. To go on from "
        f"{revision.name!r}, call resume"
    ]


def keep(job: Job, revision: Revision) -> Revision:
    kept = job.revisions[job.revisions.index(revision)] = replace(revision, keep=True)
    return kept


def rewind(job: Job, revision: Revision) -> None:
    """Later revisions go even if they are pinned; the reader then ends their requests.

    A rewind to the newest counts too, since the count is what aborts a publish in progress.
    """
    job.revisions = [each for each in job.revisions if each.number <= revision.number]
    _drop_retired(job, after=revision.number)
    job.rewinds += 1


def resume(job: Job, revision: Revision, resume_id: str = "") -> list[str]:
    """Makes `revision` the newest, drops what came after its name, and returns any warnings.

    Nothing says what came after a name that the job does not remember. Then all that is not kept
    goes, and what is kept stays, because that may be the only copy of those weights.
    """
    known = named(job, revision.name)
    same = known is not None and known.digest == revision.digest
    place = known.number if known else _retired_number(job, revision.name)
    if place is None:
        before = [each for each in job.revisions if each.keep or each.number == 0]
    else:
        before = [each for each in job.revisions if each.number < place]
    _check_room(job, len(before))

    if place is None:
        forget(job, {each.number for each in job.revisions} - {each.number for each in before})
    else:
        _drop_retired(job, after=place)
    job.revisions = list(before)
    kept = revision.keep or (known is not None and known.keep)
    if known and same:
        job.revisions.append(replace(known, keep=kept))
    else:
        # It stands where its name stood. If that is forgotten, what came before only seems older.
        skipped = (known or before[-1]).skipped_numbers
        if place is not None:
            skipped += job.last_number + 1 - place
        _append(job, replace(revision, keep=kept, skipped_numbers=skipped))
    job.rewinds += 1
    job.resumes += 1
    if resume_id:
        job.resume_ids = (*job.resume_ids, resume_id)[-MAX_RESUME_IDS:]
    if place is not None or len(before) == 1:
        return []
    return [
        f"Job {job.job_id!r} does not remember {revision.name!r}, so all its kept revisions stay, "
        f"up to {before[-1].name!r}. Delete any that the abandoned run published after it"
    ]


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
    """Retires revisions that nothing can pin. Their names still tell a resume what came later."""
    for each in job.revisions:
        if each.number in numbers:
            job.retired.setdefault(each.number // PAGE_NAMES, {})[each.name] = each.number
    while len(job.retired) > MAX_PAGES:
        del job.retired[min(job.retired)]
    job.revisions = [each for each in job.revisions if each.number not in numbers]


def catalog(job: Job) -> dict[str, str]:
    """The pool-manager's fields of the job's catalog."""
    fields = {"latest": str(job.revisions[-1].number)}
    if job.rewinds:
        fields["rewinds"] = str(job.rewinds)
    if job.resumes:
        fields["resumes"] = str(job.resumes)
    for revision in job.revisions:
        fields[f"name:{revision.name}"] = str(revision.number)
        fields[f"number:{revision.number}"] = revision.name
    return fields


def _check_room(job: Job, count: int) -> None:
    if count >= MAX_REVISIONS:
        raise RollpoolError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            "TOO_MANY_REVISIONS",
            f"Job {job.job_id!r} has {MAX_REVISIONS} revisions, which is the limit; delete some",
        )


def _append(job: Job, revision: Revision) -> Revision:
    job.last_number += 1
    job.revisions.append(replace(revision, number=job.last_number))
    return job.revisions[-1]


def _retired_number(job: Job, name: str) -> int | None:
    """A name that was used more than once stands where it was used last."""
    return max((page[name] for page in job.retired.values() if name in page), default=None)


def _drop_retired(job: Job, after: int) -> None:
    pages = (
        (index, {name: number for name, number in page.items() if number <= after})
        for index, page in job.retired.items()
    )
    job.retired = {index: page for index, page in pages if page}
