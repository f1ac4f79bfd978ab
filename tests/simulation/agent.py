"""The agent's real pool, attempt log, replica, holdings and calls, in modelled tasks."""

from collections import Counter, defaultdict
from types import SimpleNamespace

from rollpool.agent.pool import Pool
from rollpool.agent.replica import Replica
from rollpool.agent.vllm.profile import Profile
from rollpool.internal.v1 import work_pb2 as work
from rollpool.internal.v1.control_pb2 import SyncNodeRequest
from rollpool.v1 import resources_pb2 as resources
from tests.simulation.engine import KV_TOKENS, SLOTS, TORN, Engine
from tests.simulation.network import Process
from tests.simulation.pool_manager import ControlLink

REPORT_S = 3.0
LOAD_FAILS = 0.1  # in the storm


class Signal:
    """Stands in for an asyncio.Event and the task that waits on it."""

    def __init__(self, process, action):
        self._process, self._action, self._set = process, action, False

    def set(self):
        if not self._set:
            self._set = True
            self._process.after(0.01, self._fire)

    def _fire(self):
        self._set = False
        self._action()


class Agent(Process):
    def __init__(self, network, name, pool_managers, history, devices):
        super().__init__(network, name)
        self.pool_managers, self.history = pool_managers, history
        listed = [resources.Device(index=index, product="H100") for index in range(devices)]
        self._node = resources.Node(name=name, address=name, devices=listed)
        self.supervisors = {}  # by replica id

    def boot(self):
        self.pools = defaultdict(Pool)
        self._assigned = {}
        link = ControlLink(self, self.pool_managers, True, self._report, self._assign)
        self.changed = Signal(self, link.report)
        self.every(REPORT_S, self._tick)

    def crash(self):
        while self.supervisors:
            self.supervisors.popitem()[1].stop_engine()
        super().crash()

    def accept(self, end):
        """WorkService."""

        def on_open(first):
            pool_id, epoch = first.open.pool_id, first.open.epoch
            pool = self.pools[pool_id]

            def speak():
                if pool.reader is not reader:
                    end.send(work.WorkResponse(superseded_by_epoch=pool.attempt_log.epoch))
                    end.close()
                elif news := pool.news():
                    end.send(news)

            def obey(request):
                if pool.reader is reader:
                    self.history.in_agent[self.name, self.life, pool_id].append(epoch)
                    pool.apply(request)

            def on_close():
                if pool.reader is reader:
                    pool.reader = None

            reader = Signal(self, speak)
            response = pool.open(epoch, reader)
            end.send(response)
            if response.superseded_by_epoch:
                return end.close()
            self.history.counts["attempts offered for adoption"] += len(response.held)
            end.on_message, end.on_close = obey, on_close
            return obey(first)

        end.on_message = on_open

    def reconcile(self):
        for replica_id, each in self.supervisors.items():
            if each.replica.removed:
                continue
            if replica_id in self._assigned:
                each.replica.reassign(self._assigned[replica_id])
            else:
                each.replica.remove()
        replicas = [each.replica for each in self.supervisors.values()]
        leaving = {d for each in replicas if each.removed for d in each.assignment.devices}
        for replica_id, assignment in self._assigned.items():
            if replica_id not in self.supervisors and leaving.isdisjoint(assignment.devices):
                self.supervisors[replica_id] = Supervisor(self, assignment)
        users = Counter(d for s in self.supervisors.values() for d in s.replica.assignment.devices)
        self.history.most_on_a_device = max(self.history.most_on_a_device, 0, *users.values())

    def _assign(self, response):
        self._assigned = {each.replica_id: each for each in response.assignments}
        self.reconcile()

    def _report(self):
        reports = [each.replica.report() for each in self.supervisors.values()]
        return SyncNodeRequest(node=self._node, agent_id=f"life-{self.life}", replicas=reports)

    def _tick(self):
        self.changed.set()
        for pool in self.pools.values():
            for attempt_id in pool.attempt_log.overdue(int(self.clock_s() * 1000)):
                pool.forget(attempt_id)
            pool.report_soon()


class SeededReplica(Replica):
    """The real one reads the system's clock and randomness in these two."""

    def report(self):
        report = super().report()
        if self.generation.engine and self.holdings.whole:
            report.replica.load.CopyFrom(self.generation.engine.load())
            report.load_age_s = 0.0
        return report

    def new_load(self):
        assert not self.generation, "the weights change under an attempt"
        self._load_id = self.random.getrandbits(63) + 1


class Generation:
    """Runs attempts on the model engine in place of HTTP."""

    def __init__(self, attempt_log, on_unused):
        self.engine = None
        self.in_use = Counter()
        self._attempt_log, self._on_unused = attempt_log, on_unused
        self._runs = {}

    def __len__(self):
        return len(self._runs)

    def start(self, record, call, answer):
        def on_event(data):
            if data is None:
                return self.cut(record, work.ATTEMPT_END_FAILED, "no finish reason")
            news = answer.read(data)
            return self._end(record, news) if news.end else self._attempt_log.note(record, news)

        self._runs[record] = call.request_id, answer
        self.in_use[record.attempt.digest] += 1
        self.engine.generate(call.body, on_event)

    def stop(self, record):
        if run := self._runs.get(record):
            run[1].stopping = True
            self.engine.abort(run[0])

    def cut(self, record, end, error=""):
        if run := self._runs.get(record):
            self._end(record, run[1].cut_short(end, error))

    def cut_all(self, end, error):
        if self.engine:
            self.engine.end()
        for record in list(self._runs):
            self.cut(record, end, error)

    def _end(self, record, news):
        self.engine.runs.pop(self._runs.pop(record)[0], None)
        self._attempt_log.note(record, news)
        self.in_use -= Counter([record.attempt.digest])
        if record.attempt.digest not in self.in_use:
            self._on_unused()


class Supervisor:
    def __init__(self, agent, assignment):
        self.agent, self.random = agent, agent.network.random
        self.pool = agent.pools[assignment.pool_id]
        identity = resources.Replica(
            replica_id=assignment.replica_id,
            pool_id=assignment.pool_id,
            node=agent.name,
            devices=assignment.devices,
            mode=assignment.mode,
        )
        replica = SeededReplica(assignment, identity, self.pool.attempt_log, None, self._on_change)
        replica.random, replica.stirred = self.random, Signal(agent, self._look)
        replica.generation = Generation(self.pool.attempt_log, replica._weights_unused)
        self.replica = self.pool.replicas[assignment.replica_id] = replica
        self.engine = self._step = None
        self._gone = False
        self._start()

    def kill_engine(self):
        if self.engine:
            self.agent.note("loses the engine of", self.replica.assignment.replica_id)
            self.replica.distrust(work.ATTEMPT_END_LOST, "the engine died")
            if self._step:
                self._load_failed("the engine died while loading them")
            self.stop_engine()
            self.agent.after(self.random.random(), self._start)

    def stop_engine(self):
        if self.engine:
            self.engine.end()
        self.engine = self._step = None

    def _on_change(self):
        self.pool.report_soon()
        self.agent.changed.set()

    def _start(self):
        self.replica.set_state(resources.REPLICA_STATE_STARTING)
        self.replica.fault = ""
        self.agent.after(self.random.random(), self._join)

    def _join(self):
        replica = self.replica
        if replica.removed:
            return
        self.engine = replica.generation.engine = Engine(self.agent, self.kill_engine)
        facts = work.EngineFacts(
            max_context=4096, max_sequences=SLOTS, kv_tokens=KV_TOKENS, max_loras=2 * replica.lora
        )
        control = SimpleNamespace(url="")
        replica.joined(
            SimpleNamespace(profile=Profile(facts), control=control, plain_name="model", label="")
        )
        replica.new_load()
        replica.holdings.reset(on_base=True)
        self._show_holdings()

    def _show_holdings(self):
        whole = self.replica.holdings.whole
        self.replica.set_state(
            resources.REPLICA_STATE_READY if whole else resources.REPLICA_STATE_LOADING
        )
        self.replica.stirred.set()

    def _look(self):
        replica, holdings, now_s = self.replica, self.replica.holdings, self.agent.network.now_s
        if replica.removed and not self._gone:
            self._gone = True
            self.stop_engine()
            self.agent.after(self.random.random(), self._leave)
        if not self.engine or self._step:
            return
        if step := holdings.next_step(now_s, replica.generation.in_use):
            holdings.begin(step)
            if step.action == "reload":
                replica.new_load()
                self.engine.weights = TORN
            self._step = step
            self._show_holdings()
            self.agent.after(0.5 * self.random.random(), self._loaded, step)
        elif retry_s := holdings.next_retry_at(now_s):
            self.agent.after(retry_s - now_s + 0.01, self._look)

    def _loaded(self, step):
        if step is not self._step:
            return
        if step.digest and step.action != "drop" and self.agent.network.in_storm(LOAD_FAILS):
            self._load_failed("the load failed halfway")
        else:
            self.agent.note(self.replica.assignment.replica_id, step)
            if step.action == "reload":
                self.engine.weights = step.path
            elif step.action == "add":
                self.engine.adapters[step.digest] = step.path
            else:
                del self.engine.adapters[step.digest]
            self.replica.holdings.done(step)
        self._step = None
        self._show_holdings()

    def _load_failed(self, error):
        self.agent.history.failed_loads[self._step.path] += 1
        self.replica.holdings.failed(self._step, error, self.agent.network.now_s)

    def _leave(self):
        replica_id = self.replica.assignment.replica_id
        self.agent.note("has removed", replica_id)
        del self.agent.supervisors[replica_id], self.pool.replicas[replica_id]
        self._on_change()
        self.agent.reconcile()
