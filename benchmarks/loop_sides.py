"""One training loop through real processes: through Rollpool, or through vllm-router.

A side starts its servers in front of engines that already serve, and gives a function that runs the
loop and tells how each batch arrived. The trainer sleeps, then publishes a tiny model's weights.
"""

import asyncio
import contextlib
import itertools
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import msgspec

from benchmarks.agents_workload import MAX_TOKENS as TURN_TOKENS
from benchmarks.agents_workload import Workload as Agents
from benchmarks.peer import start_router
from benchmarks.step_workloads import GROUP_SAMPLES, MAX_TOKENS, Group
from rollpool import Prompt
from rollpool.common.seeds import derive_seed
from rollpool.engine.sim.tokens import FIRST_ID
from tests.support.models import VOCAB_SIZE, adapter, checkpoint, micro_model
from tests.support.stack import start_stack

TOKEN_IDS = range(FIRST_ID, VOCAB_SIZE)
TIMEOUT_S = 900
UNCOUNTED = 2  # the time runs from the arrival of this many batches


def model():
    return micro_model(max_model_len=8192)


@dataclass(frozen=True)
class Loop:
    seed: int
    steps: int
    groups: int
    train_s: float
    ahead: int = 2
    tuning: str = "lora"  # "full" follows the latest weights
    keep_rate: float = 1.0
    episodes: bool = False
    policy: str | None = None  # the router's; None is Rollpool
    one_at_a_time: bool = False  # the peer samples each counted batch alone, with no trainer

    def __str__(self):
        if self.policy:
            how = "one batch at a time" if self.one_at_a_time else "the same window"
            return f"seed {self.seed}, {self.policy}, {how}"
        what = "episodes" if self.episodes else f"{self.keep_rate:.0%} kept"
        return f"seed {self.seed}, {self.tuning}, ahead={self.ahead}, {self.train_s:g} s, {what}"

    def weights(self):
        make = adapter if self.tuning == "lora" else checkpoint
        return [make(model(), step + 1) for step in range(self.steps + 1)]

    def prompts(self):
        rng = random.Random(self.seed)
        for place in itertools.count():
            ids = rng.choices(TOKEN_IDS, k=rng.randint(25, 125))
            yield Prompt(ids, {"place": place, "kept": rng.random() < self.keep_rate})


class Arrival(NamedTuple):
    at_s: float
    lengths: list[list[int]]  # of each group's samples
    mean_staleness: float = 0.0
    max_staleness: int = 0
    wasted_tokens: int = 0


def start_rollpool(context, engines, folder, loop):
    stack = context.enter_context(start_stack(folder, engine_urls=[each.url for each in engines]))
    job = stack.client().create_job("loop", model(), loop.tuning, sampler_replicas=len(engines))
    weights = loop.weights()
    job.resume("step-0", weights[0])
    job.wait_ready(len(engines), timeout=300)
    job.sample([1], n=GROUP_SAMPLES, max_tokens=1).result(300)

    async def episode(prompt, context):
        agents = Agents(0, GROUP_SAMPLES, token_ids=TOKEN_IDS)
        members = agents.episodes(f"{loop.seed} {prompt.data['place']}")
        history = members[0].prompt
        for tool in members[context.member].tools:
            history = history + (await context.sample(history)).token_ids.tolist() + tool.tokens
            await asyncio.sleep(tool.pause_s)
        await context.sample(history)
        return 0

    def run():
        if loop.episodes:
            options = {"episode": episode, "max_tokens": TURN_TOKENS}
        else:
            options = {"group_reward": lambda _, group: [0] * len(group), "max_tokens": MAX_TOKENS}
        rollouts = job.rollouts(
            loop.prompts(),
            n=GROUP_SAMPLES,
            seed=loop.seed,
            keep=lambda group: group.prompt.data["kept"],
            follow_latest=loop.tuning == "full",
            progress=False,
            **options,
        )
        batches = rollouts.batches(loop.groups, loop.ahead, timeout=TIMEOUT_S)
        for step, batch in enumerate(batches, 1):
            report = batch.report
            yield Arrival(
                time.perf_counter(),
                [[len(each.token_ids) for each in group.sequences] for group in batch.groups],
                report.mean_staleness,
                report.max_staleness,
                report.wasted_tokens,
            )
            if step == loop.steps:
                return
            time.sleep(loop.train_s)
            job.publish(f"step-{step}", weights[step])

    return run


def start_peer(context, engines, folder, loop):
    """Each batch gets the adapter and the seeds that it has with Rollpool, so the same lengths."""
    router = context.enter_context(start_router(loop.policy, [e.url for e in engines], folder))
    weights, prompts = loop.weights(), loop.prompts()
    batches = [
        [
            Group(prompt.token_ids, derive_seed(loop.seed, prompt.data["place"]))
            for prompt in itertools.islice(prompts, loop.groups)
        ]
        for _ in range(loop.steps + loop.ahead)
    ]

    async def publish(http, step):
        async def load(engine):
            body = {"lora_name": f"step-{step}", "lora_path": str(weights[step])}
            async with http.post(f"{engine.url}/v1/load_lora_adapter", json=body) as response:
                response.raise_for_status()

        await asyncio.gather(*map(load, engines))

    async def sample(http, batch):
        async def one(prompt, seed):
            body = {"model": f"step-{max(0, batch - loop.ahead)}", "prompt": prompt, "seed": seed}
            body |= {"max_tokens": MAX_TOKENS, "logprobs": 0, "return_token_ids": True}
            async with http.post(f"{router.url}/v1/completions", json=body) as response:
                answer = await response.read()
            if not response.ok:
                raise RuntimeError(f"vllm-router answered {response.status}: {answer[:200]!r}")
            return len(msgspec.json.decode(answer)["choices"][0]["token_ids"])

        groups = [[one(g.prompt, seed) for seed in g.sample_seeds()] for g in batches[batch]]
        return await asyncio.gather(*(asyncio.gather(*group) for group in groups))

    async def one_at_a_time(http):
        for step in range(loop.steps - loop.ahead):
            await publish(http, step)
        for batch in range(loop.steps):
            lengths = await sample(http, batch) if batch >= UNCOUNTED else []
            yield Arrival(time.perf_counter(), lengths)

    async def in_a_window(http):
        under_way = []
        try:
            for step in range(loop.steps):
                await publish(http, step)
                for batch in range(len(under_way), step + loop.ahead + 1):
                    under_way.append(asyncio.create_task(sample(http, batch)))
                lengths, age = await under_way[step], min(step, loop.ahead)
                yield Arrival(time.perf_counter(), lengths, age, age)
                await asyncio.sleep(loop.train_s if step + 1 < loop.steps else 0)
        finally:
            for task in under_way:
                task.cancel()

    async def collect():
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(TIMEOUT_S)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            arrivals = one_at_a_time(http) if loop.one_at_a_time else in_a_window(http)
            async with contextlib.aclosing(arrivals):
                return [arrival async for arrival in arrivals]

    return lambda: asyncio.run(collect())
