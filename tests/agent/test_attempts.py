"""Attempts through a real agent and `sim`. The tests share one engine and clear their faults."""

import itertools
import math
from array import array

import pytest
import pytest_asyncio

from rollpool.engine.sim.tokens import made_by
from rollpool.engine.sim.weights import fingerprint
from rollpool.v1 import sampler_pb2, sampler_pb2_grpc
from rollpool.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Sequence
from tests.agent.rig import PROMPT, assignment, start_agent
from tests.support.models import EOS, micro_model
from tests.support.waiting import async_wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")
epochs = itertools.count(10)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def agent():
    flags = ["--sim-speed=10", "--sim-length-median=20", "--sim-length-max=60"]
    async with start_agent(*(f"--engine-arg={flag}" for flag in flags)) as agent:
        await agent.serve(assignment(micro_model(generation_config=True)))
        yield agent


@pytest_asyncio.fixture(loop_scope="module")
async def reader(agent):
    reader = await agent.reader(next(epochs))
    await reader.send(forget_ids=list(reader.held))
    await reader.state("READY")
    await reader.faults()
    return reader


def on_base(prompt, ids, logprobs):
    return all(made_by(fingerprint(micro_model(generation_config=True)), prompt, ids, logprobs))


async def engine_is_idle(reader):
    stats = await reader.stats()
    return not stats["running"] and not stats["waiting"]


async def test_a_sequence_has_the_engines_tokens_with_one_logprob_each(reader):
    outcome = await reader.sample(max_tokens=100)
    assert (outcome.end, outcome.sequence.finish_reason) == ("FINISHED", FINISH_REASON_LENGTH)
    assert len(outcome.ids) == sum(each.token_count for each in outcome.progress) == 100
    assert on_base(PROMPT, outcome.ids, outcome.logprobs)
    assert {each.load_id for each in outcome.progress} == {reader.replicas["r"].load_id}


async def test_the_end_of_sequence_token_is_kept_and_named(reader):
    outcome = await reader.sample(max_tokens=100, ignore_eos=False)
    assert outcome.sequence.finish_reason == FINISH_REASON_STOP
    assert outcome.sequence.stop_token_id == outcome.ids[-1] in (EOS, EOS + 1)


async def test_a_stop_token_is_kept_and_named(reader):
    free = (await reader.sample()).ids
    outcome = await reader.sample(stop_token_ids=[free[3]])
    assert outcome.ids == free[: free.index(free[3]) + 1]
    assert outcome.sequence.stop_token_id == free[3]


async def test_earlier_tokens_follow_the_prompt_and_count_against_the_limit(reader):
    prior = Sequence(token_ids=[30] * 60, logprobs=[-1.0] * 60).SerializeToString()
    outcome = await reader.sample(max_tokens=100, attempt={"prior": prior})
    assert len(outcome.ids) == 40
    assert on_base(PROMPT + [30] * 60, outcome.ids, outcome.logprobs)
    done = await reader.sample(max_tokens=60, attempt={"prior": prior})
    assert (done.end, done.ids, done.sequence.finish_reason) == ("FINISHED", [], 2)


async def test_scoring_gives_prompt_logprobs_and_no_token(reader):
    outcome = await reader.sample(max_tokens=0, prompt_logprobs=True)
    first, *rest = array("f", outcome.progress[-1].prompt_logprobs)
    assert (outcome.end, outcome.ids, len(rest)) == ("FINISHED", [], len(PROMPT) - 1)
    assert math.isnan(first)
    assert all(logprob < 0 for logprob in rest)


@pytest.mark.parametrize("count", [1, 20])
async def test_top_logprobs_are_exactly_as_many_as_asked_for(reader, count):
    sequence = (await reader.sample(top_logprobs=count)).sequence
    assert len(sequence.top_token_ids) == len(sequence.top_logprobs) == 8 * count


@pytest.mark.parametrize(
    ("fault", "end"),
    [
        ("nan_logprob", "SPOILED"),
        ("abort", "FAILED"),
        ("no_finish_reason", "FAILED"),
        ("http_500", "FAILED"),
    ],
)
async def test_a_bad_answer_ends_its_attempt_and_spares_the_replica(reader, fault, end):
    load_id = reader.replicas["r"].load_id
    await reader.faults(**{fault: {"count": 1}})
    outcome = await reader.sample(max_tokens=50)
    assert outcome.end == end
    assert outcome.error
    assert (await reader.sample(attempt={"load_id": load_id})).end == "FINISHED"


@pytest.mark.parametrize(
    ("options", "end", "words"),
    [
        ({"max_tokens": 65533}, "REJECTED", "context of 65536"),
        ({"prompt": [20, 512]}, "REJECTED", "512 is outside"),
        ({"temperature": 50}, "REJECTED", "temperature"),
        ({"attempt": {"load_id": 1}}, "REFUSED", "restarted"),
        ({"digest": "other"}, "REFUSED", "does not hold"),
    ],
)
async def test_what_cannot_run_here_ends_with_the_cause(reader, options, end, words):
    outcome = await reader.sample(**options)
    assert (outcome.end, outcome.ids) == (end, [])
    assert words in outcome.error


async def test_a_stopped_attempt_gives_every_token_that_the_engine_made(reader):
    before = (await reader.stats())["generated_tokens"]
    attempt_id = await reader.start_long()
    await reader.send(stop_ids=[attempt_id])
    outcome = await reader.ended(attempt_id)
    assert outcome.end == "STOPPED"
    await async_wait_until(lambda: engine_is_idle(reader))
    assert len(outcome.ids) == (await reader.stats())["generated_tokens"] - before


async def test_a_stop_that_comes_with_the_start_still_stops_the_engine(reader):
    attempt_id = await reader.start(max_tokens=None)
    await reader.send(stop_ids=[attempt_id])
    assert (await reader.ended(attempt_id)).end == "STOPPED"
    await async_wait_until(lambda: engine_is_idle(reader))


async def test_a_forgotten_or_overdue_attempt_is_aborted_and_not_held(agent, reader):
    forgotten = await reader.start_long()
    await reader.start(max_tokens=None, within_s=0.1)
    await reader.send(forget_ids=[forgotten])
    await async_wait_until(lambda: engine_is_idle(reader))
    assert not reader.outcomes[forgotten].end
    assert not (await agent.reader(next(epochs))).held


async def test_a_new_reader_adopts_all_tokens_and_the_old_one_is_fenced(agent, reader):
    finished = await reader.start()
    await reader.ended(finished)
    running = await reader.start_long()

    epoch = next(epochs)
    successor = await agent.reader(epoch)
    await reader.until(lambda: reader.superseded_by == epoch)
    assert {i: each.entry_id for i, each in successor.held.items()} == {
        finished: f"{finished}-0",
        running: f"{running}-0",
    }
    assert successor.outcomes[finished].sequence == reader.outcomes[finished].sequence
    late = await agent.reader(epoch - 1)
    assert (late.superseded_by, late.held) == (epoch, {})

    await successor.send(stop_ids=[running])
    outcome = await successor.ended(running)
    assert len(outcome.ids) >= len(reader.outcomes[running].ids)
    assert on_base(PROMPT, outcome.ids, outcome.logprobs)
    await agent.reader(epoch)
    await successor.until(lambda: successor.superseded_by == epoch)


async def test_hundreds_of_attempts_at_once_all_finish(reader):
    started = [await reader.start(seed=seed) for seed in range(300)]
    assert {(await reader.ended(each)).end for each in started} == {"FINISHED"}
    await reader.replica(lambda report: not report.running_attempts)


async def test_operators_see_each_replicas_weights_and_load(agent, reader):
    await reader.sample()
    report = await reader.replica(lambda report: report.replica.load.generated_tokens)
    assert report.HasField("load_age_s")
    assert report.facts.kv_tokens and report.facts.max_sequences
    stub = sampler_pb2_grpc.SamplerServiceStub(agent.channel)
    [replica] = (await stub.ListReplicas(sampler_pb2.ListReplicasRequest())).replicas
    assert (replica.engine, replica.revisions) == ("sim", ["base"])
    assert replica.load.generated_tokens
