"""Whether memory and Redis keys level off over a million samples.

    python -m benchmarks.soak [--samples N]

Real processes, with a simulated engine that answers at once. Results are kept for 2 s, so that the
run is long beside that; each twelfth of it publishes a revision. Exits with 1 if anything is over a
fifth larger in the last third of the run than in the middle third.
"""

import argparse
import sys
import tempfile

import psutil
import redis
import uvloop

from benchmarks.cost import keep_busy
from tests.support import models
from tests.support.stack import start_stack

GROUP_SIZE, CALLERS, READINGS = 16, 16, 12
MOST_GROWTH = 1.2
# Keys and Redis's memory follow the rate of the moment, which varies by this much.
SLACK = {"Redis keys": 1000, "Redis MiB": 2}


async def soak(stack, samples):
    store, model = redis.Redis.from_url(stack.redis.url), models.micro_model()
    processes = {
        "dispatcher": psutil.Process(stack.dispatcher.pid),
        "pool-manager": psutil.Process(stack.pool_manager.pid),
        "agent": psutil.Process(stack.agent.pid),
        "client": psutil.Process(),
    }

    async def call(number):
        prompt = [16 + number // 400**place % 400 for place in range(3)]
        names = {"session_id": f"session-{number}", "tags": {"user": f"user-{number}"}}
        await job.sample(prompt, n=GROUP_SIZE, max_tokens=2, **names)

    async with stack.async_client() as client:
        job = await client.create_job("soak", model, "lora")
        groups = -(-samples // GROUP_SIZE // READINGS)
        for part in range(READINGS):
            await job.publish(f"step-{part}", models.adapter(model, part + 1))
            await keep_busy(CALLERS, range(part * groups, (part + 1) * groups), call)
            reading = {f"{name} MiB": p.memory_info().rss / 2**20 for name, p in processes.items()}
            reading["Redis MiB"] = store.info("memory")["used_memory"] / 2**20
            reading["Redis keys"] = store.dbsize()
            figures = ", ".join(f"{name} {value:.0f}" for name, value in reading.items())
            print(f"{(part + 1) * groups * GROUP_SIZE} samples: {figures}", flush=True)
            yield reading


async def main(samples):
    config = {"limits": {"result_ttl_s": 2}}
    with tempfile.TemporaryDirectory() as folder, start_stack(folder, config=config) as stack:
        readings = [reading async for reading in soak(stack, samples)]
    third = READINGS // 3
    grown = [
        name
        for name in readings[0]
        if max(reading[name] for reading in readings[-third:])
        > MOST_GROWTH * max(reading[name] for reading in readings[third:-third])
        + SLACK.get(name, 0)
    ]
    if grown:
        sys.exit("Still growing: " + ", ".join(grown))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    uvloop.run(main(parser.parse_args().samples))
