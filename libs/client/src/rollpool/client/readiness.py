"""Judges whether a pool is ready, will be, or cannot start. It does no I/O."""

from __future__ import annotations

from collections import Counter

import grpc

from rollpool.common.errors import RollpoolError
from rollpool.v1 import resources_pb2
from rollpool.v1.resources_pb2 import Pool, Replica

# One failure may be a crash that a restart mends. A second, or one that lasts, will not pass.
_FAILURES_TO_GIVE_UP = 2
_FAILED_FOR_S = 5.0


class Readiness:
    def __init__(self, wanted: int) -> None:
        self._wanted = wanted
        self._failures: Counter[str] = Counter()
        self._failed_since: dict[str, float] = {}
        self._pool = Pool()

    def see(self, pool: Pool, now: float) -> bool:
        """Whether enough replicas are ready. Raises if too many keep failing for that to come."""
        self._pool = pool
        hopeless = [replica for replica in pool.replicas if self._keeps_failing(replica, now)]
        if self._ready() >= self._wanted:
            return True
        if pool.start_error or (hopeless and len(pool.replicas) - len(hopeless) < self._wanted):
            cause = pool.start_error or hopeless[0].reason
            raise RollpoolError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "POOL_CANNOT_START",
                f"the engine for {pool.base_model} keeps failing: {cause}",
            )
        return False

    def describe(self) -> str:
        others = Counter(
            _describe(replica)
            for replica in self._pool.replicas
            if replica.state != resources_pb2.REPLICA_STATE_READY
        )
        parts = [f"{self._ready()} of {self._wanted} replicas are ready"]
        parts += [f"{count} {text}" for text, count in others.items()]
        if 0 < len(self._pool.replicas) < self._wanted:
            parts.append(f"the pool asks for only {len(self._pool.replicas)}")
        return "; ".join(parts)

    def _ready(self) -> int:
        return sum(r.state == resources_pb2.REPLICA_STATE_READY for r in self._pool.replicas)

    def _keeps_failing(self, replica: Replica, now: float) -> bool:
        name = replica.replica_id
        if replica.state != resources_pb2.REPLICA_STATE_FAILED:
            self._failed_since.pop(name, None)
            if replica.state == resources_pb2.REPLICA_STATE_READY:
                del self._failures[name]
            return False
        if name not in self._failed_since:
            self._failed_since[name] = now
            self._failures[name] += 1
        lasting = now - self._failed_since[name] >= _FAILED_FOR_S
        return lasting or self._failures[name] >= _FAILURES_TO_GIVE_UP


def _describe(replica: Replica) -> str:
    state = resources_pb2.ReplicaState.Name(replica.state).removeprefix("REPLICA_STATE_").lower()
    return f"{state} ({replica.reason})" if replica.reason else state
