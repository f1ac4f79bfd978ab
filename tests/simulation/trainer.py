"""One job's trainer. It repeats every call until it is answered, and sometimes after that."""

import struct
from functools import partial

from rollpool.common.errors import RollpoolError
from rollpool.internal.v1.stream_pb2 import Cancellation, Entry
from rollpool.pool_manager.core import jobs, nodes, revisions, specs
from rollpool.pool_manager.core.records import ModelFacts, Revision
from rollpool.v1 import pool_pb2, sampling_pb2
from tests.simulation.network import REPEATED, Process

MODEL = ModelFacts("org/model", "c0ffee", vocab_size=2**20, max_context=4096, tied=False)
RETRY_S = 0.3
CALL_TIMEOUT_S = 4.0
POLL_S = 0.5


class Trainer(Process):
    def __init__(self, network, name, history, redis, pool_managers, dispatchers):
        super().__init__(network, name)
        self.history, self.redis = history, redis
        self.pool_managers, self.dispatchers = pool_managers, dispatchers
        self.uid = self.pool_id = ""
        self.names = ["base"]  # the revisions that it has published and not rewound
        self.unanswered = 0
        self._changes = []  # for the pool-manager, one at a time
        self._tries = 0

    def boot(self):
        pass

    def create(self, **fields):
        request = pool_pb2.CreateJobRequest(job_id=self.name, base_model=MODEL.name, **fields)

        def event(state, now):
            spec = specs.read_spec(request, state.config.limits)
            return jobs.create(state, self.name, spec, MODEL, now)

        def done(job):
            self.uid, self.pool_id = job.uid, job.pool_id

        self._change(lambda: (event, done))

    def publish(self):
        """After a rewind it uses a name again, for other weights."""

        def begin():
            name = f"step-{len(self.names)}"
            digest = f"{self.name}-{name}-{self._tries}"
            revision = Revision(name, 0, 0.0, digest, f"/store/{digest}")
            self.note("publishes", digest)
            self.history.runs[revision.path] = len(self.history.resumed_s[self.name])

            def event(state, _):
                job = self._find(state)
                return revisions.publish(job, revision, job.rewinds)

            def done(stored):
                self.names.append(name)
                self.history.published.append((self.name, stored.number, name, revision.path))

            return event, done

        self._change(begin)

    def rewind(self):
        def begin():
            self.names = self.names[:-1] or self.names
            name = self.names[-1]
            self.note("rewinds to", name)

            def event(state, _):
                job = self._find(state)
                revisions.rewind(job, revisions.find(job, name, state.config.limits))

            return event, None

        self._change(begin)

    def resume(self):
        """From the revision before the newest."""

        def begin():
            self.names = self.names[:-1] or self.names
            name, resume_id = self.names[-1], f"resume-{self._tries}"
            self.note("resumes from", name)
            self.history.resumed_s[self.name].append(self.network.now_s)

            def event(state, _):
                job = self._find(state)
                if resume_id not in job.resume_ids:
                    revisions.resume(job, revisions.find(job, name, state.config.limits), resume_id)
                    self.history.counts["resumes"] += 1

            return event, None

        self._change(begin)

    def converse(self, turns, says_when_done):
        """Takes each turn after the last one's result and a pause."""
        asked, *later = turns

        def wait():
            if asked.number >= 0 and not asked.outcomes:
                return self.after(POLL_S, wait)
            self.unanswered -= 1
            if later:
                self.history.counts["later turns"] += 1
                return self.converse(later, says_when_done)
            ended = Cancellation(job_uid=self.uid, session_ids=[asked.session_id])
            return says_when_done and self._store(lambda: self.redis.cancel(self.pool_id, ended))

        self.unanswered += 1
        self.sample(asked, then=wait)

    def resize(self, replicas):
        def event(state, _):
            job = self._find(state)
            job.spec = specs.updated(job.spec, pool_pb2.UpdateJobRequest(sampler_replicas=replicas))

        self.note("asks for replicas:", replicas)
        self._change(lambda: (event, None))

    def drain(self, node, undo):
        self.note("undrains" if undo else "drains", node)
        self._change(lambda: (lambda state, _: nodes.drain(state, node, undo=undo), None))

    def delete(self):
        self.note("deletes its job")
        self.history.deleted_s.setdefault(self.name, self.network.now_s)
        self._change(
            lambda: (lambda state, now: jobs.delete(state, self.name, self.uid, now), None)
        )

    def sample(self, asked, *, older=False, then=None):
        """With `older` it names the revision before the newest."""
        if older:
            asked.revision = self.names[-2:][0]
        params = sampling_pb2.SamplingParams(
            max_tokens=asked.max_tokens,
            temperature=asked.temperature,
            presence_penalty=0.0 if asked.continuable else 1.0,
            seed=0,
        )
        request = sampling_pb2.SampleRequest(
            request_id=asked.request_id,
            n=asked.n,
            params=params,
            follow_latest=asked.follow_latest,
            priority=sampling_pb2.PRIORITY_BACKGROUND if asked.background else None,
            rollout_id=asked.rollout_id,
            session_id=asked.session_id,
            batch=asked.batch,
        )

        def accept():
            clock_s = self.network.random.choice(self.dispatchers).clock_s()
            if asked.number < 0:
                asked.resumes = int(self.redis.catalogs.get(self.uid, {}).get("resumes", 0))
            entry = Entry(
                job_uid=self.uid,
                prompt=struct.pack(f"<{len(asked.prompt)}I", *asked.prompt),
                request=request.SerializeToString(),
                accept_unix_ms=int(clock_s * 1000),
                deadline_unix_ms=int((clock_s + asked.deadline_s) * 1000),
                endpoint="submit",
                resumes=asked.resumes,
            )
            self.redis.accept(self.pool_id, asked, entry)

        self._store(accept, then)

    def cancel(self, asked):
        """Closes its rollout, if it has one."""
        for each in self.history.asked.values():
            mate = asked.rollout_id and (each.job, each.rollout_id) == (asked.job, asked.rollout_id)
            if each is asked or mate:
                each.cancelled_s = min(each.cancelled_s, self.network.now_s)
        named = {"rollout_id": asked.rollout_id, "request_ids": [asked.request_id]}
        if asked.rollout_id:
            del named["request_ids"]
        self._store(
            lambda: self.redis.cancel(self.pool_id, Cancellation(job_uid=self.uid, **named))
        )

    def _find(self, state):
        return jobs.find(state, self.name, self.uid)

    def _store(self, script, then=None):
        """Any dispatcher would only pass it on, so the call goes straight to Redis."""

        def send():
            retry = partial(self.after, RETRY_S, send)
            if not self.uid:
                return retry()
            return self.call(self.redis, lambda reply: reply(script()), done, retry)

        def done(_):
            if self.network.in_storm(5 * REPEATED):
                self.after(3 * self.network.random.random(), send)
            else:
                self.unanswered -= 1
                if then:
                    then()

        self.unanswered += 1
        send()

    def _change(self, begin):
        self.unanswered += 1
        self._changes.append(begin)
        if len(self._changes) == 1:
            self._try(*begin())

    def _try(self, event, done):
        self._tries += 1
        this_try, target = self._tries, self.pool_managers[self._tries % len(self.pool_managers)]

        def retry():
            if self._tries == this_try:
                self._try(event, done)

        def on_reply(value):
            if self._tries != this_try:
                return
            self._tries += 1
            self.unanswered -= 1
            if isinstance(value, RollpoolError):
                self.note("is refused:", value.message)
            elif done:
                done(value)
            del self._changes[0]
            if self._changes:
                self._try(*self._changes[0]())

        def handle(reply):
            # A server drops a call whose deadline has passed.
            target.apply(lambda *args: self._tries == this_try and event(*args), reply)

        self.after(CALL_TIMEOUT_S, retry)
        self.call(target, handle, on_reply, partial(self.after, RETRY_S, retry))
