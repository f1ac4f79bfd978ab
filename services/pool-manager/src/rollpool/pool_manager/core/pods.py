"""A replica that fits on no node agent gets a pod, and a pod lasts no longer than its replica.

A pod has its replica's name, and its agent registers as a node of that name. From then on the
replica is placed like any other. Until a pool's GPU product is known, it has only one pod.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from rollpool.pool_manager.core.pools import engine_args
from rollpool.pool_manager.core.records import Node, Pool, Replica
from rollpool.pool_manager.core.state import Kubernetes, Pod, State
from rollpool.v1 import resources_pb2 as pb

# On a pod, and on the node that its agent registers.
REPLICA_LABEL = "rollpool/replica"
# The product of a Kubernetes node that has no label for it.
UNLABELLED = "unlabelled"
# A kubelet that refuses pods does so at once, and would otherwise be sent them in a tight loop.
ENDED_KEPT_S = 10.0


@dataclass(frozen=True)
class Order:
    """A pod to create."""

    name: str
    pool_id: str
    gpus: int
    product: str  # empty for any


@dataclass(frozen=True)
class Orders:
    create: list[Order] = field(default_factory=list)
    delete: list[str] = field(default_factory=list)


def product_label(product: str) -> str:
    """NVML's name for a GPU, spelt as NVIDIA's feature discovery labels a node."""
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", product).split())[:63].strip("-_.")


def is_pod(node: Node) -> bool:
    return REPLICA_LABEL in node.labels


def follow(state: State, now: float) -> None:
    """Brings the replicas that have pods in line with those pods."""
    cluster = state.kubernetes
    if cluster is None:
        for pool in state.pools.values():
            pool.replicas = [r for r in pool.replicas if r.node or r.pod_product is None]
    elif (pods := cluster.pods) is not None:
        ended = (name for name, pod in pods.items() if pod.ended)
        cluster.ended_at = {name: cluster.ended_at.get(name, now) for name in ended}
        for pool in state.pools.values():
            owners = [replica for replica in pool.replicas if replica.pod_product is not None]
            for replica in owners:
                if replica.replica_id in pods:
                    _learn_product(state, pool, pods[replica.replica_id])
            for replica in owners:
                pod = pods.get(replica.replica_id)
                if replica.node:
                    _follow_placed(state, replica, pod)
                elif _is_useless(state, cluster, pool, replica, pod, now):
                    replica.draining = True
                elif pod:
                    _place_if_registered(state, pool, replica, pod)
    placed = {replica.node for _, replica in state.placed()}
    for name, node in list(state.nodes.items()):
        agent = state.agents[name]
        if is_pod(node) and name not in placed and (agent.stream is None or not agent.alive):
            del state.nodes[name], state.agents[name]


def ask(state: State, pool: Pool, replica: Replica) -> str:
    """Gives a pending replica a pod. Returns why it must wait for one instead, or nothing."""
    pin = _pin(state, pool)
    if not pin and not _mixes(state, pool):
        for other in pool.replicas:
            if other.pod_product is not None and not other.node:
                return (
                    f"it waits for pod {other.replica_id}, whose node decides the pool's GPU "
                    "product (see mix_gpu_products)"
                )
    replica.pod_product, pool.settled = pin, True
    return ""


def is_stuck(state: State, replica: Replica) -> bool:
    """Whether Kubernetes has no place for its pod, so that a node agent should take it."""
    cluster = state.kubernetes
    if cluster is None or cluster.pods is None:
        return False
    pod = cluster.pods.get(replica.replica_id)
    return bool(pod.trouble and not pod.node) if pod else replica.replica_id in cluster.refusals


def condition(cluster: Kubernetes, replica: Replica) -> tuple[pb.ReplicaState.ValueType, str]:
    """The state of a replica whose pod's agent is not there, and the reason for it."""
    pod = (cluster.pods or {}).get(replica.replica_id)
    if cluster.error:
        return pb.REPLICA_STATE_PENDING, f"Kubernetes cannot be read: {cluster.error}"
    if pod is None:
        refusal = cluster.refusals.get(replica.replica_id)
        reason = f"its pod cannot be created: {refusal}" if refusal else "its pod is being created"
        return pb.REPLICA_STATE_PENDING, reason
    if not pod.node:
        pinned = f" (pinned to {replica.pod_product})" if replica.pod_product else ""
        return pb.REPLICA_STATE_PENDING, f"its pod{pinned} is {pod.trouble or 'not scheduled yet'}"
    if pod.trouble:
        return pb.REPLICA_STATE_FAILED, f"its pod on {pod.node} has failed: {pod.trouble}"
    return pb.REPLICA_STATE_STARTING, f"its pod is on {pod.node}, and its agent has not registered"


def orders(state: State) -> Orders:
    """None before the pods have been listed. A pod stays until its agent has ended its engine."""
    result, cluster = Orders(), state.kubernetes
    if cluster is None or cluster.pods is None:
        return result
    wanted = set()
    for pool in state.pools.values():
        for replica in pool.replicas:
            if replica.pod_product is not None:
                wanted.add(name := replica.replica_id)
                if not replica.node and name not in cluster.pods:
                    gpus = pool.gpus_per_replica
                    result.create.append(Order(name, pool.pool_id, gpus, replica.pod_product))
    for name, pod in cluster.pods.items():
        agent = state.agents.get(name)
        if name not in wanted and not pod.deleted and not (agent and agent.alive and agent.reports):
            result.delete.append(name)
    return result


def _mixes(state: State, pool: Pool) -> bool:
    return all(job.spec.mix_gpu_products for job in state.jobs_of(pool))


def _pin(state: State, pool: Pool) -> str:
    return "" if _mixes(state, pool) else product_label(pool.gpu_product)


def _learn_product(state: State, pool: Pool, pod: Pod) -> None:
    """A new node may get its label after its first pod."""
    if pod.product and pool.gpu_product in ("", UNLABELLED) and not _mixes(state, pool):
        pool.gpu_product = pod.product


def _follow_placed(state: State, replica: Replica, pod: Pod | None) -> None:
    agent = state.agents.get(replica.node)
    if pod is None or pod.deleted:
        replica.draining = True
    elif pod.trouble and not replica.draining and not (agent and agent.alive):
        # The kubelet restarts it with a backoff. A new pod would hide why it died.
        replica.node, replica.devices = "", ()


def _is_useless(
    state: State, cluster: Kubernetes, pool: Pool, replica: Replica, pod: Pod | None, now: float
) -> bool:
    if pod and (pod.deleted or now - cluster.ended_at.get(replica.replica_id, now) >= ENDED_KEPT_S):
        return True
    pin = _pin(state, pool)
    return pin not in ("", pod.product) if pod and pod.product else replica.pod_product != pin


def _place_if_registered(state: State, pool: Pool, replica: Replica, pod: Pod) -> None:
    agent = state.agents.get(replica.replica_id)
    if pod.product and agent and agent.alive and agent.stream is not None and not agent.leaving:
        replica.node = replica.replica_id
        replica.devices = tuple(range(pool.gpus_per_replica))
        replica.engine_args = engine_args(state, pool)
