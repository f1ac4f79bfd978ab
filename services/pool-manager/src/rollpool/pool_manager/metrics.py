"""The pool-manager's metrics. Only the leader describes the cluster, so sums count it once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from rollpool.common.errors import RollpoolError
from rollpool.common.metrics import Metric, Sample
from rollpool.pool_manager.core import describe, dispatchers
from rollpool.pool_manager.leader import Leader
from rollpool.v1.resources_pb2 import ReplicaState

LEADER = Metric("leader", "1 on the pool-manager that leads, 0 on one that stands by.")
JOBS = Metric("jobs", "Live jobs.")
NODES = Metric("nodes", "Nodes, by state.")
DISPATCHERS = Metric("dispatchers", "Dispatchers that report to the pool-manager.")
REPLICAS = Metric("replicas", "Replicas that a pool wants, by state.")
HAS_READER = Metric("pool_has_reader", "1 if a dispatcher reads the pool's stream.")


def collect(leader: Leader) -> Iterator[Sample]:
    try:
        state = leader.term().state
    except RollpoolError:
        yield LEADER(0)
        return
    yield LEADER(1)
    yield JOBS(len(state.jobs))
    yield DISPATCHERS(len(dispatchers.addresses(state)))
    nodes = Counter(
        "silent" if not state.agents[name].alive else "drained" if node.drained else "alive"
        for name, node in state.nodes.items()
    )
    for name in ("alive", "drained", "silent"):
        yield NODES(nodes[name], state=name)
    for pool_id, record in state.pools.items():
        pool = describe.pool(state, record, [])
        yield HAS_READER(bool(pool.backlog.reader), pool=pool_id)
        states = Counter(replica.state for replica in pool.replicas)
        for name, number in ReplicaState.items()[1:]:
            word = name.removeprefix("REPLICA_STATE_").lower()
            yield REPLICAS(states[number], pool=pool_id, state=word)
