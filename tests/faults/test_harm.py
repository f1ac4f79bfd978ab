"""One request or replica must not harm the rest, or wait for ever."""

import json

import pytest
import redis

from rollpool import RollpoolError
from tests.support import models, workload
from tests.support.stack import start_stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

POISON = 7


def test_a_prompt_that_kills_engines_fails_and_the_other_hundred_finish(tmp_path):
    faults = json.dumps({"poison": {"token": POISON}})
    with start_stack(tmp_path, engine_args=["--sim-speed=5", f"--sim-faults={faults}"]) as stack:
        job = workload.create_job(stack.client(), replicas=2)
        work = workload.start(job, 50, 20)
        poison = job.sample([20, POISON], max_tokens=20)
        work |= workload.start(job, 50, 20)
        store = redis.Redis.from_url(stack.redis.url)
        strikes = f"rollpool:{{{job.info().pool_id}}}:strikes"
        wait_until(lambda: max(map(int, store.hvals(strikes)), default=0) >= 2, timeout=60)
        stack.dispatcher.restart()
        with pytest.raises(RollpoolError) as caught:
            poison.result(timeout=120)
        assert caught.value.reason == "REQUEST_KILLS_ENGINES"
        workload.finish(work, 20)
        assert not store.exists(strikes)


def test_only_a_replica_that_makes_no_tokens_loses_its_work(tmp_path):
    with start_stack(tmp_path, agents=0) as stack:
        stack.add_agent("--stall-timeout-s=3", engine_args=())
        client = stack.client()
        job = workload.create_job(client, replicas=2)
        loading = workload.create_job(client, "loading", "full")
        (stalled, busy), [slow] = workload.engine_urls(job), workload.engine_urls(loading)
        pids = stack.engine_pids()
        workload.set_faults(stalled, stall={})
        workload.set_faults(busy, slow_probes={"seconds": 10})
        workload.set_faults(slow, slow_load={"seconds": 6})
        loading.publish("one", models.checkpoint(models.micro_model(), 1))
        waiting = loading.sample([20, 21], max_tokens=4)
        workload.finish(workload.start(job, 8, 800), 800)
        assert waiting.result(timeout=60).revision == "one"
        survivors = set(stack.engine_pids().values())
        assert pids[stalled] not in survivors and {pids[busy], pids[slow]} <= survivors


def test_a_pool_that_cannot_start_shows_the_engines_own_error(tmp_path):
    faults = json.dumps({"fail_start": {"message": "CUDA out of memory"}})
    with start_stack(tmp_path, engine_args=[f"--sim-faults={faults}"]) as stack:
        job = stack.client().create_job("job", str(models.micro_model()), "lora")
        with pytest.raises(RollpoolError, match="CUDA out of memory") as caught:
            job.sample([20, 21], max_tokens=4).result(timeout=60)
        assert caught.value.reason == "POOL_CANNOT_START"
