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
        self._troubled: list[Replica] = []  # those that have failed to load weights
        self.news = 0  # rises when a report changes more than a replica's load
        self.openings = 0  # rises whenever there may be room that there was not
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
            standing = replica.standing()
            replica.update(now_s, report)
            self.news += replica.standing() != standing
            changed |= replica.shape() != shape or not load_id
            if load_id and replica.load_id != load_id:
                self.router.forget(replica)
            if replica.load_errors and replica not in self._troubled:
                self._troubled.append(replica)
            after[replica_id] = replica
        self._by_agent[agent] = after
        self.openings += 1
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

    def retry_loads(self, lanes: Iterable[Lane]) -> None:
        """A lane asks for its weights as it is made or moves. One that only waits does not."""
        if not self._troubled:
            return
        by_age = sorted(lanes, key=lambda lane: lane.moved_s)
        asked_s = {lane.revision.digest: lane.moved_s for lane in by_age if lane.revision}
        for replica in self._troubled:
            replica.retry_loads(asked_s)
        self._troubled = [replica for replica in self._troubled if replica.load_errors]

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
        self.news += 1
        self.replicas = sorted(
            (replica for replicas in self._by_agent.values() for replica in replicas.values()),
            key=lambda replica: replica.id,
        )
        self._troubled = [replica for replica in self.replicas if replica.load_errors]
        self.partitions = frozenset(replica.partition for replica in self.replicas) - {""}
        self.modes = frozenset(replica.mode for replica in self.replicas)
        named = self.config.policy or self.config.buckets
        self.unconfigured = self.modes == {"plain"} and not named
        self.router.set_targets(self.replicas)
