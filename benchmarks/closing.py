"""How soon the engines are rid of a rollout's work once its batch is stopped.

    python -m benchmarks.closing

Real services on this machine, with simulated engines on the real clock. Another job's sequences
run throughout. Exits with 1 if a close takes over a second or disturbs them.
"""

import asyncio
import contextlib
import itertools
import statistics
import sys
import tempfile
import time

from tests.support.engines import start_engine
from tests.support.models import micro_model
from tests.support.stack import start_stack
from tests.support.waiting import async_wait_until

REPLICAS, GROUPS, GROUP_SIZE, OTHER_SEQUENCES, ROUNDS = 2, 32, 8, 8, 5
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
LIMIT_S = 1.0


async def measure(stack, engines):
    async def until_running(count):
        await async_wait_until(lambda: sum(e.stats()["running"] for e in engines) == count, 60)

    async with stack.async_client() as client:
        job, other = [
            await client.create_job(
                name, base_model=micro_model(), tuning="lora", sampler_replicas=REPLICAS
            )
            for name in ("closing", "other")
        ]
        await job.wait_ready(replicas=REPLICAS, timeout=60)
        for _ in range(ROUNDS):
            bystander = other.sample([9, 1], n=OTHER_SEQUENCES, **ENDLESS)
            prompts = ([20 + index, 1] for index in itertools.count())
            rollouts = job.rollouts(prompts, n=GROUP_SIZE, reward=lambda *_: 0.0, **ENDLESS)
            batch = asyncio.create_task(rollouts.next_batch(groups=GROUPS))
            await until_running(OTHER_SEQUENCES + GROUPS * GROUP_SIZE)
            started_s = time.monotonic()
            batch.cancel()
            await until_running(OTHER_SEQUENCES)
            yield time.monotonic() - started_s
            await asyncio.wait([batch])
            if not bystander.cancel():
                sys.exit("The other job's request has ended too.")
            await until_running(0)


async def main():
    with contextlib.ExitStack() as context:
        engines = [
            context.enter_context(start_engine("sim", micro_model(), "--enable-lora"))
            for _ in range(REPLICAS)
        ]
        folder = context.enter_context(tempfile.TemporaryDirectory())
        stack = context.enter_context(start_stack(folder, engine_urls=[e.url for e in engines]))
        times_s = [seconds async for seconds in measure(stack, engines)]
    print(
        f"{GROUPS * GROUP_SIZE} running sequences left {REPLICAS} simulated engines in "
        f"{statistics.median(times_s):.2f} s (median of {ROUNDS}; at most {max(times_s):.2f} s)."
    )
    if max(times_s) > LIMIT_S:
        sys.exit(f"That is over {LIMIT_S:g} s.")


if __name__ == "__main__":
    asyncio.run(main())
