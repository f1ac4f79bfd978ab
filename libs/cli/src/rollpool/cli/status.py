"""`rollpool status`: what runs and what waits, as tables or as the API's messages in JSON."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import click
import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from rollpool import Revision
from rollpool.cli import text
from rollpool.client.pool_managers import PoolManagers, parse_addresses
from rollpool.client.resources import read_revision
from rollpool.common.credentials import Credentials
from rollpool.common.errors import RollpoolError
from rollpool.common.service import credential_flags, flag, pool_manager_flag
from rollpool.v1 import pool_pb2
from rollpool.v1.resources_pb2 import Job, Node, Pool, Replica, ReplicaMode, ReplicaState, Tuning

# Someone who asks for the status wants to hear of an outage, not to sit it out.
_PATIENCE_S = 5.0
_REVISIONS_SHOWN = 4
# Output that goes to a pipe is not folded to a terminal's width.
_PIPE_WIDTH = 240


@dataclass(frozen=True)
class Snapshot:
    pools: list[Pool]
    jobs: list[Job]
    nodes: list[Node] | None  # None for a trainer, who may not see them
    revisions: dict[str, list[Revision]]  # by job id

    def of_job(self, job_id: str) -> Snapshot:
        jobs = [job for job in self.jobs if job.job_id == job_id]
        pools = [pool for pool in self.pools if job_id in pool.job_ids]
        return Snapshot(pools, jobs, None, self.revisions)


@click.command("status")
@pool_manager_flag()
@flag("--json", "as_json", is_flag=True, help="Print JSON.")
@credential_flags
def command(pool_manager: str, credentials: Credentials, as_json: bool) -> None:
    """Show pools, replicas, revisions, jobs and backlog."""
    snapshot = asyncio.run(_look_once(pool_manager, credentials))
    if as_json:
        click.echo(json.dumps(to_json(snapshot), indent=2))
        return
    console = text.console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for part in render(snapshot):
        console.print(part)


async def _look_once(address: str, credentials: Credentials) -> Snapshot:
    pool_managers = PoolManagers(parse_addresses(address), credentials)
    try:
        return await take_snapshot(pool_managers)
    finally:
        await pool_managers.close()


async def take_snapshot(pool_managers: PoolManagers, patience_s: float = _PATIENCE_S) -> Snapshot:
    async def ask(method: str, **fields: str) -> Any:
        request = getattr(pool_pb2, f"{method}Request")(**fields)
        return await pool_managers.call(
            method, request, timeout_s=_PATIENCE_S, patience_s=patience_s
        )

    async def revisions(job: Job) -> list[Revision]:
        try:
            listed = await ask("ListRevisions", job_id=job.job_id, job_uid=job.uid)
        except RollpoolError as error:
            if error.code is not grpc.StatusCode.NOT_FOUND:
                raise
            return []  # it has ended since it was listed
        return [read_revision(revision) for revision in listed.revisions]

    async def nodes() -> list[Node] | None:
        try:
            return list((await ask("ListNodes")).nodes)
        except RollpoolError as error:
            if error.code is not grpc.StatusCode.PERMISSION_DENIED:
                raise
            return None

    jobs = list((await ask("ListJobs")).jobs)
    return Snapshot(
        list((await ask("ListPools")).pools),
        jobs,
        await nodes(),
        {job.job_id: await revisions(job) for job in jobs},
    )


def to_json(snapshot: Snapshot) -> dict[str, Any]:
    return {
        "pools": [_plain(pool) for pool in snapshot.pools],
        "jobs": [
            {**_plain(job), "revisions": [asdict(each) for each in snapshot.revisions[job.job_id]]}
            for job in snapshot.jobs
        ],
        "nodes": [_plain(node) for node in snapshot.nodes or ()],
    }


def _plain(message: Message) -> dict[str, Any]:
    """Protobuf's JSON, but with counts as numbers; it would give those of 64 bits as strings."""
    plain = MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.name not in plain or field.name.endswith("_time"):
            continue
        if field.type == field.TYPE_INT64:
            plain[field.name] = value
        elif isinstance(value, Message):
            plain[field.name] = _plain(value)
        elif field.message_type and isinstance(plain[field.name], list):
            plain[field.name] = [_plain(each) for each in value]
        elif field.message_type:
            plain[field.name] = dict(value)
    return plain


def render(snapshot: Snapshot) -> Iterator[RenderableType]:
    if snapshot.nodes == []:
        yield Text("No nodes: start `rollpool agent`.")
    elif snapshot.nodes:
        yield _table(("Node", "State", "Devices", "Replicas", "Labels"), map(_node, snapshot.nodes))
    if snapshot.nodes is not None:
        yield Text()
    if not snapshot.jobs:
        yield Text("No jobs.")
    else:
        rows = (_job(job, snapshot.revisions[job.job_id]) for job in snapshot.jobs)
        yield _table(("Job", "Tuning", "Pool", "Pending", "Revisions, newest last"), rows)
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
    tuning = _word(Tuning.Name(job.tuning))
    return job.job_id, tuning, job.pool_id, job.pending_requests, ", ".join(names)


def _pool(pool: Pool) -> Iterator[RenderableType]:
    backlog = pool.backlog
    title = f"Pool {pool.pool_id}: {pool.base_model}, {_word(Tuning.Name(pool.tuning))}"
    yield Text(text.printable(title), style="bold")
    line = (
        f"  {backlog.pending_requests} requests pending, the oldest for "
        f"{backlog.oldest_age_s:.0f} s; {backlog.running_sequences} sequences running; "
        f"{backlog.tokens_per_s:,.0f} tokens/s"
    )
    yield Text(line if backlog.reader else "  No dispatcher has reported on it")
    for reason, count in sorted(backlog.waiting_sequences.items()):
        yield Text(f"  {count} sequences wait for: {text.printable(reason)}")
    yield _table(
        ("Replica", "Node", "Mode", "State", "Weights", "Running", "Waiting", "KV"),
        (
            (
                _short_id(replica),
                f"{replica.node} {list(replica.devices)}" if replica.devices else replica.node,
                _word(ReplicaMode.Name(replica.mode)),
                _word(ReplicaState.Name(replica.state)),
                ", ".join(replica.revisions),
                replica.load.running_sequences,
                replica.load.waiting_sequences,
                f"{replica.load.kv_usage:.0%}",
            )
            for replica in pool.replicas
        ),
    )
    for replica in pool.replicas:
        if replica.reason:
            yield Text(text.printable(f"  {_short_id(replica)}: {replica.reason}"))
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


def _short_id(replica: Replica) -> str:
    """Under its pool's heading the rest of its id says nothing, and would not fit 80 columns."""
    return replica.replica_id.removeprefix(f"{replica.pool_id}-")


def _word(enum_name: str) -> str:
    return enum_name.rpartition("_")[2].lower()


def _table(headings: Iterable[str], rows: Iterable[tuple[object, ...]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(text.printable(str(cell))) for cell in row))
    return table
