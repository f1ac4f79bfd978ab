"""`rollpool timeline`: records a job's pool at work. However it ends, what it saw is drawn."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from rollpool.cli.drawing import draw
from rollpool.cli.recording import Recording
from rollpool.cli.snapshot import connected
from rollpool.client.pool_managers import PoolManagers
from rollpool.common.credentials import Credentials
from rollpool.common.errors import invalid
from rollpool.common.service import credential_flags, flag, pool_manager_flag
from rollpool.v1 import pool_pb2

# Agents read each engine every 0.5 s, at its own moment, and report a change of state at once.
_READ_EVERY_S = 0.1
# A longer outage ends the recording, since the picture would pass the gap off as the last reading.
_PATIENCE_S = 3.0


@click.command("timeline")
@click.argument("job")
@flag(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    default="timeline.svg",
    help="The SVG file to write.",
)
@flag("--steps", type=click.IntRange(min=1), default=1, help="How many spells of work to record.")
@flag(
    "--publishes",
    type=click.IntRange(min=1),
    help="Record until the job has published this many times, instead of counting spells.",
)
@flag("--seconds", type=float, help="Stop this long after the work began, at the latest.")
@pool_manager_flag()
@credential_flags
def command(
    job: str,
    output: Path,
    steps: int,
    publishes: int | None,
    seconds: float | None,
    pool_manager: str,
    credentials: Credentials,
) -> None:
    """Wait until JOB's pool has work, record until it has none, and draw it. Ctrl-C draws early."""
    if seconds is not None and not seconds > 0:
        raise invalid(f"--seconds is {seconds}; it must be above 0")
    if publishes and steps != 1:
        raise invalid("pass --steps or --publishes, not both")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise invalid(f"--output: {output.parent} is not a folder that can be written to")
    recording = Recording(job)

    def is_done(recorded_s: float) -> bool:
        counted = recording.published >= publishes if publishes else recording.ended_steps >= steps
        return counted or recorded_s >= (seconds or math.inf)

    try:
        with contextlib.suppress(KeyboardInterrupt):
            connected(pool_manager, credentials, partial(_record, recording, is_done))
    finally:
        if drawable := len(recording.shown()) > 1:
            output.write_text(draw(recording), encoding="utf-8")
            click.echo(f"Wrote {output}")
    if not drawable:
        raise click.ClickException("the pool had no work, so there is nothing to draw")


async def _record(
    recording: Recording, is_done: Callable[[float], bool], pool_managers: PoolManagers
) -> None:
    stub = pool_managers.stub(timeout_s=_PATIENCE_S, patience_s=_PATIENCE_S)
    asking = pool_pb2.GetJobRequest(job_id=recording.job_id)
    job = (await stub.GetJob(asking)).job
    get_pool = pool_pb2.GetPoolRequest(pool_id=job.pool_id)
    list_revisions = pool_pb2.ListRevisionsRequest(job_id=job.job_id, job_uid=job.uid)
    click.echo(f"Watching pool {job.pool_id}. Ctrl-C stops and draws.", err=True)
    while True:
        pool = (await stub.GetPool(get_pool)).pool
        listed = await stub.ListRevisions(list_revisions)
        now_s = time.monotonic()
        recording.add(now_s, pool, [revision.name for revision in listed.revisions])
        recorded_s = now_s - recording.frames[0].at_s if recording.frames else 0.0
        if is_done(recorded_s):
            return
        await asyncio.sleep(_READ_EVERY_S)
