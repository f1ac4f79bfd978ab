"""A pool's replicas, and the routing tables that follow them."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import cast

from rollpool.common.config import RoutingConfig
from rollpool.dispatcher.core.queue import Lane
from rollpool.dispatcher.core.replica import Replica
from rollpool.dispatcher.routing import Router
from rollpool.internal.v1.work_pb2 import ReplicaReport
from rollpool.v1.resources_pb2 import REPLICA_STATE_UNSPECIFIED


class Fleet:
    def __init__(self, config: RoutingConfig, rng: random.Random) -> None:
        self._rng = rng
        self.config = config
        self._by_agent: dict[str, dict[str, Replica]] = {}
        self.router = Router(config, rng)
        self.replicas: list[Replica] = []
        self.partitions: frozenset[str] = frozenset()
        self.modes: frozenset[str] = frozenset()
        self.unconfigured = False  # it has replicas, all plain, and no policy or bucket is named

    def configure(self, config: RoutingConfig) -> None:
        if config != self.config:
            self.config = config
            self.router = Router(config, self._rng)
            self._rebuild()

    def agents(self) -> list[str]:
        return list(self._by_agent)

    def on_agent(self, agent: str) -> dict[str, Replica]:
        return self._by_agent.get(agent, {})

    def update(self, now_s: float, agent: str, reports: Iterable[ReplicaReport]) -> list[Replica]:
        """Takes an agent's report of all its replicas. Returns those that are gone."""
        before = dict(self.on_agent(agent))
        after: dict[str, Replica] = {}
        changed = False
        for report in reports:
            replica_id = report.replica.replica_id
            replica = before.pop(replica_id, None) or Replica(id=replica_id, agent=agent)
            shape, load_id = replica.shape(), replica.load_id
            replica.update(now_s, report)
            changed |= replica.shape() != shape or not load_id
            if load_id and replica.load_id != load_id:
                self.router.forget(replica)
            after[replica_id] = replica
        self._by_agent[agent] = after
        for replica in before.values():
            replica.state = REPLICA_STATE_UNSPECIFIED  # a sequence may still be bound for it
            self.router.forget(replica)
        if changed or before:
            self._rebuild()
        return list(before.values())

    def lose_contact(self, agent: str) -> None:
        """Its replicas take no work, but still define the pool's partitions and modes."""
        for replica in self.on_agent(agent).values():
            replica.state, replica.reason = REPLICA_STATE_UNSPECIFIED, "its agent does not answer"
            replica.told = None

    def remove_agent(self, agent: str) -> None:
        for replica in self._by_agent.pop(agent, {}).values():
            self.router.forget(replica)
        self._rebuild()

    def stages(self, lane: Lane) -> list[list[Replica]]:
        """The replicas that could ever take the lane's work, for each stage that the pool has."""
        partition = lane.key.partition
        stages = [lane.key.prefill]
        if "prefill" in self.modes:
            stages.append(lane.key.decode)
        return [
            [
                replica
                for replica in cast("list[Replica]", self.router.members(buckets))
                if not partition or replica.partition == partition
            ]
            for buckets in stages
        ]

    def _rebuild(self) -> None:
        self.replicas = sorted(
            (replica for replicas in self._by_agent.values() for replica in replicas.values()),
            key=lambda replica: replica.id,
        )
        self.partitions = frozenset(replica.partition for replica in self.replicas) - {""}
        self.modes = frozenset(replica.mode for replica in self.replicas)
        named = self.config.policy or self.config.buckets
        self.unconfigured = self.modes == {"plain"} and not named
        self.router.set_targets(self.replicas)
