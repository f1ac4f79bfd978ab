"""The real pool-manager core in a model of its shell. Nothing is told before it is stored."""

import itertools
from functools import partial

from rollpool.common.errors import RollpoolError
from rollpool.internal.v1.control_pb2 import View
from rollpool.pool_manager.core import dispatchers, nodes, revisions, views
from rollpool.pool_manager.core.reconcile import reconcile, reconfigure
from rollpool.pool_manager.core.state import State
from rollpool.pool_manager.leader import TAKEOVER_STAMP_GAP
from rollpool.pool_manager.redis_state import LEASE_S
from tests.simulation.network import REFUSED, Process

TICK_S = 1.0
# A pass is the dearest event, so a tick with no news makes one only this often.
IDLE_PASS_S = 5.0


class PoolManager(Process):
    def __init__(self, network, name, redis, config):
        super().__init__(network, name)
        self.redis, self.config = redis, config

    def boot(self):
        self.term = None
        self.token = self.name, self.life
        self.stamp, self.records = 0, {}  # the newest state that it knows, stored or not
        self.every(TICK_S, self._tick)
        self._tick()

    def apply(self, event, reply):
        """A trainer's call: `event(state, now)`, whose value or error is the reply."""
        if self.term is None:
            return reply(REFUSED)
        self.term.changes.append((event, reply))
        return self.term.wake()

    def reconfigure(self, config):
        self.config = config
        if self.up and self.term:
            reconfigure(self.term.state, config)
            self.term.wake()

    def accept(self, service, end):
        """`service` is the core's `nodes` or `dispatchers`."""
        return self.term.accept(service, end) if self.term else end.close()

    def _tick(self):
        if self.term:
            return self.term.tick()
        take = partial(self._take_over, self.network.now_s)
        return self.call(self.redis, lambda reply: reply(self.redis.lead(self.token)), take, int)

    def _take_over(self, asked_s, found):
        if found and not self.term and self.network.now_s - asked_s < LEASE_S:
            if found[0] > self.stamp:
                self.stamp, self.records = found
            self.stamp += TAKEOVER_STAMP_GAP
            self.note("leads")
            self.term = Term(self, found[0])
            self.term.wake()


class Term:
    def __init__(self, process, stored_stamp):
        self.process, self.network = process, process.network
        self.state = State.restore(
            process.records, process.config, self.network.random, process.clock_s()
        )
        self.changes = []
        self._stored_stamp = stored_stamp
        self._valid_until_s = self.network.now_s + LEASE_S
        self._records, self._assignments, self._view = None, {}, View()
        self._streams = {}  # for each end: its node's name if it is an agent, and the last answer
        self._numbers = itertools.count()
        self._woken = self._busy = False
        self._passed_s = 0.0
        self._replies = []

    def wake(self):
        if not self._woken and not self._busy:
            self.process.after(0.05, self._pass)
        self._woken = True

    def tick(self):
        if self.network.now_s >= self._valid_until_s:
            self._step_down()
        elif self.network.now_s - self._passed_s >= IDLE_PASS_S:
            self.wake()
        elif not self._busy and not self._woken:
            self._write(self._records, self._assignments, self._view)

    def accept(self, service, end):
        stream = next(self._numbers)

        def on_report(report):
            try:
                news = service.report(self.state, stream, report, self.process.clock_s())
            except RollpoolError:
                return end.reset()
            if news or end not in self._streams:
                self._streams.setdefault(end, [service is nodes and report.node.name, None])
                self.wake()
            return None

        def on_close():
            self._streams.pop(end, None)
            service.disconnect(self.state, stream)
            self.wake()

        end.on_message, end.on_close = on_report, on_close

    def _pass(self):
        process, now = self.process, self.process.clock_s()
        if process.term is not self or self._busy:
            return None
        if self.network.now_s >= self._valid_until_s:
            return self._step_down()
        self._woken, self._passed_s = False, self.network.now_s
        while self.changes:
            event, reply = self.changes.pop(0)
            try:
                self._replies.append((reply, event(self.state, now)))
            except RollpoolError as error:
                self._replies.append((reply, error))
        reconcile(self.state, now)
        records, view = self.state.records(), views.view(self.state, now)
        view.version = self._view.version
        changed = view != self._view
        process.stamp += changed or records != self._records
        if changed:
            view.version = process.stamp
        return self._write(records, views.assignments(self.state), view if changed else self._view)

    def _write(self, records, assignments, view):
        began_s = self.network.now_s

        def written(done):
            if not done:
                return self._step_down()
            self._stored_stamp, self._valid_until_s = self.process.stamp, began_s + LEASE_S
            self._records, self._assignments, self._view = records, assignments, view
            self._speak()
            doomed = [(j, r) for j in self.state.jobs.values() for r in revisions.surplus(j)]
            if doomed:
                self._script(self.process.redis.drop_unpinned, self._dropped, doomed)
            return None

        self._script(self.process.redis.write, written, self.process.stamp, records)

    def _dropped(self, dropped):
        if dropped is None:
            self._step_down()
        for job, revision in dropped or ():
            revisions.forget(job, [revision.number])
            self.wake()

    def _script(self, script, then, *args):
        """One at a time, as under the leader's lock."""
        process, built_on = self.process, self._stored_stamp

        def on_reply(value):
            if process.term is self:
                self._busy = False
                then(value)
                if self._woken and not self._busy:
                    process.after(0.05, self._pass)

        self._busy = True
        process.call(
            process.redis,
            lambda reply: reply(script(process.token, built_on, *args)),
            on_reply,
            self._step_down,
        )

    def _speak(self):
        while self._replies:
            reply, value = self._replies.pop(0)
            reply(value)
        for end, told in self._streams.items():
            answer = self._assignments.get(told[0]) if told[0] else self._view
            if answer is not None and answer is not told[1] and answer != told[1]:
                end.send(answer, repeatable=True)
            told[1] = answer

    def _step_down(self):
        process = self.process
        if process.term is self:
            process.note("steps down")
            process.term, process.records = None, self.state.records()
            for end in list(process.ends):
                end.close()


class ControlLink:
    """An agent's or a dispatcher's stream to whichever pool-manager takes it."""

    def __init__(self, process, pool_managers, is_agent, make_report, on_answer):
        self._process, self._targets = process, itertools.cycle(pool_managers)
        self._service = nodes if is_agent else dispatchers
        self._make_report, self._on_answer = make_report, on_answer
        self._connect()

    def report(self):
        if self._end.is_open:
            self._end.send(self._make_report(), repeatable=True)

    def _connect(self):
        target, retry = next(self._targets), partial(self._process.after, 0.7, self._connect)
        accept = partial(target.accept, self._service)
        self._end = self._process.connect(target, accept, self._on_answer, retry)
        self.report()
