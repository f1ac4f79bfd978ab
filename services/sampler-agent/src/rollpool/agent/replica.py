"""A replica as readers see it. It takes an attempt only under the weights and load_id named.

Its load_id changes only while it has no attempt, so every token belongs to one load.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from rollpool.agent.core.attempt_log import AttemptLog, AttemptRecord, News
from rollpool.agent.core.holdings import Holdings
from rollpool.agent.vllm.answers import NOTHING_LEFT, Answer
from rollpool.agent.vllm.calls import Rejected, SharedPrompt
from rollpool.agent.vllm.generation import Connections, Generation
from rollpool.agent.vllm.loader import Loader
from rollpool.common.limits import BASE_REVISION
from rollpool.common.logs import fields
from rollpool.internal.v1 import work_pb2 as work
from rollpool.internal.v1.control_pb2 import Assignment
from rollpool.v1 import resources_pb2 as resources


class Replica:
    def __init__(
        self,
        assignment: Assignment,
        identity: resources.Replica,
        attempt_log: AttemptLog,
        connections: Connections,
        on_change: Callable[[], None],
    ) -> None:
        self.assignment = assignment
        self.identity = identity
        self.lora = assignment.tuning == resources.TUNING_LORA
        self.holdings = Holdings(self.lora)
        self.generation = Generation(connections, attempt_log, self._weights_unused, self.distrust)
        self.loader: Loader | None = None  # set while an engine has joined
        self.load: tuple[resources.ReplicaLoad, float] | None = None  # and when it was read
        self.fault = ""  # why its engine must be given up, if it must
        self.restart_reason = ""  # why its engine must be restarted for each revision, if it must
        self.note = ""  # what it waits for, or what is wrong with the node's cache
        self.prepared: list[str] | None = None  # None unless the node hears of new revisions
        self.removed = False
        self.log_fields = fields(pool_id=identity.pool_id, replica_id=identity.replica_id)
        self.restarts = 0
        self.switches, self.switching_s = 0, 0.0  # weights that have loaded, and in what time
        self.switch_began_s: float | None = None
        self.stirred = asyncio.Event()  # tells its supervisor to look again
        self.on_change = on_change
        self._attempt_log = attempt_log
        self._state = resources.REPLICA_STATE_STARTING
        self._reason = ""
        self._load_id, self._has_served = 0, False
        self._facts: work.EngineFacts | None = None

    def reassign(self, assignment: Assignment) -> None:
        if assignment != self.assignment:
            self.assignment = assignment
            self._stir()

    def want(self, wanted: work.WantedWeights) -> None:
        self.holdings.want((each.digest, each.path) for each in wanted.weights)
        self._stir()

    def remove(self) -> None:
        self.removed = True
        self.generation.cut_all(work.ATTEMPT_END_INTERRUPTED, "the replica was removed")
        self._stir()

    def distrust(self, end: work.AttemptEnd.ValueType, reason: str) -> None:
        """Ends every attempt and claims no weights until an engine has joined again."""
        self.fault = self.fault or reason
        self.generation.cut_all(end, reason)
        self.holdings.reset(on_base=False)
        self.load = None
        self.set_state(resources.REPLICA_STATE_FAILED, self.fault)
        self.stirred.set()

    def joined(self, loader: Loader) -> None:
        self.loader = loader
        self._facts = loader.profile.facts
        self._facts.vocab_size = self.assignment.vocab_size  # vLLM does not say
        self.generation.url = loader.control.url

    def new_load(self) -> None:
        assert not self.generation
        self._load_id = secrets.randbits(64) or 1

    def count_switch(self) -> None:
        if self.switch_began_s is not None:
            self.switches += 1
            self.switching_s += time.monotonic() - self.switch_began_s
            self.switch_began_s = None

    async def until(self, condition: Callable[[], bool], timeout_s: float | None = None) -> None:
        """Also returns when the replica is removed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not self.removed and not condition():
                    self.stirred.clear()
                    await self.stirred.wait()

    def set_state(self, state: resources.ReplicaState.ValueType, reason: str = "") -> None:
        self._state, self._reason = state, reason
        self._has_served |= state == resources.REPLICA_STATE_READY
        self.on_change()

    @property
    def state(self) -> resources.ReplicaState.ValueType:
        leaving = self.removed or self.assignment.draining
        tired = self.assignment.asleep and self._state != resources.REPLICA_STATE_ASLEEP
        return resources.REPLICA_STATE_DRAINING if leaving or tired else self._state

    def start(self, record: AttemptRecord, prompt: SharedPrompt) -> None:
        attempt = record.attempt
        if refusal := self._refusal_of(attempt):
            return self._attempt_log.note(record, News(end=work.ATTEMPT_END_REFUSED, error=refusal))
        assert self.loader is not None
        model = attempt.digest if self.lora and attempt.digest else self.loader.plain_name
        try:
            call = prompt.call(attempt, self.loader.profile, model)
        except Rejected as error:
            return self._attempt_log.note(
                record, News(end=work.ATTEMPT_END_REJECTED, error=str(error))
            )
        if call is None:
            return self._attempt_log.note(record, NOTHING_LEFT)
        return self.generation.start(record, call, Answer(call, self.loader.label))

    def report(self) -> work.ReplicaReport:
        report = work.ReplicaReport(
            replica=self.identity,
            load_id=self._load_id,
            digests=list(self.holdings.held),
            facts=self._facts,
            load_errors=self.holdings.errors(),
            running_attempts=len(self.generation),
            needed_digests=self.holdings.needed(),
            prepares=self.prepared is not None,
            prepared_digests=self.prepared,
            has_served=self._has_served,
        )
        report.replica.state = self.state
        report.replica.reason = self._reason or self.note
        report.replica.restart_reason = self.restart_reason
        report.replica.revisions.extend(digest or BASE_REVISION for digest in report.digests)
        if self.load:
            report.replica.load.CopyFrom(self.load[0])
            report.load_age_s = time.monotonic() - self.load[1]
        return report

    def _refusal_of(self, attempt: work.Attempt) -> str:
        if self.state != resources.REPLICA_STATE_READY:
            name = resources.ReplicaState.Name(self.state).removeprefix("REPLICA_STATE_")
            return f"the replica is {name.lower()}"
        if attempt.load_id != self._load_id:
            return "the replica has restarted or changed its weights"
        if attempt.digest not in self.holdings.held:
            return "the replica does not hold those weights"
        return ""

    def _weights_unused(self) -> None:
        self.stirred.set()
        if self.assignment.draining:
            self.on_change()

    def _stir(self) -> None:
        self.stirred.set()
        self.on_change()
