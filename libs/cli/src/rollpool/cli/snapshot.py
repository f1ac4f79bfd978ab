"""What the operator's commands ask the pool-manager, and its form as JSON."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from rollpool import Revision
from rollpool.client.pool_managers import PoolManagers, parse_addresses
from rollpool.client.resources import read_revision
from rollpool.common.credentials import Credentials
from rollpool.common.errors import RollpoolError
from rollpool.v1 import pool_pb2
from rollpool.v1.resources_pb2 import ForeignWeights, Job, Node, Pool

if TYPE_CHECKING:
    from rollpool.v1.pool_pb2_grpc import PoolServiceAsyncStub

# Someone who asks for the status wants to hear of an outage, not to sit it out.
_PATIENCE_S = 5.0
# A trainer may not ask. A pool-manager that is older than the command does not know the call.
_NOT_OFFERED = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNIMPLEMENTED)

T = TypeVar("T")


@dataclass(frozen=True)
class StatusSnapshot:
    pools: list[Pool]
    jobs: list[Job]
    nodes: list[Node] | None  # None for a trainer, who may not see them
    revisions: dict[str, list[Revision]]  # by job id
    foreign_weights: list[ForeignWeights] = field(default_factory=list)
    store_error: str = ""  # why those could not be listed

    def of_job(self, job_id: str) -> StatusSnapshot:
        jobs = [job for job in self.jobs if job.job_id == job_id]
        pools = [pool for pool in self.pools if job_id in pool.job_ids]
        return StatusSnapshot(pools, jobs, None, self.revisions)


def connected(
    address: str, credentials: Credentials, work: Callable[[PoolManagers], Awaitable[T]]
) -> T:
    async def run() -> T:
        pool_managers = PoolManagers(parse_addresses(address), credentials)
        try:
            return await work(pool_managers)
        finally:
            await pool_managers.close()

    return asyncio.run(run())


def hurried(pool_managers: PoolManagers, patience_s: float = _PATIENCE_S) -> PoolServiceAsyncStub:
    return pool_managers.stub(timeout_s=_PATIENCE_S, patience_s=patience_s)


async def take_snapshot(
    pool_managers: PoolManagers, patience_s: float = _PATIENCE_S
) -> StatusSnapshot:
    stub = hurried(pool_managers, patience_s)

    async def revisions(job: Job) -> list[Revision]:
        try:
            return await _revisions(stub, job)
        except RollpoolError as error:
            if error.code is not grpc.StatusCode.NOT_FOUND:
                raise
            return []  # it has ended since it was listed

    async def nodes() -> list[Node] | None:
        try:
            return list((await stub.ListNodes(pool_pb2.ListNodesRequest())).nodes)
        except RollpoolError as error:
            if error.code not in _NOT_OFFERED:
                raise
            return None

    async def store() -> tuple[list[ForeignWeights], str]:
        """A store that fails or hangs must not hide the rest."""
        try:
            request = pool_pb2.ListForeignWeightsRequest()
            return list((await hurried(pool_managers, 0).ListForeignWeights(request)).weights), ""
        except RollpoolError as error:
            return [], "" if error.code in _NOT_OFFERED else error.message

    jobs = list((await stub.ListJobs(pool_pb2.ListJobsRequest())).jobs)
    return StatusSnapshot(
        list((await stub.ListPools(pool_pb2.ListPoolsRequest())).pools),
        jobs,
        await nodes(),
        {job.job_id: await revisions(job) for job in jobs},
        *await store(),
    )


async def take_job_snapshot(pool_managers: PoolManagers, job_id: str) -> StatusSnapshot:
    """One job and its pool. It raises if there is no such job, and says what became of it."""
    stub = hurried(pool_managers)
    job = (await stub.GetJob(pool_pb2.GetJobRequest(job_id=job_id))).job
    revisions = await _revisions(stub, job)
    pool = (await stub.GetPool(pool_pb2.GetPoolRequest(pool_id=job.pool_id))).pool
    return StatusSnapshot([pool], [job], None, {job_id: revisions})


async def _revisions(stub: PoolServiceAsyncStub, job: Job) -> list[Revision]:
    request = pool_pb2.ListRevisionsRequest(job_id=job.job_id, job_uid=job.uid)
    listed = await stub.ListRevisions(request)
    return [read_revision(revision) for revision in listed.revisions]


def to_json(snapshot: StatusSnapshot) -> dict[str, Any]:
    return {
        "pools": [to_plain(pool) for pool in snapshot.pools],
        "jobs": [
            {
                **to_plain(job),
                "revisions": [asdict(each) for each in snapshot.revisions[job.job_id]],
            }
            for job in snapshot.jobs
        ],
        "nodes": [to_plain(node) for node in snapshot.nodes or ()],
        "foreign_weights": [to_plain(each) for each in snapshot.foreign_weights],
    }


def to_plain(message: Message) -> dict[str, Any]:
    """Protobuf's JSON, but with counts as numbers; it would give those of 64 bits as strings."""
    plain = MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    for part in message.DESCRIPTOR.fields:
        value = getattr(message, part.name)
        if part.name not in plain or part.name.endswith("_time"):
            continue
        if part.type == part.TYPE_INT64:
            plain[part.name] = value
        elif isinstance(value, Message):
            plain[part.name] = to_plain(value)
        elif part.message_type and isinstance(plain[part.name], list):
            plain[part.name] = [to_plain(each) for each in value]
        elif part.message_type:
            plain[part.name] = dict(value)
    return plain
