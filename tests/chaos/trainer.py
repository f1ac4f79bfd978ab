"""One job's steps through the real client. Each publishes while its samples are under way."""

import asyncio
import itertools
from collections import deque

from rollpool import RollpoolError
from rollpool.engine.sim.weights import fingerprint
from tests.support import models

N = 4
# Engines report every 32 tokens, so a sample must be longer than that to be continued.
MAX_TOKENS = 96
REQUESTS_A_STEP, GROUPS_A_STEP = 48, 24
WEIGHTS_A_JOB = 16  # taken in turn
# A result is fetched again this many steps later, so that faults come in between.
FETCH_AGAIN_STEPS = 2
# What has no outcome after this long counts as lost.
PATIENCE_S = 180.0


def prepare_weights(tuning, first_seed):
    """Folders to publish, each with the fingerprint that its tokens carry."""
    model, seeds = models.micro_model(), range(first_seed, first_seed + WEIGHTS_A_JOB)
    if tuning == "full":
        return [(path := models.checkpoint(model, s), fingerprint(str(path))) for s in seeds]
    return [(path := models.adapter(model, s), fingerprint(str(model), str(path))) for s in seeds]


class Trainer:
    def __init__(self, job, same_job, weights, audit, random):
        """`same_job` belongs to another client, which remembers no result."""
        self.job, self._same_job = job, same_job
        self._weights, self._audit, self._random = itertools.cycle(weights), audit, random
        self.waiting = 0  # requests and batches
        self.publishing = False
        self.on_publish = lambda: None
        self._names = ["base"]  # the last may still be on its way
        self._numbers = itertools.count()
        self._groups = set()
        self._unaccounted = 0  # prompts drawn, less those kept and filtered
        self._rollouts = job.rollouts(
            (self._prompt(number) for number in itertools.count()),
            n=N,
            max_tokens=MAX_TOKENS,
            reward=self._reward,
            partial=True,
            progress=False,
        )
        audit.weights[job.job_id, "base"] = fingerprint(str(models.micro_model()))

    async def run(self, going_on):
        fetched = deque()
        while going_on() or fetched:
            due = len(fetched) >= FETCH_AGAIN_STEPS or not going_on()
            again = [self._guard(self._fetch_again(r)) for r in (fetched.popleft() if due else ())]
            work = [self._sample() for _ in range(REQUESTS_A_STEP)] if going_on() else []
            work += [self._batch(), self._publish()] if work else []
            if results := await asyncio.gather(*map(self._guard, work), *again):
                fetched += [kept] if (kept := [each for each in results if each]) else []

    async def _guard(self, work):
        self.waiting += 1
        try:
            return await asyncio.wait_for(work, PATIENCE_S)
        except (RollpoolError, TimeoutError) as error:
            self._audit.problem("lost", f"{work.__name__} of {self.job.job_id}: {error!r}")
        finally:
            self.waiting -= 1

    @staticmethod
    def _prompt(number):
        return [20 + number % 400, 20 + number // 400 % 400, 5]

    @staticmethod
    async def _reward(_, sequence):
        """About one group in eight has equal rewards, and is filtered."""
        return float(len(sequence.token_ids) % 2 + sequence.token_ids[0] % 2 == 1)

    async def _publish(self):
        await asyncio.sleep(0.4 * self._random.random())
        name, (path, weights) = f"step-{len(self._names)}", next(self._weights)
        self._audit.weights[self.job.job_id, name] = weights
        self._names.append(name)
        self.publishing = True
        self.on_publish()
        await self.job.publish(name, path)
        self.publishing = False
        self._audit.counts["publishes"] += 1

    async def _sample(self):
        number, newest = next(self._numbers), len(self._names) - 1
        way = self._random.choices(("named", "older", "newest", "follows"), (2, 1, 2, 3))[0]
        named = {"named": self._names[-1], "older": self._names[-2:][0]}.get(way)
        prompt, name = self._prompt(number), f"{self.job.job_id}-{number}"
        result = await self.job.sample(
            prompt,
            request_id=name,
            n=N,
            max_tokens=MAX_TOKENS,
            revision=named,
            follow_latest=way == "follows",
        )
        allowed = [named] if named else self._names[newest:]
        if result.revision not in allowed:
            self._audit.problem("mislabelled", f"{name} is on {result.revision}, not {allowed}")
        later = self._names[self._names.index(result.revision) :]
        revisions = later if way == "follows" else later[:1]
        self._check(name, prompt, result.sequences, revisions)
        return result

    async def _fetch_again(self, result):
        self._audit.check_same(result, await self._same_job.result(result.request_id))

    async def _batch(self):
        batch = await self._rollouts.next_batch(GROUPS_A_STEP, revision=self._names[-1])
        audit, report = self._audit, batch.report
        audit.counts["batches"] += 1
        self._unaccounted += report.drawn - len(batch.groups) - report.filtered
        if len(batch.groups) != GROUPS_A_STEP or self._unaccounted != report.carried_over:
            audit.problem("lost", f"a batch of {self.job.job_id}: {report} {report.errors}")
            self._unaccounted = report.carried_over
        for group in batch.groups:
            name = f"group {group.draw} of {self.job.job_id}"
            if group.draw in self._groups:
                audit.problem("doubled", f"{name} is in two batches")
            self._groups.add(group.draw)
            self._check(name, self._prompt(group.draw), group.sequences, self._names)

    def _check(self, name, prompt, sequences, revisions):
        self._audit.check_group(name, self.job.job_id, prompt, sequences, N, MAX_TOKENS, revisions)
