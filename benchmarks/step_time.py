"""The time of a whole sampling step, beside vllm-router, through real processes.

    python -m benchmarks.step_time [--workload NAME...] [--seeds N...] [--epochs 2] [--at-once N]

Every trial has four fresh `sim` engines, and all trials of a seed sample the same lengths, which is
checked. The ratio is the peer's time over ours: a geometric mean over the seeds, against the peer's
best policy for the workload. Exits with 1 if a ratio is below what it must reach.

Simulated engines mostly sleep, so a seed's four trials run at once. How busy that kept the machine
is printed. A crowded machine slows the peer's trials the most, so lower `--at-once` above 60%.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import psutil

from benchmarks.peer import install_router, start_router
from benchmarks.step_workloads import (
    GROUP_SAMPLES,
    MAIN,
    MAX_TOKENS,
    PEER_POLICIES,
    WORKLOADS,
    Comparison,
    lower_bound_s,
)
from tests.support.engines import start_engine
from tests.support.stack import start_stack

MODEL = "sim-model"
OURS = "Rollpool"
# Trials begin this far apart, so that their bursts of requests do not meet.
STAGGER_S = 0.7
STEP_TIMEOUT_S = 600
# The peer's caller sends a sample again if the router gives up on it, as RL frameworks do.
PEER_TRIES = 5


class Trial(NamedTuple):
    contender: str
    seed: int


class Step(NamedTuple):
    seconds: float
    lengths: list[list[int]]


def start_engines(context, workload):
    engines = []
    for replica in range(workload.replicas):
        costs = asdict(workload.costs_of(replica))
        del costs["instant"], costs["cache_tokens"]
        values = costs | {f"length_{name}": v for name, v in asdict(workload.lengths).items()}
        flags = [f"--sim-{name.replace('_', '-')}={value}" for name, value in values.items()]
        engine = start_engine("sim", MODEL, "--enable-lora", *flags, wait=False)
        engines.append(context.enter_context(engine))
    for engine in engines:
        engine.wait_ready()
    return engines


def start_rollpool(context, urls, folder):
    """Gives a function that samples a step's groups and returns their lengths."""
    stack = context.enter_context(start_stack(folder, engine_urls=urls))
    job = stack.client().create_job("step", MODEL, "lora", sampler_replicas=len(urls))
    job.wait_ready(len(urls), timeout=120)
    job.sample([1], max_tokens=1).result(120)

    def sample(groups):
        options = {"n": GROUP_SAMPLES, "max_tokens": MAX_TOKENS}
        futures = [job.sample(group.prompt, seed=group.seed, **options) for group in groups]
        results = [future.result(STEP_TIMEOUT_S) for future in futures]
        return [[len(sequence.logprobs) for sequence in result.sequences] for result in results]

    return sample


def start_peer(context, urls, folder, policy):
    url = context.enter_context(start_router(policy, urls, folder)).url + "/v1/completions"

    async def one(session, prompt, seed, max_tokens):
        body = {"model": MODEL, "prompt": prompt, "seed": seed, "max_tokens": max_tokens}
        body |= {"logprobs": 0, "return_token_ids": True}
        for _ in range(PEER_TRIES):
            async with session.post(url, json=body) as response:
                answer = await response.read()
            if response.ok:
                return len(msgspec.json.decode(answer)["choices"][0]["token_ids"])
        raise RuntimeError(f"vllm-router answered {response.status}: {answer[:200]!r}")

    async def many(samples, max_tokens):
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(STEP_TIMEOUT_S)
        ) as session:
            return await asyncio.gather(*(one(session, *each, max_tokens) for each in samples))

    def sample(groups):
        samples = [(group.prompt, seed) for group in groups for seed in group.sample_seeds()]
        lengths = asyncio.run(many(samples, MAX_TOKENS))
        return [lengths[at : at + GROUP_SAMPLES] for at in range(0, len(lengths), GROUP_SAMPLES)]

    asyncio.run(many([([1], 0)], 1))
    return sample


def run_wave(workload, trials, epochs):
    """Each trial's steps, and how busy the machine was. Nothing starts or stops during a step."""

    def prepare(trial, context):
        folder = Path(context.enter_context(tempfile.TemporaryDirectory()))
        engines = start_engines(context, workload)
        urls = [engine.url for engine in engines]
        if trial.contender == OURS:
            return engines, start_rollpool(context, urls, folder)
        return engines, start_peer(context, urls, folder, trial.contender)

    def run(position, trial, prepared):
        engines, sample = prepared
        time.sleep(position * STAGGER_S)
        steps = []
        for epoch in range(epochs):
            groups = workload.groups(trial.seed, epoch)
            for replica in workload.dying():
                threading.Timer(workload.loss_s, engines[replica].kill).start()
            began_s = time.perf_counter()
            lengths = sample(groups)
            steps.append(Step(time.perf_counter() - began_s, lengths))
        return steps

    contexts = [contextlib.ExitStack() for _ in trials]
    try:
        with ThreadPoolExecutor(len(trials)) as threads:
            prepared = list(threads.map(prepare, trials, contexts))
            psutil.cpu_percent()
            steps = list(threads.map(run, range(len(trials)), trials, prepared))
        return dict(zip(trials, steps, strict=True)), psutil.cpu_percent()
    finally:
        with ThreadPoolExecutor(len(trials)) as threads:
            list(threads.map(contextlib.ExitStack.close, contexts))


def measure(name, seeds, epochs, at_once):
    """Prints a line for each epoch. Returns whether every one reached its figure."""
    workload = WORKLOADS[name]
    epochs = 1 if workload.dying() else epochs
    trials = [Trial(contender, seed) for seed in seeds for contender in (OURS, *PEER_POLICIES)]
    steps, busiest = {}, 0.0
    for first in range(0, len(trials), at_once):
        wave, busy = run_wave(workload, trials[first : first + at_once], epochs)
        steps, busiest = steps | wave, max(busiest, busy)
    reached = True
    for epoch in range(epochs):
        comparison = Comparison(workload)
        for seed in seeds:
            ours = steps[OURS, seed][epoch]
            peers = [steps[policy, seed][epoch] for policy in PEER_POLICIES]
            if any(peer.lengths != ours.lengths for peer in peers):
                sys.exit(f"{name}, seed {seed}: the two sides did not sample the same lengths")
            bound_s = lower_bound_s(workload, workload.groups(seed, epoch), ours.lengths)
            comparison.add(ours.seconds, [peer.seconds for peer in peers], bound_s)
        print(f"{name}, epoch {epoch + 1}: {comparison}; machine {busiest:.0f}% busy", flush=True)
        reached &= comparison.reached
    return reached


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(MAIN))
    parser.add_argument("--seeds", nargs="+", type=int, default=[201, 202, 203])
    parser.add_argument("--epochs", type=int, default=1, help="steps over the same prompts")
    parser.add_argument("--at-once", type=int, default=4, help="trials that run side by side")
    args = parser.parse_args()
    install_router()
    missed = [
        name for name in args.workload if not measure(name, args.seeds, args.epochs, args.at_once)
    ]
    if missed:
        sys.exit("Below what it must reach: " + ", ".join(missed))


if __name__ == "__main__":
    main()
