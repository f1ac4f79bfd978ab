"""Prefill/decode through real processes, on sim with its NIXL-style hand-over.

A sim's tokens depend on the weights behind its KV, so `made_by` also exposes a stale hand-over.
"""

import os
import signal

import pytest

from rollpool import RollpoolError
from rollpool.engine.sim.tokens import made_by
from rollpool.engine.sim.weights import fingerprint
from rollpool.v1.resources_pb2 import REPLICA_MODE_DECODE as DECODE
from rollpool.v1.resources_pb2 import REPLICA_MODE_PLAIN as PLAIN
from rollpool.v1.resources_pb2 import REPLICA_MODE_PREFILL as PREFILL
from tests.support.models import adapter, checkpoint, micro_model
from tests.support.sim_pool import SimEngines, set_routing
from tests.support.waiting import wait_until

PROMPT = list(range(20, 320))
TOKENS = 100


@pytest.fixture
def create(stack, request):
    jobs = []

    def create(tuning="full", **replicas):
        # A model for each tuning, so that no test inherits another's shared pool.
        model = micro_model(seed=int(tuning == "lora"))
        replicas = replicas or {"prefill_replicas": 1, "decode_replicas": 1}
        name = request.node.name[-100:]
        jobs.append(
            stack.client().create_job(name, base_model=str(model), tuning=tuning, **replicas)
        )
        jobs[-1].wait_ready(timeout=60)
        return jobs[-1], model

    yield create
    for job in jobs:
        job.delete()
    stack.write_config({})


def sample(job, prompt=PROMPT, **options):
    return job.sample(prompt, max_tokens=TOKENS, ignore_eos=True, **options)


def assert_made_by(future, *weights, prompt=PROMPT):
    for sequence in future.result(60).sequences:
        assert len(sequence.token_ids) == TOKENS
        tokens, logprobs = sequence.token_ids.tolist(), sequence.logprobs.tolist()
        assert all(made_by(fingerprint(*weights), prompt, tokens, logprobs))


@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_kv_is_handed_over_and_never_crosses_a_weight_change(create, tuning):
    job, model = create(tuning)
    prefill, decode = SimEngines(job, mode=PREFILL), SimEngines(job, mode=DECODE)
    assert_made_by(sample(job, n=4), model)
    assert (prefill.stat("generated_tokens"), decode.stat("generated_tokens")) == ([4], [400])
    assert prefill.stat("prefilled_tokens")[0] >= len(PROMPT)
    assert decode.stat("prefilled_tokens")[0] <= 4
    assert decode.stat("transferred_tokens")[0] >= len(PROMPT) - 1

    weights = {"base": (model,)}
    for seed in (1, 2):
        folder = (checkpoint if tuning == "full" else adapter)(model, seed)
        job.publish(f"r{seed}", folder)
        weights[f"r{seed}"] = (folder,) if tuning == "full" else (model, folder)
    mixed = [(name, sample(job, n=2, revision=name)) for name in [*weights] * 4]
    for name, future in mixed:
        assert_made_by(future, *weights[name])
    assert decode.stat("prefilled_tokens")[0] <= 4 + 24


@pytest.mark.parametrize("leg", [PREFILL, DECODE], ids=["prefill", "decode"])
@pytest.mark.parametrize("loss", ["error", pytest.param("death", marks=pytest.mark.slow)])
def test_the_loss_of_either_leg_is_retried(stack, create, leg, loss):
    job, model = create()
    engine = SimEngines(job, mode=leg)
    if loss == "error":
        engine.faults(http_500={"count": 2})
        future = sample(job, n=3)
    else:
        engine.faults(stall={"after_tokens": 0 if leg == PREFILL else 70})
        future = sample(job, n=3)
        wait_until(lambda: engine.stat("running") == [3])
        os.kill(stack.engine_pids()[engine.urls[0]], signal.SIGKILL)
    assert_made_by(future, model)
    if loss == "error":
        assert engine.stat("calls")[0]["/inference/v1/generate"] >= 3 + 2


def test_a_cancel_in_the_first_leg_frees_both_replicas(stack, create):
    job, model = create()
    set_routing(stack, job, max_in_flight=1)
    prefill = SimEngines(job, mode=PREFILL)
    prefill.faults(stall={})
    future = sample(job)
    wait_until(lambda: prefill.stat("running") == [1])
    future.cancel()
    assert future.result(30).sequences[0].finish_reason == "cancelled"
    prefill.faults()
    assert_made_by(sample(job), model)


@pytest.mark.slow
def test_decode_buckets_bound_and_place_the_second_leg(stack, create):
    job, model = create(prefill_replicas=1, decode_replicas=2)
    decode = SimEngines(job, mode=DECODE)
    buckets = [
        {"id": str(tokens), "stage": "decode", "max_sequence_tokens": tokens, "worker_ids": [url]}
        for tokens, url in zip((200, 400), decode.urls, strict=True)
    ]
    set_routing(stack, job, buckets=buckets)
    assert_made_by(sample(job, PROMPT[:100], n=2), model, prompt=PROMPT[:100])
    assert_made_by(sample(job, n=3), model)
    assert decode.stat("sequences") == [2, 3]
    with pytest.raises(RollpoolError, match="no decode bucket fits 301 input tokens"):
        sample(job, [*PROMPT, 20]).result(20)


@pytest.mark.slow
def test_a_pool_turns_disaggregated_and_back_while_it_runs(create):
    job, model = create(sampler_replicas=1)
    plain = SimEngines(job, mode=PLAIN)
    plain.faults(stall={"after_tokens": 70})
    running = sample(job, n=2)
    wait_until(lambda: plain.stat("running") == [2])

    job.update(sampler_replicas=0, prefill_replicas=1, decode_replicas=1)
    wait_until(lambda: SimEngines(job, mode=DECODE).urls, timeout=60)
    decode = SimEngines(job, mode=DECODE)
    served = decode.counter("transferred_tokens")
    assert_made_by(sample(job, PROMPT[::-1]), model, prompt=PROMPT[::-1])
    assert served()[0] >= len(PROMPT) - 1
    assert_made_by(running, model)

    job.update(sampler_replicas=1, prefill_replicas=0, decode_replicas=0)
    wait_until(lambda: [r.mode for r in job.pool().replicas] == [PLAIN], timeout=60)
    assert_made_by(sample(job), model)
