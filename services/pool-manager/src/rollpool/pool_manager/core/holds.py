"""A trainer is told that it has its devices only when every engine on them is asleep or gone."""

from __future__ import annotations

import grpc

from rollpool.common.errors import RollpoolError
from rollpool.common.limits import check_id
from rollpool.pool_manager.core.records import Job
from rollpool.pool_manager.core.specs import check_seconds
from rollpool.pool_manager.core.state import State
from rollpool.v1 import resources_pb2 as pb

DEFAULT_HOLD_S = 60.0
# One for each rank of a trainer on the largest node.
MAX_HOLDS = 64
# Agents report every second, so a report this long after an order was made with it in hand.
ORDER_ARRIVES_S = 2.0


def acquire(state: State, job: Job, hold_id: str, hold_s: float, now: float) -> float:
    """Starts or renews a hold, and returns when it ends."""
    check_id("hold_id", hold_id, state.config.limits)
    check_seconds("hold_s", hold_s)
    if job.spec.colocate is None:
        raise RollpoolError(
            grpc.StatusCode.FAILED_PRECONDITION,
            "NOT_COLOCATED",
            f"Job {job.job_id!r} shares no devices with its trainer; create it with colocate",
        )
    if hold_id not in job.holds and len(job.holds) >= MAX_HOLDS:
        raise RollpoolError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            "TOO_MANY_HOLDS",
            f"Job {job.job_id!r} has {MAX_HOLDS} holds, which is the limit; release one",
        )
    job.holds[hold_id] = hold_s
    state.hold_ends[job.uid, hold_id] = now + hold_s
    return now + hold_s


def release(state: State, job: Job, hold_id: str) -> None:
    job.holds.pop(hold_id, None)
    state.hold_ends.pop((job.uid, hold_id), None)


def expire(state: State, now: float) -> None:
    for job in state.jobs.values():
        for hold_id in list(job.holds):
            if state.hold_ends[job.uid, hold_id] <= now:
                release(state, job, hold_id)


def order_sleep(state: State, now: float) -> None:
    held = {job.pool_id for job in state.jobs.values() if job.holds}
    for pool, replica in state.placed():
        observed = state.observed_of(replica)
        asleep = replica.colocated and pool.pool_id in held
        if observed.asleep and not asleep:
            observed.trust_sleep_at = float("inf")
        elif asleep and not observed.asleep and observed.trust_sleep_at:
            observed.trust_sleep_at = now + ORDER_ARRIVES_S
        observed.asleep = asleep


def waiting_for(state: State, job: Job) -> str:
    """What still uses the held devices; empty once they are the trainer's."""
    colocate = job.spec.colocate
    agent = state.agents.get(colocate.node) if colocate else None
    if colocate is None or agent is None or not agent.alive:
        return ""
    if not agent.agent_id:
        return f"node {colocate.node} to report"
    ours = [r for r in state.pools[job.pool_id].replicas if r.colocated and r.node]
    for replica in ours:
        report = state.report_of(replica)
        trusted = agent.heard_at >= state.observed_of(replica).trust_sleep_at
        if report is None or report.replica.state != pb.REPLICA_STATE_ASLEEP or not trusted:
            doing = ""
            if report:
                name = pb.ReplicaState.Name(report.replica.state).removeprefix("REPLICA_STATE_")
                doing = f" (it is {name.lower()}, with {report.running_attempts} attempts)"
            return f"replica {replica.replica_id} to fall asleep{doing}"
    sleeping = {replica.replica_id for replica in ours}
    for replica_id, report in agent.reports.items():
        if replica_id not in sleeping and set(report.replica.devices) & set(colocate.devices):
            return f"replica {replica_id} to stop"
    return ""
