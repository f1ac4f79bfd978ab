"""On real vLLM, each span of a sample that crossed revisions is true to its own weights."""

import asyncio

import numpy as np
import pytest

from tests.support.engines import start_engine
from tests.support.models import adapter, checkpoint, forward_logprobs, tiny_model
from tests.support.rollouts import by_index, numbered, pieces, sequences
from tests.support.stack import start_stack
from tests.support.waiting import async_wait_until

pytestmark = pytest.mark.vllm

# Seconds of work, so that a publish or a cancel lands in the middle.
LONG = {"n": 2, "reward": by_index, "max_tokens": 1200, "ignore_eos": True}
# Past one block of the prefix cache, which could otherwise serve the next revision stale KV.
HEAD_TOKENS = 200
TOLERANCE, WRONG_WEIGHTS = 1e-3, 0.1


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with (
        start_engine("vllm", tiny_model(), "--enable-lora", "--max-loras", "2") as engine,
        start_stack(tmp_path_factory.mktemp("stack"), engine_urls=[engine.url]) as stack,
    ):
        yield stack, engine


@pytest.mark.parametrize("how", ["partial", "follow_latest"])
@pytest.mark.parametrize("tuning", ["lora", "full"])
async def test_each_span_matches_a_forward_pass_of_its_own_weights(real, tuning, how):
    (stack, engine), model = real, tiny_model()
    make = adapter if tuning == "lora" else checkpoint
    folders = {"r1": make(model, 1), "r2": make(model, 2)}

    async with stack.async_client() as client:
        job = await client.create_job(f"{tuning}-{how}", base_model=model, tuning=tuning)
        try:
            await job.publish("r1", folders["r1"])
            await job.wait_ready(timeout=120)
            target = engine.metric("generation_tokens_total") + 2 * HEAD_TOKENS
            rollouts = job.rollouts(numbered(), **LONG, **{how: True})
            coming = asyncio.create_task(rollouts.next_batch(groups=1))
            await async_wait_until(lambda: engine.metric("generation_tokens_total") >= target, 120)
            if how == "partial":
                coming.cancel()
                await asyncio.wait([coming])
            await job.publish("r2", folders["r2"])
            batch = await (rollouts.next_batch(groups=1) if how == "partial" else coming)
        finally:
            await job.delete()

    for sequence in sequences(batch):
        assert [span.revision for span in sequence.spans] == ["r1", "r2"]
        assert len(sequence.token_ids) == LONG["max_tokens"]
        for revision, context, tokens, logprobs in pieces(
            batch.groups[0].prompt.token_ids, sequence
        ):
            for name, folder in folders.items():
                weights = (model, folder) if tuning == "lora" else (folder, None)
                error = np.abs(forward_logprobs(*weights, context, tokens) - logprobs).max()
                assert error < TOLERANCE if name == revision else error > WRONG_WEIGHTS
