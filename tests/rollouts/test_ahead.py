"""`batches` through real services. tests/rollouts/test_plan.py has its decisions."""

import functools
import json
import threading

import pytest

from rollpool import Prompt, RollpoolError, ShortBatchError
from rollpool.client.pool_managers import PoolManagers
from rollpool.client.rollouts.prompts import PromptSource
from rollpool.client.rollouts.user_code import UserCode
from rollpool.common.errors import invalid
from rollpool.engine.sim.tokens import made_by
from rollpool.engine.sim.weights import fingerprint
from tests.support.models import adapter, micro_model
from tests.support.rollouts import by_index, numbered, pieces, places
from tests.support.waiting import async_wait_until, wait_until

pytestmark = pytest.mark.slow


def publish(job, step, seed=None, wait=True):
    weights = adapter(micro_model(), step if seed is None else seed)
    return job.publish(f"s{step}", weights, wait=wait)


def but_every_third(prompt, sequence):
    return sequence.index if prompt.data % 3 else 0


def true_ages(batch, newest, seeds=()):
    """Each sampled token's, from the weights that really made it."""
    ages = []
    for turn in (turn for group in batch.groups for turns in group.turns for turn in turns):
        for revision, context, tokens, logprobs in pieces(turn.prompt_token_ids, turn.sequence):
            step = int(revision[1:])
            weights = adapter(micro_model(), dict(seeds).get(step, step))
            assert all(made_by(fingerprint(micro_model(), weights), context, tokens, logprobs))
            ages += [newest - step] * len(tokens)
    arrays = batch.arrays()
    assert arrays["staleness"][arrays["loss_mask"]].tolist() == ages
    return ages


def check_books(batches):
    reports = [batch.report for batch in batches]
    closed = sum(report.kept + report.filtered + report.failed for report in reports)
    assert closed == places(batches[-1])[-1] + 1
    assert sum(report.drawn for report in reports) == closed + reports[-1].carried_over
    assert min(report.wasted_tokens for report in reports) >= 0


async def two_turns(prompt, context):
    first = await context.sample(prompt.token_ids)
    await context.sample([*prompt.token_ids, *first.token_ids.tolist(), 1])
    return but_every_third(prompt, first)


@pytest.mark.parametrize(
    ("ahead", "wait", "options"),
    [
        (0, False, {"reward": but_every_third}),
        (2, True, {"reward": but_every_third}),
        (2, False, {"reward": but_every_third}),
        (1, False, {"reward": but_every_third, "follow_latest": True, "refill": 8}),
        (2, True, {"episode": two_turns}),
    ],
)
def test_the_same_prompts_come_however_far_ahead_and_no_token_is_too_old(job, ahead, wait, options):
    publish(job, 0)
    batches = []
    for step, batch in enumerate(job.rollouts(numbered(13), n=2, **options).batches(2, ahead)):
        assert batch.revision == f"s{step}"
        assert max(true_ages(batch, step)) == batch.report.max_staleness <= ahead
        batches.append(batch)
        last = publish(job, step + 1, wait=wait)
    assert (last if wait else last.result()).name == "s4"
    assert [places(batch) for batch in batches] == [[1, 2], [4, 5], [7, 8], [10, 11]]
    check_books(batches)


def test_the_next_batches_are_sampled_and_scored_while_the_trainer_computes(job):
    def reward(prompt, sequence):
        scored.add(prompt.data)
        return sequence.index

    scored = set()
    publish(job, 0)
    rollouts = job.rollouts(numbered(), n=2, reward=reward)
    loop = rollouts.batches(groups=2, ahead=2)
    first, saved = next(loop), rollouts.state_dict()
    assert (first.report.trained_s, first.report.bottleneck) == (0, "sampling")
    while len(scored) < 6:  # it never sleeps, nor calls the client
        sum(range(1000))
    assert scored == {*range(6)}
    assert rollouts.state_dict() == saved
    publish(job, 1)
    second = next(loop)
    assert set(true_ages(second, 1)) == {1}
    assert second.report.trained_s > 0
    assert f"{second.report.bottleneck} is the bottleneck" in str(second.report)


def stalling_after(count, engine, first_done):
    """Prompts of which all but the first `count` never end, once those have been scored."""
    for prompt in numbered():
        if prompt.data == count:
            first_done.wait()
            engine.faults(stall={})
        yield prompt


def noting(event):
    def reward(prompt, sequence):
        event.set()
        return sequence.index

    return reward


def test_leaving_the_loop_empties_the_engine_and_loses_no_prompt(job, engine):
    scored = threading.Event()
    rollouts = job.rollouts(stalling_after(1, engine, scored), n=2, reward=noting(scored))
    for first in rollouts.batches(groups=1, ahead=2):
        assert places(first) == [0]
        wait_until(lambda: engine.stats()["running"] == 4)
        break
    wait_until(lambda: not engine.stats()["running"])
    engine.faults()
    following = rollouts.next_batch(groups=3)
    assert places(following) == [1, 2, 3]
    check_books([first, following])


async def test_the_async_loop_can_be_left_and_entered_again(async_job, engine):
    scored = threading.Event()
    rollouts = async_job.rollouts(stalling_after(1, engine, scored), n=2, reward=noting(scored))
    async for first in rollouts.batches(groups=1, ahead=2):
        assert places(first) == [0]
        await async_wait_until(lambda: engine.stats()["running"] == 4)
        break
    await async_wait_until(lambda: not engine.stats()["running"])
    engine.faults()
    async for second in rollouts.batches(groups=2, ahead=1):
        assert places(second) == [1, 2]
        break
    third = await rollouts.next_batch(groups=2)
    assert places(third) == [3, 4]
    check_books([first, second, third])


@pytest.mark.parametrize("restarts", [True, False], ids=["a new trainer", "in the same loop"])
def test_a_resumed_run_takes_each_prompt_once_and_no_abandoned_token(job, restarts):
    def start():
        rollouts = job.rollouts(list(numbered(60)), n=2, reward=but_every_third)
        return rollouts, rollouts.batches(groups=2, ahead=2)

    publish(job, 0)
    rollouts, loop = start()
    batches = [next(loop)]
    publish(job, 1)
    saved = json.dumps(rollouts.state_dict())
    for step in (2, 3):
        next(loop)
        publish(job, step)

    if restarts:
        abandoned, (rollouts, loop) = loop, start()
    job.resume("s1", adapter(micro_model(), 1))
    rollouts.load_state_dict(json.loads(saved))
    for step in (1, 2, 3):
        batches.append(next(loop))
        assert max(true_ages(batches[-1], step, {2: 12, 3: 13})) <= step - 1
        publish(job, step + 1, seed=step + 11)
    assert [places(batch) for batch in batches] == [[1, 2], [4, 5], [7, 8], [10, 11]]
    check_books(batches)
    if restarts:
        abandoned.close()


def test_revisions_that_are_retired_between_two_batches_count_towards_the_age(job):
    def reward(prompt, sequence):
        scored.add(prompt.data)
        return sequence.index

    scored = set()
    job.update(keep_revisions=1)
    job.resume("s0", adapter(micro_model(), 0))
    loop = job.rollouts(numbered(), n=2, reward=reward).batches(groups=1, ahead=1)
    next(loop)
    wait_until(lambda: 1 in scored)
    publish(job, 1)
    publish(job, 2)
    wait_until(lambda: len(job.revisions()) == 2)
    assert set(true_ages(next(loop), 2)) == {2}


def test_a_rewind_between_batches_takes_its_tokens_out_of_the_next(job):
    publish(job, 0)
    publish(job, 1)
    loop = job.rollouts(numbered(), n=2, reward=by_index).batches(groups=2, ahead=2)
    next(loop)
    job.rewind("s0")
    publish(job, 1, seed=9)
    batch = next(loop)
    assert (places(batch), set(true_ages(batch, 1, {1: 9}))) == ([2, 3], {0})


def test_a_rewind_that_no_batch_saw_adds_nothing_to_the_age_of_older_tokens(job):
    publish(job, 0)
    rollouts = job.rollouts(numbered(), n=2, reward=by_index)
    for step in 1, 2:
        publish(job, step)
    job.rewind("s0")
    publish(job, 1, seed=9)
    assert [(each.number, each.skipped_numbers) for each in job.revisions()][1:] == [(1, 0), (4, 2)]
    assert rollouts.next_batch(2, revision="s0").staleness == {"s0": 1}


@pytest.mark.parametrize("fails", [False, True])
def test_a_publish_under_way_counts_and_work_that_needs_it_waits(job, monkeypatch, fails):
    def reward(prompt, sequence):
        revisions[prompt.data] = sequence.spans[0].revision
        return sequence.index

    async def call(pool_managers, method, request, **timing):
        if method == "PublishRevision":
            await async_wait_until(arrived.is_set, timeout=120)
            if fails:
                raise invalid("these weights are refused")
        return await real_call(pool_managers, method, request, **timing)

    revisions, arrived, real_call = {}, threading.Event(), PoolManagers.call
    publish(job, 0)
    loop = job.rollouts(numbered(), n=2, reward=reward).batches(groups=1, ahead=1)
    next(loop)
    monkeypatch.setattr(PoolManagers, "call", call)
    coming = publish(job, 1, wait=False)
    second = next(loop)
    assert (second.revision, set(true_ages(second, 1)), coming.done()) == ("s1", {1}, False)
    arrived.set()
    wait_until(lambda: 2 in revisions)
    assert revisions == {0: "s0", 1: "s0", 2: "s0" if fails else "s1"}
    assert set(true_ages(next(loop), 0 if fails else 1)) == {0}


def test_an_episode_that_outlives_its_revision_goes_on_with_the_newest(job):
    async def episode(prompt, context):
        await context.sample(prompt.token_ids)
        if prompt.data == 1:
            paused.add(context.member)
            await async_wait_until(retired.is_set)
            await context.sample(prompt.token_ids)
        return context.member

    paused, retired = set(), threading.Event()
    job.update(keep_revisions=1)
    publish(job, 0)
    loop = job.rollouts(numbered(2), n=2, episode=episode).batches(groups=1, ahead=1)
    next(loop)
    wait_until(lambda: len(paused) == 2)
    publish(job, 1)
    wait_until(lambda: len(job.revisions()) == 2)
    retired.set()
    batch = next(loop)
    assert (places(batch), set(true_ages(batch, 1))) == ([1], {0, 1})


def test_an_evaluation_in_the_loop_is_left_alone(job):
    held_out = job.rollouts(numbered(), n=2, reward=by_index)
    for step, batch in enumerate(job.rollouts(numbered(4), n=2, reward=by_index).batches(2, 2)):
        publish(job, step)
        assert places(batch) == [2 * step, 2 * step + 1]
        assert set(true_ages(held_out.next_batch(groups=1), step)) == {0}
    assert step == 1


def test_what_is_left_at_the_end_of_the_data_is_still_to_come(job, caplog):
    rollouts = job.rollouts(numbered(5), n=2, reward=by_index)
    batches = list(rollouts.batches(groups=2, ahead=2))
    assert [places(batch) for batch in batches] == [[0, 1], [2, 3]]
    assert "ended with 1 of a batch's 2 groups" in caplog.text
    check_books([*batches, rollouts.next_batch(groups=1)])


def test_a_fault_in_the_data_waits_for_the_batch_that_needs_it(job, monkeypatch):
    def prompts():
        yield from numbered(5)
        looked.wait()
        raise OSError("the disk is gone")

    def at_fault(source, place):
        """The fault comes at the worst moment: just after a look that found none."""
        answer = real(source, place)
        if place == 5 and not looked.is_set():
            looked.set()
            wait_until(lambda: real(source, place))
        return answer

    looked, real = threading.Event(), PromptSource.at_fault
    monkeypatch.setattr(PromptSource, "at_fault", at_fault)
    loop = job.rollouts(prompts(), n=2, reward=by_index).batches(groups=2, ahead=3)
    assert [places(next(loop)), places(next(loop))] == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="the disk is gone"):
        next(loop)


def test_each_batch_has_its_own_budget_of_draws(job):
    def reward(prompt, sequence):
        return sequence.index if prompt.data in (2, 5, 9) else 0

    rollouts = job.rollouts(numbered(), n=2, reward=reward)
    loop = rollouts.batches(groups=1, ahead=2, max_draws=3)
    assert [places(next(loop)), places(next(loop))] == [[2], [5]]
    with pytest.raises(ShortBatchError) as raised:
        next(loop)
    assert (raised.value.reason, raised.value.batch.report.filtered) == ("DRAW_BUDGET_SPENT", 3)
    assert places(rollouts.next_batch(groups=1)) == [9]


def test_a_timeout_ends_the_loop_and_its_work(job, engine):
    engine.faults(stall={})
    rollouts = job.rollouts(numbered(), n=2, reward=by_index)

    def times_out():
        with pytest.raises(RollpoolError) as raised:
            next(rollouts.batches(groups=1, ahead=1, timeout=0.3))
        return raised.value.reason == "BATCH_TIMEOUT"

    wait_until(times_out)
    wait_until(lambda: not engine.stats()["running"])
    engine.faults()
    assert places(rollouts.next_batch(groups=2)) == [0, 1]


def test_ctrl_c_as_a_batch_is_handed_over_loses_none_of_it(job):
    def interrupt(run, call):
        rollouts._run = run
        run(call)
        raise KeyboardInterrupt

    rollouts = job.rollouts(numbered(), n=2, reward=but_every_third)
    loop = rollouts.batches(groups=2, ahead=2)
    first = next(loop)
    rollouts._run = functools.partial(interrupt, rollouts._run)
    with pytest.raises(KeyboardInterrupt):
        next(loop)
    second = rollouts.next_batch(groups=2)
    assert places(second) == [4, 5]
    check_books([first, second])


def test_an_error_while_the_trainer_works_is_raised_when_it_comes_back(job):
    rollouts = job.rollouts(numbered(), n=2, reward=by_index)
    loop = rollouts.batches(groups=1, ahead=1)
    next(loop)
    job.delete()
    with pytest.raises(RollpoolError, match=job.job_id):
        next(loop)
    saved = rollouts.state_dict()
    assert [draw["number"] for draw in saved["draws"]] == [*range(1, saved["position"])]


@pytest.mark.parametrize(
    ("options", "ahead", "message"),
    [
        ({}, -1, "ahead must be a whole number"),
        ({}, True, "ahead must be a whole number"),
        ({}, 1000, "at most 64"),
        ({"accept": "first"}, 1, 'accept="first" cannot be used with ahead'),
        ({"batch": 0}, 1, "rollouts do not take batch"),
    ],
)
def test_what_cannot_work_is_refused_before_the_loop(job, options, ahead, message):
    with pytest.raises(RollpoolError, match=message):
        job.rollouts(numbered(), n=2, reward=by_index, **options).batches(2, ahead)


def test_only_an_episode_can_do_without_token_ids(job):
    async def episode(prompt, context):
        return (await context.sample([prompt.data, 1])).index

    assert places(job.rollouts([Prompt(data=20)], n=2, episode=episode).next_batch(1)) == [20]
    with pytest.raises(ShortBatchError, match="has no token ids"):
        job.rollouts([Prompt(data=20)], n=2, reward=by_index).next_batch(1)


@pytest.mark.parametrize(
    ("given", "deadline_s", "episode_s"),
    [({}, 7200, 7200), ({"deadline_s": 500, "episode_timeout_s": 600}, 500, 600)],
)
def test_default_time_limits_allow_for_the_batches_in_front(
    job, monkeypatch, given, deadline_s, episode_s
):
    def sample(prompt, **options):
        limits.add(("request", options["deadline_s"]))
        return real_sample(prompt, **options)

    def call(code, name, function, arguments, timeout_s, **options):
        limits.add((name, timeout_s))
        return real_call(code, name, function, arguments, timeout_s, **options)

    limits, real_sample, real_call = set(), job._job._sample, UserCode.call
    monkeypatch.setattr(job._job, "_sample", sample)
    monkeypatch.setattr(UserCode, "call", call)
    next(job.rollouts(numbered(), n=2, episode=two_turns, **given).batches(1, ahead=1))
    assert limits == {("request", deadline_s), ("episode", episode_s)}
