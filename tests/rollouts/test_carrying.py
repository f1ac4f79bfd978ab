import asyncio
import json

import pytest

from rollpool import RollpoolError, Span
from rollpool.engine.sim.tokens import made_by
from rollpool.engine.sim.weights import fingerprint
from tests.support.models import adapter, micro_model
from tests.support.rollouts import by_index, numbered, pieces, places, sequences
from tests.support.waiting import async_wait_until

PARTIAL = {"n": 2, "reward": by_index, "partial": True, "max_tokens": 100, "ignore_eos": True}


async def publish(job, *seeds):
    for seed in seeds:
        await job.publish(f"r{seed}", adapter(micro_model(), seed))


async def interrupt(rollouts, engine, after_tokens):
    """Starts a batch of one group of two, and cancels it once each has made `after_tokens` more."""
    target = engine.stats()["generated_tokens"] + 2 * after_tokens
    engine.faults(stall={"after_tokens": after_tokens})
    batch = asyncio.create_task(rollouts.next_batch(groups=1))
    await async_wait_until(lambda: engine.stats()["generated_tokens"] == target)
    batch.cancel()
    await asyncio.wait([batch])
    await async_wait_until(lambda: not engine.stats()["running"])
    engine.faults()


async def test_a_sample_interrupted_at_60_and_90_ends_at_100_with_true_spans(async_job, engine):
    rollouts = async_job.rollouts(numbered(), **PARTIAL, top_logprobs=2)
    for seed, after_tokens in ((1, 60), (2, 30)):
        await publish(async_job, seed)
        await interrupt(rollouts, engine, after_tokens)
    await publish(async_job, 3)
    batch = await rollouts.next_batch(groups=1)

    assert (places(batch), batch.report.generated_tokens) == ([0], 200)
    for index, sequence in enumerate(sequences(batch)):
        assert sequence.spans == [Span("r1", 0, 60), Span("r2", 60, 90), Span("r3", 90, 100)]
        assert (sequence.index, sequence.finish_reason) == (index, "length")
        assert sequence.top_token_ids.shape == sequence.top_logprobs.shape == (100, 2)
        for revision, *piece in pieces(batch.groups[0].prompt.token_ids, sequence):
            weights = fingerprint(micro_model(), adapter(micro_model(), int(revision[1:])))
            assert all(made_by(weights, *piece))


@pytest.mark.parametrize(
    ("options", "first_span"),
    [
        ({"max_staleness": 2}, Span("r1", 0, 60)),
        ({"max_staleness": 1}, Span("r3", 0, 100)),
        ({"max_staleness": 2, "partial": False}, Span("r3", 0, 100)),
    ],
)
async def test_tokens_go_on_only_with_partial_and_within_max_staleness(
    async_job, engine, options, first_span
):
    await async_job.update(keep_revisions=1)
    rollouts = async_job.rollouts(numbered(), **PARTIAL | options)
    await publish(async_job, 1)
    await interrupt(rollouts, engine, 60)
    await publish(async_job, 2, 3)
    await async_wait_until(lambda: only_newest_is_left(async_job))
    batch = await rollouts.next_batch(groups=1)
    assert [sequence.spans[0] for sequence in sequences(batch)] == [first_span] * 2
    assert batch.report.wasted_tokens == (0 if first_span.revision == "r1" else 120)


async def only_newest_is_left(job):
    return len(await job.revisions()) == 2


async def test_a_restored_trainer_goes_on_from_saved_tokens_but_not_from_rewound_ones(
    async_job, engine
):
    async def first_span(saved):
        rollouts = async_job.rollouts(numbered(), **PARTIAL, max_staleness=9)
        rollouts.load_state_dict(saved)
        return sequences(await rollouts.next_batch(groups=1))[0].spans[0]

    await publish(async_job, 1, 2)
    rollouts = async_job.rollouts(numbered(), **PARTIAL)
    await interrupt(rollouts, engine, 60)
    saved = json.loads(json.dumps(rollouts.state_dict()))
    await publish(async_job, 3)
    assert await first_span(saved) == Span("r2", 0, 60)
    await async_job.rewind("r1")
    await async_job.publish("r2", adapter(micro_model(), 7))
    assert await first_span(saved) == Span("r2", 0, 100)


@pytest.mark.parametrize("refill", ["auto", 1, 8])
def test_a_trainer_restarted_mid_batch_counts_each_prompt_once(job, refill):
    def reward(prompt, sequence):
        if prompt.data == 13 and not saved:
            saved.append(json.loads(json.dumps(rollouts.state_dict())))
        return 1 / (prompt.data % 7) * (sequence.index if prompt.data % 3 else 0)

    def summary(batch):
        tokens = [sequence.token_ids.tolist() for sequence in sequences(batch)]
        return places(batch), batch.report.filtered, batch.report.failed, tokens

    saved, rollouts = [], job.rollouts(numbered(), n=2, reward=reward, refill=refill)
    first = rollouts.next_batch(groups=2, max_draws=8)
    expected = rollouts.next_batch(groups=6)
    assert places(first) + places(expected) == [1, 2, 4, 5, 8, 10, 11, 13]

    restarted = job.rollouts(numbered(), n=2, reward=reward, refill=refill)
    restarted.load_state_dict(saved[0])
    second = restarted.next_batch(groups=6)
    assert summary(second) == summary(expected)
    reports = [first.report, second.report]
    closed = sum(report.kept + report.filtered + report.failed for report in reports)
    assert closed == 14 == sum(report.drawn for report in reports) - second.report.carried_over


def test_a_state_goes_back_in_a_list_and_refuses_other_data(job):
    data = list(numbered(6))
    rollouts = job.rollouts(data, n=2, reward=by_index)
    rollouts.next_batch(groups=2)
    saved = rollouts.state_dict()
    rollouts.next_batch(groups=2)
    rollouts.load_state_dict(saved)
    assert places(rollouts.next_batch(groups=2)) == [2, 3]

    for other, message in ((data[::-1], "same order"), (data[:1], "has only 1")):
        with pytest.raises(RollpoolError, match=message):
            job.rollouts(other, n=2, reward=by_index).load_state_dict(saved)
    spoilt = job.rollouts(reversed(data), n=2, reward=by_index)
    for message in ("same order", "already been read"):
        with pytest.raises(RollpoolError, match=message):
            spoilt.load_state_dict(saved)
    with pytest.raises(RollpoolError, match="make new rollouts"):
        spoilt.next_batch(groups=1)
