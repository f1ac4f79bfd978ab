"""Keeps one replica's engine running until the replica is removed.

When `run` returns, a started engine's processes are gone, and an attached engine has been asked
to go back to its base weights.
"""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import httpx

from rollpool.agent.core.health import EngineLost, StallClock
from rollpool.agent.core.holdings import Step
from rollpool.agent.process import EngineProcess
from rollpool.agent.replica import Replica
from rollpool.agent.serving import Serving, checked
from rollpool.agent.vllm import folders
from rollpool.agent.vllm.control import Control, EngineError, EngineGone, EngineSilent
from rollpool.agent.vllm.generation import Connections
from rollpool.agent.vllm.kv_store import KvStore, redirect_store
from rollpool.agent.vllm.launch import START_TIMEOUT_S, Launcher, free_port
from rollpool.agent.vllm.loader import Loader, NeedsRestart
from rollpool.agent.vllm.profile import Profile
from rollpool.agent.vllm.proof import Unproved
from rollpool.agent.vllm.readings import read_load
from rollpool.agent.weights.checks import Check
from rollpool.agent.weights.supply import Supply
from rollpool.common.model_config import ConfigJson
from rollpool.common.retries import RestartDelays
from rollpool.common.threads import in_own_thread
from rollpool.internal.v1.work_pb2 import ATTEMPT_END_LOST, ATTEMPT_END_SPOILED
from rollpool.v1 import resources_pb2 as resources

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5
START_POLL_INTERVAL_S = 0.1
# An engine that has stopped answering is usually about to exit, and its own error is the better.
OWN_ERROR_WAIT_S = 1.0
# One death in the middle of the reload proof may be chance.
MAX_PROOF_DEATHS = 2
# For one small file from the Hub, whose client retries for much longer.
CONFIG_TIMEOUT_S = 60.0


async def end_tasks(tasks: list[asyncio.Task[None]]) -> None:
    """Cancels until they have ended: a cancel that meets a library's own timeout can be lost."""
    while pending := [task for task in tasks if task.cancel()]:
        await asyncio.wait(pending, timeout=POLL_INTERVAL_S)
    await asyncio.gather(*tasks, return_exceptions=True)


@dataclass(frozen=True)
class Equipment:
    """What all supervisors of a node share."""

    launcher: Launcher | None
    client: httpx.AsyncClient
    connections: Connections
    stall_timeout_s: float
    supply: Supply
    # Why an attached engine failed the reload proof, by URL.
    unproved: dict[str, str] = field(default_factory=dict)


class _FirstWeights(NamedTuple):
    """What an engine that cannot be reloaded is started on."""

    step: Step
    check: Check


class _Unwanted(Exception):
    """The replica was removed or put to sleep while it waited for its weights."""


class Supervisor:
    def __init__(self, replica: Replica, equipment: Equipment, on_load: Callable[[], None]) -> None:
        self._replica = replica
        self._equipment = equipment
        self._on_load = on_load
        self._attached = bool(replica.assignment.engine_url)
        self._process: EngineProcess | None = None
        self._joined_at: float | None = None
        # An engine that we start has the same flags each time, so one proof holds for all.
        self._proved = False
        self._proof_deaths = 0

    async def run(self) -> None:
        replica, backoff = self._replica, RestartDelays()
        with tempfile.TemporaryDirectory(prefix="rollpool-replica-") as scratch:
            while not replica.removed:
                if replica.assignment.asleep and not self._attached:
                    # The trainer holds the devices, so no engine may start on them.
                    replica.set_state(resources.REPLICA_STATE_ASLEEP)
                    await replica.until(lambda: not replica.assignment.asleep)
                    replica.set_state(resources.REPLICA_STATE_STARTING)
                    continue
                await self._one_life(Path(scratch))
                if replica.fault and not replica.removed:
                    log.warning("an engine failed: %s", replica.fault, extra=replica.log_fields)
                    replica.restarts += 1
                    served_s = time.monotonic() - self._joined_at if self._joined_at else 0.0
                    await replica.until(
                        lambda: replica.assignment.asleep and not self._attached,
                        backoff.delay_s(served_s),
                    )
            if self._attached and replica.loader:
                with suppress(EngineError, Unproved):  # whoever takes it next checks its label
                    await replica.loader.restore_base()

    async def _one_life(self, scratch: Path) -> None:
        """From an engine's start to its end. If it failed, the replica's `fault` says why."""
        replica = self._replica
        switching = replica.restart_reason and self._joined_at and not replica.fault
        # The last error stays in view until an engine is ready.
        replica.set_state(
            resources.REPLICA_STATE_LOADING if switching else resources.REPLICA_STATE_STARTING,
            replica.fault,
        )
        replica.fault, replica.loader, self._joined_at = "", None, None
        tasks: list[asyncio.Task[None]] = []
        first = None
        try:
            base_copy = None if self._attached else await self._base_copy()
            first = await self._first_weights() if replica.restart_reason else None
            url, kv_store = await self._start(scratch, base_copy, first)
            control = Control(self._equipment.client, url)
            tasks = [
                asyncio.create_task(self._serve(control, scratch, kv_store, first)),
                asyncio.create_task(self._watch()),
                asyncio.create_task(self._poll(control)),
            ]
            if self._process:
                tasks.append(asyncio.create_task(self._mourn(self._process)))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except _Unwanted:
            pass
        except NeedsRestart:
            log.info("an engine stops, to start on other weights", extra=replica.log_fields)
        except Unproved as error:
            self._never_reload(str(error))
        except (EngineLost, EngineError) as error:
            replica.distrust(ATTEMPT_END_LOST, str(error))
        except Exception as error:  # one replica's surprise must not take down the node
            log.exception("cannot supervise an engine", extra=replica.log_fields)
            replica.distrust(ATTEMPT_END_LOST, f"the agent failed: {error!r}")
        finally:
            await end_tasks(tasks)
            replica.holdings.reset(on_base=False)
            await self._stop()
        if first and replica.fault and not self._joined_at:
            replica.holdings.failed(first.step, replica.fault, time.monotonic())
        elif replica.fault and replica.loader and replica.loader.proving and not self._attached:
            self._proof_deaths += 1
            if self._proof_deaths >= MAX_PROOF_DEATHS:
                self._never_reload(f"trial reloads end the engine: {replica.fault}")

    def _never_reload(self, reason: str) -> None:
        replica = self._replica
        log.warning("an engine cannot change its weights: %s", reason, extra=replica.log_fields)
        replica.loader = None
        if self._attached:
            self._equipment.unproved[replica.assignment.engine_url] = reason
            replica.distrust(ATTEMPT_END_LOST, reason)
        else:
            replica.restart_reason = reason

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> None:
        replica = self._replica
        await replica.until(lambda: condition() or replica.assignment.asleep, timeout_s)
        if replica.removed or replica.assignment.asleep:
            raise _Unwanted

    async def _base_copy(self) -> Path | None:
        replica = self._replica
        copy = asyncio.create_task(self._equipment.supply.base_models.copy_of(replica.assignment))
        copy.add_done_callback(lambda _: replica.stirred.set())
        try:
            await self._until(copy.done)
        finally:
            copy.cancel()  # the fetch itself is the node's, and goes on
        return copy.result()

    async def _first_weights(self) -> _FirstWeights:
        replica, holdings = self._replica, self._replica.holdings
        while True:
            await self._until(lambda: bool(holdings.next_load(time.monotonic())), POLL_INTERVAL_S)
            step = holdings.next_load(time.monotonic())
            check = await checked(replica, self._equipment.supply, step) if step else None
            # Weights that are no longer wanted may have left the cache.
            if step and check and step == holdings.next_load(time.monotonic()):
                holdings.begin(step)
                return _FirstWeights(step, check)

    async def _start(
        self, scratch: Path, base_copy: Path | None, first: _FirstWeights | None
    ) -> tuple[str, KvStore | None]:
        assignment, launcher = self._replica.assignment, self._equipment.launcher
        if self._attached:
            return assignment.engine_url, None
        if launcher is None:
            raise EngineLost("this node has attached engines, and starts none")
        config = ConfigJson({})
        with suppress(TimeoutError):  # the engine will then say what is wrong with the Hub
            async with asyncio.timeout(CONFIG_TIMEOUT_S):
                config = await in_own_thread(launcher.read_config, assignment, base_copy)
        if refusal := launcher.refusal_of(assignment, config):
            raise EngineLost(refusal)
        base = assignment.base_model, assignment.base_commit
        try:
            weights, model = base_copy, (str(base_copy), "") if base_copy else base
            if first and (path := first.check.path):
                weights = await asyncio.to_thread(folders.as_model, *model, path, scratch)
        except folders.ERRORS as error:
            raise EngineLost(f"cannot lay the weights out for the engine: {error}") from None
        port = free_port()
        argv = launcher.argv(assignment, port, config, weights)
        argv, kv_store = redirect_store(argv, scratch / "kv", "@".join(base))
        env = launcher.env(assignment, os.environ)
        self._process = await EngineProcess.start(argv, env, scratch, launcher.log_file(assignment))
        url = self._replica.identity.engine_url = f"http://127.0.0.1:{port}"
        return url, kv_store

    async def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        if self._replica.fault and not self._replica.removed:
            with suppress(TimeoutError):
                async with asyncio.timeout(OWN_ERROR_WAIT_S):
                    self._replica.fault = await process.death()
                self._replica.set_state(resources.REPLICA_STATE_FAILED, self._replica.fault)
        await process.stop()

    @staticmethod
    async def _mourn(process: EngineProcess) -> None:
        raise EngineLost(await process.death())

    async def _watch(self) -> None:
        """Returns when the engine is no longer wanted. Raises if it stalls."""
        replica = self._replica
        clock = StallClock(self._equipment.stall_timeout_s)
        while not replica.removed and not replica.fault:
            if replica.assignment.asleep and not replica.loader and not self._attached:
                return
            # Ticks are counted, not timed, so a pause of the agent is not held against the engine.
            await asyncio.sleep(START_POLL_INTERVAL_S)
            made = replica.load[0].generated_tokens if replica.load else 0
            # vLLM makes no token while it loads an adapter, and that call has a limit of its own.
            busy = bool(replica.generation) and not replica.holdings.changing
            if clock.stalled(START_POLL_INTERVAL_S, busy, (replica.generation.events, made)):
                raise EngineLost(f"the engine had work and made no token for {clock.limit_s:g} s")

    async def _poll(self, control: Control) -> None:
        """Reads the engine's load, and sees to it that an attached one is still as we left it."""
        replica = self._replica
        while True:
            loader = replica.loader
            await asyncio.sleep(POLL_INTERVAL_S if loader else START_POLL_INTERVAL_S)
            if loader is None:
                continue
            if load := read_load(await self._equipment.connections.metrics(control.url)):
                replica.load = load, time.monotonic()
                self._on_load()
            if self._attached and (ours := loader.label):
                try:
                    label = await control.label()
                except EngineGone:
                    raise
                except EngineError:
                    continue
                if ours == loader.label != label:
                    loader.proved = False  # it may be another process, with other flags
                    reason = f"the engine restarted or was given other weights ({label!r})"
                    replica.distrust(ATTEMPT_END_SPOILED, reason)

    async def _serve(
        self, control: Control, scratch: Path, kv_store: KvStore | None, first: _FirstWeights | None
    ) -> None:
        replica, equipment = self._replica, self._equipment
        profile = await self._await_profile(control)
        if refusal := profile.refusal_of(replica.assignment):
            raise EngineLost(refusal)
        if not replica.lora and (reason := equipment.unproved.get(replica.assignment.engine_url)):
            raise EngineLost(reason)
        if first:
            profile.facts.model_path = replica.assignment.base_model
        loader = Loader(control, profile, scratch, kv_store, self._attached, self._proved)
        replica.joined(loader)
        slots = equipment.launcher.slots_of(replica.assignment) if equipment.launcher else []
        serving = Serving(replica, loader, equipment.supply, slots)
        await (serving.join_started_on(*first) if first else serving.join())
        self._joined_at = time.monotonic()
        self._proved = loader.proved and not self._attached
        await serving.run()

    async def _await_profile(self, control: Control) -> Profile:
        give_up_at = time.monotonic() + START_TIMEOUT_S
        while not self._attached and time.monotonic() < give_up_at:
            with suppress(EngineSilent):
                return await control.profile()
            await asyncio.sleep(START_POLL_INTERVAL_S)
        return await control.profile()
