"""Work on `sim` engines whose every token is checked, and what the engines say they did."""

import os
import signal

import httpx

from rollpool.engine.sim.tokens import made_by
from rollpool.engine.sim.weights import fingerprint
from tests.support import models


def create_job(client, name="job", tuning="lora", replicas=1, **options):
    model = str(models.micro_model())
    job = client.create_job(name, model, tuning, sampler_replicas=replicas, **options)
    job.wait_ready(replicas, timeout=60)
    return job


def start(job, count, tokens, **options):
    """Each future, with its prompt."""
    prompts = [[20 + i % 400, 20 + i // 400] for i in range(count)]
    return {job.sample(p, max_tokens=tokens, ignore_eos=True, **options): p for p in prompts}


def finish(work, tokens, timeout=120):
    """Every sequence is whole and comes from the base weights. Returns the results."""
    weights, results = fingerprint(str(models.micro_model())), []
    for future, prompt in work.items():
        results.append(future.result(timeout=timeout))
        for sequence in results[-1].sequences:
            assert len(sequence.token_ids) == tokens
            assert all(made_by(weights, prompt, sequence.token_ids, sequence.logprobs))
    return results


def engine_urls(job):
    return [replica.engine_url for replica in job.pool().replicas]


def stats(url):
    return httpx.get(f"{url}/sim/stats", trust_env=False, timeout=30).json()


def total(job, counter):
    return sum(stats(url)[counter] for url in engine_urls(job))


def set_faults(url, **faults):
    httpx.post(f"{url}/sim/faults", json=faults, trust_env=False, timeout=30).raise_for_status()


def kill_engine(stack, url):
    os.kill(stack.engine_pids()[url], signal.SIGKILL)
