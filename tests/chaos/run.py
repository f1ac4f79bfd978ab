"""A chaos run: two of each service, two LoRA jobs and a full one, and faults all the way."""

import asyncio
import random

from tests.chaos.audit import Audit
from tests.chaos.faults import Faults
from tests.chaos.trainer import WEIGHTS_A_JOB, Trainer, prepare_weights
from tests.support import models
from tests.support.stack import start_stack

JOBS = {"lora-a": "lora", "lora-b": "lora", "full": "full"}
ENGINE_ARGS = "--sim-length-median=56", "--sim-length-group-sigma=0.4"
# Redis then hands each write to the system before it answers, so its own death loses none. With
# `everysec` it may hold writes back, and a result that it loses is rightly sampled again.
REDIS_FLAGS = "--appendfsync", "no"
KEEP_REVISIONS = 6
READY_S = 120.0


def run(folder, samples, faults, seed):
    """Returns the audit, and the faults that were struck."""
    shape = {"pool_managers": 2, "dispatchers": 2, "agents": 2, "devices": 3}
    with start_stack(folder, **shape, engine_args=ENGINE_ARGS, redis_flags=REDIS_FLAGS) as stack:
        return asyncio.run(_run(stack, samples, faults, random.Random(seed)))


async def _run(stack, samples, fault_count, rng):
    audit, trainers, model = Audit(), [], str(models.micro_model())
    async with stack.async_client() as client, stack.async_client() as other_client:
        for position, (job_id, tuning) in enumerate(JOBS.items()):
            job = await client.create_job(
                job_id, model, tuning, sampler_replicas=2, keep_revisions=KEEP_REVISIONS
            )
            weights = prepare_weights(tuning, position * WEIGHTS_A_JOB)
            same_job = await other_client.get_job(job_id)
            trainers.append(Trainer(job, same_job, weights, audit, random.Random(rng.random())))
        for trainer in trainers:
            await trainer.job.wait_ready(2, READY_S)
        faults = Faults(stack, trainers, rng)

        def going_on():
            more = audit.counts["samples"] < samples or faults.struck.total() < fault_count
            return more and not audit.problems

        async with asyncio.TaskGroup() as tasks:
            striking = tasks.create_task(
                faults.run(fault_count, lambda: audit.counts["samples"] / samples)
            )
            await asyncio.gather(*(tasks.create_task(each.run(going_on)) for each in trainers))
            if audit.problems:
                striking.cancel()
        if not audit.problems:
            await _check_recovery(stack, trainers, audit)
    return audit, faults


async def _check_recovery(stack, trainers, audit):
    for process in (*stack.pool_managers, *stack.dispatchers, *stack.agents, stack.redis):
        if not process.alive:
            audit.problem("crashed", f"{process.name} ended by itself: {process.last_words()}")
    for trainer in trainers if not audit.problems else ():
        await trainer.job.wait_ready(2, READY_S)
