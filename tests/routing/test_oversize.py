"""A request that needs a budget to itself gets it, although other work never lets up."""

import pytest

from tests.support.models import micro_model
from tests.support.sim_pool import SimEngines, set_routing
from tests.support.stack import start_stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

CONTEXT = 4096


@pytest.mark.parametrize(
    ("kv_tokens", "routing"),
    [(CONTEXT, {}), (1_000_000, {"buckets": [{"id": "b", "max_pending_prefill_tokens": 128}]})],
    ids=["kv", "pending prefill"],
)
def test_an_oversize_request_runs_under_steady_traffic(tmp_path, kv_tokens, routing):
    flags = ["--sim-kv-tokens", kv_tokens, "--max-model-len", CONTEXT]
    with start_stack(tmp_path, devices=1, engine_args=[*flags, "--sim-step-s", 0.02]) as stack:
        client, model = stack.client(), str(micro_model())
        steady, big = (client.create_job(name, base_model=model, tuning="lora") for name in "ab")
        steady.wait_ready(timeout=60)
        set_routing(stack, steady, **routing)
        engine = SimEngines(steady)
        # A long backlog, with lengths so mixed that the replica never empties by chance.
        traffic = [
            steady.sample(
                [20 + i % 400, 20 + i // 400] * 25, max_tokens=20 + i % 37, ignore_eos=True
            )
            for i in range(3000)
        ]
        wait_until(lambda: sum(engine.stat("sequences")) > 100)

        result = big.sample([17] * (CONTEXT - 50), max_tokens=4, ignore_eos=True).result(60)

        assert len(result.sequences[0].token_ids) == 4
        assert not all(future.done() for future in traffic)
        resumed = engine.counter("sequences")
        wait_until(lambda: sum(resumed()) > 20)
