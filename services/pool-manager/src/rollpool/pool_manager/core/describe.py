"""The public resources, from the records and the latest reports."""

from __future__ import annotations

from google.protobuf.timestamp_pb2 import Timestamp

from rollpool.common.limits import BASE_REVISION
from rollpool.pool_manager.core import dispatchers, pods
from rollpool.pool_manager.core.pools import SERVING
from rollpool.pool_manager.core.records import Job, Node, Pool, Replica, Revision
from rollpool.pool_manager.core.state import State
from rollpool.v1 import resources_pb2 as pb


def timestamp(seconds: float) -> Timestamp:
    return Timestamp(seconds=int(seconds), nanos=int(seconds % 1 * 1e6) * 1000)


def job(state: State, job: Job) -> pb.Job:
    spec, colocate = job.spec, job.spec.colocate
    plain, prefill, decode = spec.replicas
    return pb.Job(
        job_id=job.job_id,
        uid=job.uid,
        base_model=spec.base_model,
        tuning=spec.tuning,
        pool_id=job.pool_id,
        sampler_replicas=plain,
        prefill_replicas=prefill,
        decode_replicas=decode,
        gpus_per_replica=spec.gpus_per_replica,
        max_context=spec.max_context,
        max_lora_rank=spec.max_lora_rank or state.pools[job.pool_id].max_lora_rank,
        logprobs=spec.logprobs,
        colocate=pb.Colocation(node=colocate.node, devices=colocate.devices) if colocate else None,
        keep_revisions=spec.keep_revisions,
        latest_revision=job.revisions[-1].name,
        create_time=timestamp(job.created_at),
        expire_time=timestamp(state.lease_ends[job.uid]),
        lease_s=spec.lease_s,
        rewinds=job.rewinds,
        resumes=job.resumes,
        owner=job.owner,
        mix_gpu_products=spec.mix_gpu_products,
        routed_experts=spec.routed_experts,
        pending_requests=dispatchers.activity(state, job.pool_id).pending_requests.get(job.uid, 0),
    )


def revision(revision: Revision) -> pb.Revision:
    return pb.Revision(
        name=revision.name,
        number=revision.number,
        digest=revision.digest,
        size_bytes=revision.size_bytes,
        keep=revision.keep,
        create_time=timestamp(revision.created_at),
        sent_bytes=revision.sent_bytes,
        difference_bytes=revision.difference_bytes,
        send_s=revision.send_s,
        store_s=revision.store_s,
        skipped_numbers=revision.skipped_numbers,
    )


def pool(state: State, pool: Pool, jobs: list[Job]) -> pb.Pool:
    """Of its jobs only `jobs` are shown, with their revisions."""
    names = {"": [BASE_REVISION]}
    for each in jobs:
        for published in each.revisions[1:]:
            names.setdefault(published.digest, []).append(f"{each.job_id}/{published.name}")
    activity = dispatchers.activity(state, pool.pool_id)
    return pb.Pool(
        pool_id=pool.pool_id,
        base_model=pool.base_model,
        base_commit=pool.model.commit if pool.model else "",
        tuning=pool.tuning,
        job_ids=sorted(each.job_id for each in jobs),
        replicas=(_replica(state, pool, replica, names) for replica in pool.replicas),
        logprobs_mode=pool.logprobs,
        max_context=pool.max_context,
        vocab_size=pool.vocab_size,
        gpu_product=pool.gpu_product,
        backlog=activity.backlog if activity.HasField("backlog") else None,
        admission=activity.admission,
        start_error=pool.start_error,
    )


def node(state: State, node: Node) -> pb.Node:
    """A replica is listed until its processes are gone, so an empty node is safe to turn off."""
    agent = state.agents[node.name]
    placed = {replica.replica_id for _, replica in state.placed() if replica.node == node.name}
    return pb.Node(
        name=node.name,
        address=node.address,
        labels=node.labels,
        devices=(
            pb.Device(index=each.index, product=each.product, memory_bytes=each.memory_bytes)
            for each in node.devices
        ),
        alive=agent.alive,
        drained=node.drained,
        replica_ids=sorted(placed.union(agent.reports if agent.alive else ())),
    )


def condition(state: State, replica: Replica) -> tuple[pb.ReplicaState.ValueType, str]:
    """A replica's state and the reason for it."""
    if not replica.node and replica.pod_product is not None and state.kubernetes:
        return pods.condition(state.kubernetes, replica)
    if not replica.node:
        return pb.REPLICA_STATE_PENDING, state.pending_reasons.get(replica.replica_id, "")
    report = state.report_of(replica)
    if report is None:
        return pb.REPLICA_STATE_STARTING, f"node {replica.node} has not reported it yet"
    ordered_off = replica.draining or state.observed_of(replica).asleep
    if ordered_off and report.replica.state in SERVING:
        grown = "a job needs engines with a higher rank or a longer context"
        return pb.REPLICA_STATE_DRAINING, grown if replica.outgrown else ""
    return report.replica.state, report.replica.reason


def _replica(state: State, pool: Pool, replica: Replica, names: dict[str, list[str]]) -> pb.Replica:
    replica_state, reason = condition(state, replica)
    if pool.start_error and replica.node:
        replica_state, reason = (
            pb.REPLICA_STATE_FAILED,
            f"the pool cannot start: {pool.start_error}",
        )
    result = pb.Replica(
        replica_id=replica.replica_id,
        pool_id=pool.pool_id,
        node=replica.node,
        devices=replica.devices,
        mode=replica.mode,
        state=replica_state,
        reason=reason,
        engine_url=replica.engine_url,
        labels=state.nodes[replica.node].labels if replica.node else None,
    )
    if report := state.report_of(replica):
        result.engine = report.replica.engine
        result.restart_reason = report.replica.restart_reason
        result.engine_url = report.replica.engine_url or replica.engine_url
        if report.replica.HasField("load"):
            result.load.CopyFrom(report.replica.load)
        for digest in report.digests:  # weights whose revision is gone have no name
            result.revisions.extend(names.get(digest, ()))
    return result
