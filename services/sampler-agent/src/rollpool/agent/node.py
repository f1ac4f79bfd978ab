"""Runs what the node is assigned. A replica is reported, with its devices, until it is gone."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rollpool.agent.pool import Pool
from rollpool.agent.replica import Replica
from rollpool.agent.supervisor import Equipment, Supervisor
from rollpool.agent.vllm.control import (
    Control,
    EngineAccess,
    EngineError,
    EngineSilent,
    open_client,
)
from rollpool.agent.vllm.generation import Connections
from rollpool.agent.vllm.launch import Launcher
from rollpool.agent.vllm.proof import PROVING_LABEL
from rollpool.agent.weights.cache import Cache
from rollpool.agent.weights.sources import PoolManagerSource
from rollpool.agent.weights.supply import Supply, WeightsDemand
from rollpool.common.logs import fields
from rollpool.internal.v1.control_pb2 import Assignment, AttachedEngine, SyncNodeRequest
from rollpool.internal.v1.work_pb2 import Weights
from rollpool.v1 import resources_pb2 as resources

log = logging.getLogger(__name__)

# Readers and the pool-manager expect a report at least once a second.
REPORT_INTERVAL_S = 0.5
PROBE_INTERVAL_S = 1.0
# Past this the guards end what is left of the engines, once the agent has exited.
LEAVE_TIMEOUT_S = 10.0
# Lets the last reports go out before the streams close.
LAST_REPORT_WAIT_S = 0.05


class Node:
    def __init__(
        self,
        identity: resources.Node,
        launcher: Launcher | None,
        engine_urls: list[str],
        access: EngineAccess,
        stall_timeout_s: float,
        cache: Cache,
        pool_managers: PoolManagerSource,
    ) -> None:
        self.pools: defaultdict[str, Pool] = defaultdict(Pool)
        self.changed = asyncio.Event()  # the pool-manager should hear
        self._identity = identity
        self._agent_id = uuid.uuid4().hex
        self.supply = Supply(cache, pool_managers, self._demand, self._arrived)
        self._equipment = Equipment(
            launcher, open_client(access), Connections(access), stall_timeout_s, self.supply
        )
        self._attached = {url: AttachedEngine(url=url) for url in engine_urls}
        self._assigned: dict[str, Assignment] = {}
        self._running: dict[str, tuple[Replica, asyncio.Task[None]]] = {}
        self._leaving = self._hears_of_newest = False

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as probes:
                for url in self._attached:
                    probes.create_task(self._probe(url))
                while True:
                    await asyncio.sleep(REPORT_INTERVAL_S)
                    self._tick()
        finally:
            await self.supply.close()
            await self._equipment.client.aclose()
            await self._equipment.connections.close()

    def assign(self, assignments: Iterable[Assignment]) -> None:
        self._assigned = {} if self._leaving else {each.replica_id: each for each in assignments}
        self._reconcile()

    def expect(self, newest: Sequence[Weights]) -> None:
        self.supply.expect((each.digest, each.path) for each in newest)
        # A pool-manager of the first release names none.
        self._hears_of_newest = bool(newest)
        self._take_notes()

    def lose_pool_manager(self) -> None:
        self._hears_of_newest = False

    async def leave(self) -> None:
        self._leaving = True
        self.changed.set()
        self.assign([])
        if tasks := [task for _, task in self._running.values()]:
            await asyncio.wait(tasks, timeout=LEAVE_TIMEOUT_S)
        await asyncio.sleep(LAST_REPORT_WAIT_S)

    def report(self) -> SyncNodeRequest:
        return SyncNodeRequest(
            node=self._identity,
            agent_id=self._agent_id,
            replicas=[replica.report() for replica, _ in self._running.values()],
            attached=self._attached.values(),
            leaving=self._leaving,
            engine_dtype=launcher.dtype if (launcher := self._equipment.launcher) else "",
        )

    def replicas(self) -> list[resources.Replica]:
        """With the attached engines that no pool has taken."""
        listed = [replica.report().replica for replica, _ in self._running.values()]
        for url in self._attached.keys() - {each.engine_url for each in listed}:
            engine = self._attached[url]
            usable = engine.HasField("facts") and not engine.refusal
            listed.append(
                resources.Replica(
                    replica_id=url,
                    node=self._identity.name,
                    mode=engine.mode,
                    state=(
                        resources.REPLICA_STATE_READY if usable else resources.REPLICA_STATE_FAILED
                    ),
                    reason="" if usable else engine.refusal or "the engine has not answered",
                    engine="attached",
                    engine_url=url,
                    labels=self._identity.labels,
                )
            )
        return sorted(listed, key=lambda each: each.replica_id)

    def _demand(self) -> WeightsDemand:
        replicas = [replica for replica, _ in self._running.values()]
        return WeightsDemand(
            {digest for replica in replicas for digest in replica.holdings.needed()},
            {replica.identity.pool_id for replica in replicas},
        )

    def _arrived(self, digest: str) -> None:
        for replica, _ in self._running.values():
            replica.holdings.arrived(digest)
            replica.stirred.set()
        self._take_notes()

    def _take_notes(self) -> None:
        for replica, _ in self._running.values():
            pool_id, digests = replica.identity.pool_id, replica.holdings.awaited()
            replica.note = self.supply.note(pool_id, digests)
            prepared = self.supply.prepared if self._hears_of_newest and not replica.lora else None
            if prepared != replica.prepared:
                replica.prepared = prepared
                replica.on_change()

    def _reconcile(self) -> None:
        for replica_id, (replica, _) in self._running.items():
            if replica.removed:
                continue
            if replica_id in self._assigned:
                replica.reassign(self._assigned[replica_id])
            else:
                replica.remove()
        for replica_id, assignment in self._assigned.items():
            if replica_id not in self._running and not self._must_wait(assignment):
                self._add(assignment)

    def _must_wait(self, assignment: Assignment) -> bool:
        """Whether a replica on its way out still has the devices or the engine."""
        return any(
            set(assignment.devices) & set(replica.assignment.devices)
            or (assignment.engine_url and assignment.engine_url == replica.assignment.engine_url)
            for replica, _ in self._running.values()
            if replica.removed
        )

    def _add(self, assignment: Assignment) -> None:
        ids = fields(pool_id=assignment.pool_id, replica_id=assignment.replica_id)
        if assignment.engine_url and assignment.engine_url not in self._attached:
            log.warning("a replica needs an engine that is not given", extra=ids)
            return
        pool, launcher = self.pools[assignment.pool_id], self._equipment.launcher
        identity = resources.Replica(
            replica_id=assignment.replica_id,
            pool_id=assignment.pool_id,
            node=self._identity.name,
            devices=assignment.devices,
            mode=assignment.mode,
            engine=launcher.kind if launcher else "attached",
            engine_url=assignment.engine_url,
            labels=self._identity.labels,
        )

        def on_change() -> None:
            pool.report_soon()
            self.changed.set()

        def on_gone(task: asyncio.Task[None]) -> None:
            del self._running[assignment.replica_id], pool.replicas[assignment.replica_id]
            self.supply.cache.trouble = ""  # it may have been this replica's
            on_change()
            if task.cancelled():
                return
            if error := task.exception():  # the next tick adds it again
                log.error("a replica cannot run: %r", error, extra=ids)
            else:
                self._reconcile()

        replica = Replica(
            assignment, identity, pool.attempt_log, self._equipment.connections, on_change
        )
        task = asyncio.create_task(Supervisor(replica, self._equipment, pool.on_reading).run())
        task.add_done_callback(on_gone)
        pool.replicas[assignment.replica_id] = replica
        self._running[assignment.replica_id] = replica, task
        on_change()

    def _tick(self) -> None:
        self.changed.set()
        self._reconcile()
        self.supply.tick()
        self._take_notes()
        now_unix_ms = int(time.time() * 1000)
        for pool_id, pool in list(self.pools.items()):
            for attempt_id in pool.attempt_log.overdue(now_unix_ms):
                pool.forget(attempt_id)
            pool.report_soon()
            if pool.unused:
                del self.pools[pool_id]

    async def _probe(self, url: str) -> None:
        """Keeps the facts of an attached engine current, while no replica is working with it."""
        control = Control(self._equipment.client, url)
        while True:
            if not any(
                replica.assignment.engine_url == url and replica.loader and not replica.fault
                for replica, _ in self._running.values()
            ):
                engine = await self._describe(control, self._attached[url])
                if engine != self._attached[url]:
                    if engine.refusal:
                        log.warning("engine %r is refused: %s", url, engine.refusal)
                    self._attached[url] = engine
                    self.changed.set()
            await asyncio.sleep(PROBE_INTERVAL_S)

    async def _describe(self, control: Control, known: AttachedEngine) -> AttachedEngine:
        refusal = full_refusal = ""
        try:
            profile = await control.profile()
            if reason := self._equipment.unproved.get(known.url):
                full_refusal = (
                    f"{reason}. Let an agent start the engine, so that it can be restarted on "
                    "each revision, or train adapters"
                )
                if (await control.label()).startswith(PROVING_LABEL):
                    refusal = f"it needs a restart after a trial of its weights: {full_refusal}"
        except EngineSilent:
            return AttachedEngine(url=known.url)
        except EngineError as error:
            return AttachedEngine(url=known.url, refusal=str(error))
        return AttachedEngine(
            url=known.url,
            facts=profile.facts,
            refusal=profile.refusal or refusal,
            full_refusal=full_refusal,
            lora_refusal=profile.lora_refusal,
            mode=profile.mode,
        )
