"""The length predictor's error, its cost, and its memory over a million distinct names.

    python -m benchmarks.predictor

Exits with 1 if the error on prompts seen before is over 60% of a running mean's, or memory grows.
"""

import gc
import random
import sys
import time
from array import array

import numpy as np
import psutil

from rollpool.common.config import AdmissionConfig
from rollpool.dispatcher.admission import Admission, Telemetry
from rollpool.dispatcher.scheduling.lengths.group import GroupLengths
from rollpool.engine.sim_costs import Lengths
from rollpool.v1.sampling_pb2 import SampleRequest

MAX_ERROR_RATIO = 0.6
SEEDS, PROMPTS, STEP_GROUPS, GROUP_SIZE = (0, 1, 2), 1024, 32, 8
# An epoch then takes over two half-lives.
STEP_S = 60.0
SPEC = Lengths()
NAMES, MAX_GROWTH_MIB = 1_000_000, 5.0  # from a quarter of the names, when the tables are full


def open_request(admission, now_s, prompt, n, request=SampleRequest(), partition=""):  # noqa: B008
    return admission.open(
        now_s,
        job_uid="job",
        partition=partition,
        request=request,
        prompt=prompt,
        n=n,
        limit=SPEC.max,
        endpoint="submit",
    )


def play_step(admission, now_s, prompts, lengths):
    """All its groups run in step, so the short samples end first. Gives two sets of predictions.

    The first is from before anything ran. The second is from when each group's first sample ended.
    """
    tickets = [open_request(admission, now_s, prompt, GROUP_SIZE) for prompt in prompts]
    before = np.array([[t.expected_tokens(0)] * GROUP_SIZE for t in tickets])
    during = np.full(lengths.shape, np.nan)
    for made in range(16, SPEC.max + 16, 16):
        clock_s = now_s + STEP_S * made / SPEC.max
        admission.observe(clock_s, [])
        for group in np.flatnonzero(lengths.max(axis=1) > made - 16):
            ticket, row = tickets[group], lengths[group].tolist()
            for index, length in enumerate(row):
                if length > made:
                    admission.progress(ticket, index, made)
                else:
                    admission.finish(clock_s, ticket, index, length)
            if made - 16 < min(row) <= made:
                for index in np.flatnonzero(lengths[group] > made):
                    during[group, index] = ticket.expected_tokens(index)
            if max(row) <= made:
                admission.close(clock_s, ticket)
    return before, during


def errors(seed):
    """For two epochs: the mean absolute errors of a running mean and of the two predictions."""
    rng, admission = np.random.default_rng(seed), Admission(AdmissionConfig())
    sizes = rng.integers(25, 126, PROMPTS)
    prompts = [rng.integers(0, 32_000, size, dtype=np.uint32).tobytes() for size in sizes]
    levels = SPEC.median * rng.lognormal(0, SPEC.group_sigma, (PROMPTS, 1))
    now_s, seen, epochs = 0.0, [], []
    for _ in range(2):
        steps = []
        for chosen in rng.permutation(PROMPTS).reshape(-1, STEP_GROUPS):
            draws = levels[chosen] * rng.lognormal(0, SPEC.sample_sigma, (STEP_GROUPS, GROUP_SIZE))
            lengths = draws.round().clip(SPEC.min, SPEC.max).astype(int)
            predictions = play_step(admission, now_s, [prompts[i] for i in chosen], lengths)
            if seen:
                steps.append([np.nanmean(abs(p - lengths)) for p in (np.mean(seen), *predictions)])
            seen.append(lengths.mean())
            now_s += STEP_S
        epochs.append(np.mean(steps, axis=0))
    return epochs


def cost_us():
    """CPU for each call, on groups of 8 with 512-token prompts."""
    admission, rng = Admission(AdmissionConfig()), random.Random(0)
    prompts = [rng.randbytes(2048) for _ in range(5000)]
    started_s = time.process_time()
    tickets = [open_request(admission, 0.0, prompt, GROUP_SIZE) for prompt in prompts]
    costs = {"open": (time.process_time() - started_s) / len(tickets)}
    sequences = [(ticket, index) for ticket in tickets for index in range(GROUP_SIZE)]
    for name, call, arguments in (
        ("progress", admission.progress, [(t, i, 100 + i) for t, i in sequences]),
        ("expected_tokens", GroupLengths.expected_tokens, sequences),
        ("finish", admission.finish, [(0.0, t, i, 200 + i) for t, i in sequences]),
        ("close", admission.close, [(0.0, t) for t in tickets]),
    ):
        started_s = time.process_time()
        for each in arguments:
            call(*each)
        costs[name] = (time.process_time() - started_s) / len(arguments)
    return {name: cost_s * 1e6 for name, cost_s in costs.items()}


def memory_mib():
    """Resident memory after each quarter of the requests, each with names of its own."""
    admission, process, readings = Admission(AdmissionConfig()), psutil.Process(), []
    for number in range(1, NAMES + 1):
        now_s = number / 4000
        request = SampleRequest(tags={"user": f"user-{number}"})
        prompt = array("I", [number]).tobytes()
        ticket = open_request(admission, now_s, prompt, 1, request, f"partition-{number}")
        admission.finish(now_s, ticket, 0, 50 + number % 200)
        admission.close(now_s, ticket)
        if number % 2000 == 0:
            admission.observe(now_s, [Telemetry("a", "", 0.0, 8, 0, 0.5, number, 256, 8, True)])
            admission.budgets(now_s)
        if number % (NAMES // 4) == 0:
            gc.collect()
            readings.append(process.memory_info().rss / 2**20)
    return readings


def main():
    first, second = np.mean([errors(seed) for seed in SEEDS], axis=0)
    print(f"{'mean absolute error, tokens':28}  running mean  before it runs  once a sample ended")
    for name, (mean, before, during) in (("new prompt", first), ("prompt seen before", second)):
        print(f"{name:28}{mean:14.0f}{before:16.0f}{during:21.0f}")
    ratio = second[1] / second[0]
    print(f"seen before, over a running mean: {ratio:.2f} (at most {MAX_ERROR_RATIO})")
    print("µs a call: " + ", ".join(f"{name} {us:.1f}" for name, us in cost_us().items()))
    readings = memory_mib()
    growth = max(readings) - readings[0]
    print("resident MiB after each 250,000 names: " + ", ".join(f"{r:.1f}" for r in readings))
    print(f"growth: {growth:.1f} MiB (at most {MAX_GROWTH_MIB:g})")
    return int(ratio > MAX_ERROR_RATIO or growth > MAX_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
