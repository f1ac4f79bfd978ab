"""`rollpool status`: what runs and what waits, as tables or as the API's messages in JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial

import click
from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from rollpool import Revision
from rollpool.cli import text
from rollpool.cli.snapshot import (
    StatusSnapshot,
    connected,
    take_job_snapshot,
    take_snapshot,
    to_json,
)
from rollpool.common.credentials import Credentials
from rollpool.common.service import credential_flags, flag, pool_manager_flag
from rollpool.v1.resources_pb2 import Job, Node, Pool, Replica, ReplicaMode, ReplicaState, Tuning

_REVISIONS_SHOWN = 4
# Past this share of its core, a reader keeps replicas waiting for work.
_FULL_CPU_SHARE = 0.85


@click.command("status")
@pool_manager_flag()
@flag("--job", metavar="ID", help="Show only this job and its pool.")
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
@credential_flags
def command(pool_manager: str, credentials: Credentials, job: str | None, as_json: bool) -> None:
    """Show pools, replicas, revisions, jobs and backlog."""
    if job is None:
        snapshot = connected(pool_manager, credentials, take_snapshot)
    else:
        snapshot = connected(pool_manager, credentials, partial(take_job_snapshot, job_id=job))
    if as_json:
        click.echo(json.dumps(to_json(snapshot), indent=2))
    else:
        text.show(*render(snapshot))


def render(snapshot: StatusSnapshot) -> Iterator[RenderableType]:
    if snapshot.store_error:
        yield Text(f"The weights store cannot be listed: {text.printable(snapshot.store_error)}\n")
    if foreign := snapshot.foreign_weights:
        size = decimal(sum(each.size_bytes for each in foreign))
        yield Text(
            f"The weights store has {len(foreign)} folders ({size}) of another Redis, or of this "
            "one before it lost data. They are never deleted; see `rollpool store list`.\n"
        )
    if snapshot.nodes == []:
        yield Text("No nodes: start `rollpool agent`.")
    elif snapshot.nodes:
        yield text.table(
            ("Node", "State", "Devices", "Replicas", "Labels"), map(_node, snapshot.nodes)
        )
    if snapshot.nodes is not None:
        yield Text()
    if not snapshot.jobs:
        yield Text("No jobs.")
    else:
        rows = (_job(job, snapshot.revisions[job.job_id]) for job in snapshot.jobs)
        yield text.table(("Job", "Tuning", "Pool", "Pending", "Revisions, newest last"), rows)
    for pool in snapshot.pools:
        yield Text()
        yield from _pool(pool)


def _node(node: Node) -> tuple[object, ...]:
    state = "silent" if not node.alive else "drained" if node.drained else "alive"
    products = [device.product for device in node.devices]
    devices = ", ".join(f"{products.count(each)} {each}" for each in dict.fromkeys(products))
    labels = ", ".join(f"{key}={value}" for key, value in sorted(node.labels.items()))
    return node.name, state, devices, len(node.replica_ids), labels


def _job(job: Job, revisions: list[Revision]) -> tuple[object, ...]:
    names = [revision.name for revision in revisions[-_REVISIONS_SHOWN:]]
    if older := len(revisions) - len(names):
        names.insert(0, f"({older} older)")
    tuning = text.enum_word(Tuning.Name(job.tuning))
    return job.job_id, tuning, job.pool_id, job.pending_requests, ", ".join(names)


def _pool(pool: Pool) -> Iterator[RenderableType]:
    backlog = pool.backlog
    title = f"Pool {pool.pool_id}: {pool.base_model}, {text.enum_word(Tuning.Name(pool.tuning))}"
    yield Text(text.printable(title), style="bold")
    line = (
        f"  {backlog.pending_requests} requests pending, the oldest for "
        f"{backlog.oldest_age_s:.0f} s; {backlog.running_sequences} sequences running; "
        f"{backlog.tokens_per_s:,.0f} tokens/s"
    )
    yield Text(line if backlog.reader else "  No dispatcher has reported on it")
    if backlog.reader_cpu_share >= _FULL_CPU_SHARE:
        yield Text(
            f"  Its reader cannot feed it: dispatcher {text.printable(backlog.reader)} is using "
            f"{backlog.reader_cpu_share:.0%} of its one core.\n"
            "    Add dispatchers to take its clients and its other pools, or use fewer replicas."
        )
    if backlog.resident_conversations or backlog.waiting_conversations:
        yield Text(
            f"  {backlog.resident_conversations} conversations are resident, and "
            f"{backlog.waiting_conversations} wait for room"
        )
    for reason, count in sorted(backlog.waiting_sequences.items()):
        yield Text(f"  {count} sequences wait for: {text.printable(reason)}")
    yield text.table(
        ("Replica", "Node", "Mode", "State", "Weights", "Running", "Waiting", "KV", "Hits"),
        (
            (
                _short_id(replica),
                f"{replica.node} {list(replica.devices)}" if replica.devices else replica.node,
                text.enum_word(ReplicaMode.Name(replica.mode)),
                text.enum_word(ReplicaState.Name(replica.state)),
                ", ".join(replica.revisions),
                replica.load.running_sequences,
                replica.load.waiting_sequences,
                f"{replica.load.kv_usage:.0%}",
                _cache_hits(replica),
            )
            for replica in pool.replicas
        ),
    )
    for replica in pool.replicas:
        if replica.reason:
            yield Text(text.printable(f"  {_short_id(replica)}: {replica.reason}"))
        if why := text.printable(replica.restart_reason):
            yield Text(f"  {_short_id(replica)} restarts its engine for each revision: {why}")
    for each in pool.admission:
        known = each.HasField("capacity_tokens_per_s")
        capacity = f"{each.capacity_tokens_per_s:,.0f} tokens/s" if known else "unknown"
        partition = f" in partition {text.printable(each.partition)}" if each.partition else ""
        refused = "would have refused" if each.mode == "shadow" else "refused"
        yield Text(
            f"  Admission{partition} ({each.mode}): capacity {capacity}, horizon "
            f"{each.horizon_s:.0f} s, {each.outstanding_tokens:,.0f} tokens outstanding\n"
            f"    admitted {each.admitted_requests}, {refused} {each.refused_requests}; "
            f"mean length predicted {each.mean_predicted_tokens:,.0f}, observed "
            f"{each.mean_observed_tokens:,.0f}, error {each.mean_error_tokens:,.0f}"
        )


def _cache_hits(replica: Replica) -> str:
    load = replica.load
    return (
        f"{load.cache_hit_tokens / load.cache_query_tokens:.0%}" if load.cache_query_tokens else ""
    )


def _short_id(replica: Replica) -> str:
    """Under its pool's heading the rest of its id says nothing, and would not fit 80 columns."""
    return replica.replica_id.removeprefix(f"{replica.pool_id}-")
