"""The decisions behind `batches`, under a trainer and a pool that a seed makes up."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from rollpool.client.results import Sequence, Span
from rollpool.client.rollouts import Prompt, state
from rollpool.client.rollouts.account import Account
from rollpool.client.rollouts.draws import KEPT, Verdict
from rollpool.client.rollouts.options import check, check_ask
from rollpool.client.rollouts.plan import Listing, Plan

N = 2
FILTERED, FAILED = Verdict("filtered", "why"), Verdict("failed", "why", "how")


class Run:
    """A token's id is the number of publishes behind its weights, which the plan never sees."""

    def __init__(self, seed, ahead, groups, keep_rate=1.0, failure_rate=0.0, **options):
        self.rng, data = random.Random(seed), random.Random(f"{seed} data")
        shares = [keep_rate * (1 - failure_rate), 1 - keep_rate, keep_rate * failure_rate]
        self.verdicts = data.choices([KEPT, FILTERED, FAILED], shares, k=2000)
        self.lengths = [1 + int(data.lognormvariate(1, 0.8)) for _ in self.verdicts]
        self.settings = check({"n": N, "reward": lambda prompt, sequence: 0, **options})
        self.ask = check_ask(self.settings, groups, ahead, None, None, 1000)
        self.revisions, self.steps, self.coming = {"s0": 0}, {"s0": 0}, []
        self.last_number = self.resumes = self.trained = self.made = 0
        self.account, self.plan, self.running = self.new_account(), None, {}
        self.batches = []

    def new_account(self):
        settings = self.settings
        return Account(N, 0, settings.partial, False, settings.carried_staleness, "uid")

    def look(self):
        numbers = dict(list(self.revisions.items())[-4:])
        self.account.observe(numbers.values(), self.resumes)
        self.account.name(numbers, {n: n - self.steps[name] for name, n in numbers.items()})
        listing = Listing(numbers, tuple(self.coming), self.resumes, self.resumes)
        if self.plan:
            self.plan.see(listing)
        return listing

    def publish(self, wait=True):
        self.trained += 1
        self.coming.append(f"s{self.trained}")
        self.steps[self.coming[-1]] = self.trained
        while wait and self.coming:
            self.land()

    def land(self):
        self.last_number += 1
        self.revisions[self.coming.pop(0)] = self.last_number

    def start(self):
        for draw in self.plan.starts(lambda: Prompt([1], self.account.position)):
            if draw.number in self.running:
                self.sample(self.running[draw.number], finish=False)
            self.running[draw.number] = draw

    def sample(self, draw, finish):
        name = list(self.revisions)[-1] if self.settings.sampling else draw.revision
        if name not in self.account.numbers:
            self.look()
        for index, member in enumerate(draw.members):
            if not member.sampled:
                count = self.lengths[draw.number] if finish else self.rng.randint(1, 3)
                ids, why = np.full(count, self.steps[name]), "stop" if finish else "cancelled"
                logprobs, spans = np.zeros(count, np.float32), [Span(name, 0, count)]
                draw.extend(index, Sequence(index, ids, logprobs, why, None, spans), None)
                draw.made_by.add(self.revisions[name])
                self.account.generated_tokens += count
                self.made += count
            member.score = {"reward": 1.0} if finish else member.score

    def work(self):
        """One event. Short draws mostly end first."""
        self.start()
        if self.coming and (not self.running or self.rng.random() < 0.2):
            self.land()
            self.look()
        elif self.running:
            some = self.rng.choices(list(self.running), k=3)
            draw = self.running.pop(min(some, key=self.lengths.__getitem__))
            self.sample(draw, finish=True)
            self.plan.judge(draw, self.verdicts[draw.number])
        self.start()

    def train(self, events):
        for _ in range(events if self.plan else 0):
            self.work()

    def next_batch(self):
        while self.coming and not self.plan:
            self.land()
        listing = self.look()
        self.plan = plan = self.plan or Plan(self.account, self.settings, self.ask, listing)
        plan.ask()
        self.start()
        while not plan.ready:
            assert self.running or self.coming, "the batch would never come"
            self.work()
        if not self.ask.ahead:
            self.leave()
        self.batches.append(plan.hand_over(plan.used(), 0, 0, None if self.ask.ahead else True))
        return self.batches[-1]

    def leave(self):
        for draw in self.running.values():
            self.sample(draw, finish=False)
        self.plan, self.running = None, {}

    def checkpoint(self):
        plain = json.dumps(state.dump(self.account.copy(), "terms", 0))
        return plain, self.trained, len(self.batches), self.made

    def crash(self, checkpoint):
        plain, self.trained, batches, self.made = checkpoint
        saved = state.parse(json.loads(plain))
        prompts = {draw.number: Prompt([1], draw.number) for draw in saved.draws}
        self.account = state.restore(saved, self.new_account(), "terms", prompts)
        self.plan, self.running, self.coming = None, {}, []
        del self.batches[batches:]
        self.resumes += 1
        self.revisions = {r: n for r, n in self.revisions.items() if self.steps[r] <= self.trained}
        if f"s{self.trained}" not in self.revisions:
            self.coming = [f"s{self.trained}"]
            self.land()

    def ages(self, batch):
        arrays = batch.arrays()
        true = self.trained - arrays["token_ids"][arrays["loss_mask"]]
        return true.tolist(), arrays["staleness"][arrays["loss_mask"]].tolist()


def check_order_and_books(run):
    groups, reports = run.ask.groups, [batch.report for batch in run.batches]
    kept = [number for number, verdict in enumerate(run.verdicts) if verdict is KEPT]
    taken = [[group.prompt.data for group in batch.groups] for batch in run.batches]
    assert taken == [kept[i * groups : (i + 1) * groups] for i in range(len(taken))]

    def total(*fields):
        return sum(getattr(report, field) for report in reports for field in fields)

    outcomes = Counter(verdict.outcome for verdict in run.verdicts[: taken[-1][-1] + 1])
    assert outcomes == Counter({name: total(name) for name in ("kept", "filtered", "failed")})
    assert total("drawn") == run.account.position == outcomes.total() + reports[-1].carried_over
    placed = total("kept_tokens", "filtered_tokens", "failed_tokens", "wasted_tokens")
    assert placed + reports[-1].carried_over_tokens == total("generated_tokens") == run.made
    assert min(report.wasted_tokens for report in reports) >= 0
    for before, report in itertools.pairwise(reports):
        assert report.resumed == before.carried_over
        assert report.resumed_tokens == before.carried_over_tokens


def play(seed):
    rng = random.Random(seed)
    ahead, publishes = rng.randint(0, 3), rng.choice([[1], [1], [0, 1], [0], [2], [0, 1, 3]])
    options = {
        "refill": rng.choice(["auto", "auto", 1, 5]),
        "partial": bool(ahead) and rng.random() < 0.3,
        "follow_latest": rng.choice([None, True]),
        "max_staleness": rng.choice([None, None, None, 0, 1, 4]),
    }
    keep_rate, failure_rate = rng.choice([1, 0.7, 0.4, 0.15]), rng.choice([0, 0.1])
    run = Run(seed, ahead, rng.randint(1, 4), keep_rate, failure_rate, **options)
    bound = options["max_staleness"]
    bound = ahead * max(1, *publishes) if bound is None else bound
    saved = run.checkpoint()
    for _ in range(12):
        batch = run.next_batch()
        true, told = run.ages(batch)
        assert max(true) <= bound
        assert min(told) >= 0 and max(told) == batch.report.max_staleness <= bound
        # Work that was carried into a loop counts the revisions that a resume removed.
        assert told == true or (run.resumes and (np.array(told) >= true).all())
        check_order_and_books(run)
        run.train(rng.randint(0, 12))
        for _ in range(rng.choice(publishes)):
            run.publish(wait=rng.random() < 0.6)
        event = rng.random()
        if event < 0.1:
            run.crash(saved)
        elif event < 0.2:
            run.leave()
        elif event < 0.5:
            saved = run.checkpoint()


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_batches_are_in_draw_order_fresh_and_accounted_for(first_seed):
    for seed in range(first_seed, first_seed + 10):
        play(seed)


@pytest.mark.matrix
@pytest.mark.parametrize("first_seed", range(40, 540, 100))
def test_the_same_over_many_more_seeds(first_seed):
    for seed in range(first_seed, first_seed + 100):
        play(seed)


def steps(run, count, publishes=1, wait=True):
    """The oldest token's age in each batch. The trainer is slower than the pool."""
    ages = []
    for _ in range(count):
        ages.append(max(run.ages(run.next_batch())[1]))
        run.train(100)
        for _ in range(publishes):
            run.publish(wait)
    return ages


@pytest.mark.parametrize(
    ("publishes", "wait", "options", "ages"),
    [
        (1, True, {}, [0, 1, 2, 2, 2]),
        (1, False, {}, [0, 1, 2, 2, 2]),
        (0, True, {}, [0, 0, 0, 0, 0]),
        (3, True, {}, [0, 3, 6, 6, 6]),
        (1, True, {"max_staleness": 1}, [0, 1, 1, 1, 1]),
    ],
)
def test_work_starts_as_early_as_the_bound_allows_and_none_is_wasted(
    publishes, wait, options, ages
):
    run = Run(0, 2, 4, **options)
    assert steps(run, 5, publishes, wait) == ages
    assert not any(batch.report.wasted_tokens or batch.report.restarted for batch in run.batches)


@pytest.mark.parametrize("publishes", [1, 6], ids=["all are listed", "some are retired unseen"])
def test_ages_leave_out_the_revisions_that_a_resume_removed(publishes):
    run = Run(0, 2, 4)
    steps(run, 1)
    saved = run.checkpoint()
    steps(run, 3)
    run.crash(saved)
    assert steps(run, 5, publishes) == [publishes * age for age in (0, 1, 2, 2, 2)]


@pytest.mark.parametrize("reloads", [False, True], ids=["the same trainer", "through its state"])
def test_carried_tokens_age_by_one_at_the_first_publish_after_a_resume(reloads):
    run = Run(0, 0, 2, keep_rate=0.5, partial=True, max_staleness=1, refill=3)
    steps(run, 1)
    saved = run.checkpoint()
    steps(run, 3)
    run.crash(saved)
    run.next_batch()
    run.publish()
    if reloads:
        loaded = state.parse(json.loads(run.checkpoint()[0]))
        prompts = {draw.number: Prompt([1], draw.number) for draw in loaded.draws}
        run.account = state.restore(loaded, run.new_account(), "terms", prompts)
        assert run.account.skipped[run.revisions["s1"]] == 0
    true, said = run.ages(run.next_batch())
    assert said == true
    assert max(true) == 1


def test_a_publish_that_fails_holds_up_no_batch():
    run = Run(0, 1, 2)
    run.next_batch()
    run.publish(wait=False)
    run.look()
    run.plan.ask()
    run.coming, run.trained = [], 0
    run.look()
    run.start()
    assert {draw.batch for draw in run.running.values()} == {1, 2}


def test_each_draw_names_the_batch_that_it_is_for():
    run = Run(0, 2, 2)
    run.next_batch()
    assert [(draw.number, draw.batch) for draw in run.account.open.values()] == [
        (2, 1),
        (3, 1),
        (4, 2),
        (5, 2),
    ]


def test_only_a_lucky_keep_rate_starts_draws_again_and_it_starts_few():
    run = Run(1, 2, 16, keep_rate=0.4)
    assert max(steps(run, 30)) == 2
    restarted = sum(batch.report.restarted for batch in run.batches)
    assert 0 < restarted < 0.05 * run.account.position

    exact = Run(1, 2, 16, keep_rate=0.4, refill=1)
    steps(exact, 10)
    assert not any(batch.report.restarted for batch in exact.batches)
