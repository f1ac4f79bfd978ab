"""What each way of refilling costs a batch, in simulated time and tokens.

    python -m benchmarks.refills

The client's real selection core drives eight simulated engines in virtual time, with no services
between them. Exits with 1 if "auto" in draw order misses its target or changes the batch.
"""

import argparse
import heapq
import random
import statistics
import sys
from dataclasses import dataclass

from rollpool.client.rollouts.selection import GroupHistory, Selection
from rollpool.engine.model import Model
from rollpool.engine.protocol import SamplingParams
from rollpool.engine.sequence import Sequence
from rollpool.engine.sim.core import Core
from rollpool.engine.sim_costs import Costs, Lengths

GROUPS, GROUP_SIZE, REPLICAS, KV_TOKENS = 64, 8, 8, 52_500
# The engine's token counts are an eighth of full size, so each of its steps stands for eight.
FULL_SIZE = 8
KEEP_RATES = (0.7, 0.4)
MAX_DRAWS = 20 * GROUPS
TRUE_MEAN_GROUPS = 4000  # puts the true mean length within about 1.5%
MIN_SPEEDUP, MAX_TOKEN_RATIO = 1.5, 1.2  # at the lower keep rate, against one for each rejection

ONE_FOR_ONE, DRAW_ORDER = "One for each rejection", "Sized by keep rate, in draw order"
WAYS = {  # refill, and whether groups are taken in draw order
    "Whole waves, first to finish": (GROUPS, False),
    ONE_FOR_ONE: (1, True),
    "Sized by keep rate, first to finish": (None, False),
    DRAW_ORDER: (None, True),
}
MODEL = Model()


@dataclass
class Run:
    seconds: float
    tokens: int
    mean_length: float
    batch: list[int]


def make_group(seed, draw):
    """A draw's samples, and the number that decides whether it is kept."""
    rng = random.Random(f"{seed}/{draw}")
    # It ends on an id that the engine never makes, so it is not taken for a continued sample.
    prompt = [*rng.choices(range(16, 32_000), k=rng.randint(24, 124)), 1]
    params = SamplingParams(max_tokens=Lengths().max)
    samples = [Sequence(MODEL, prompt, params, rng.getrandbits(40)) for _ in range(GROUP_SIZE)]
    return samples, rng.random()


def run_batch(seed, keep_rate, refill, ordered):
    """A first batch, which knows nothing of the keep rate."""
    selection = Selection(GROUPS, refill, ordered, MAX_DRAWS, GroupHistory())
    engines = [Core(MODEL, Costs(kv_tokens=KV_TOKENS), Lengths()) for _ in range(REPLICAS)]
    groups, kept, draw_of = [], [], {}
    steps, now = [], 0.0  # when each busy engine's step ends

    def refill_now():
        for _ in range(selection.wanted()):
            draw = len(groups)
            samples, luck = make_group(seed, draw)
            groups.append(samples)
            kept.append(luck < keep_rate)
            selection.launch(draw)
            for sample in samples:
                draw_of[sample] = draw
                min(engines, key=lambda engine: len(engine.progress)).add(sample)

    refill_now()
    while not selection.full:
        if len(steps) < REPLICAS:
            for index in set(range(REPLICAS)) - {index for _, index in steps}:
                if engines[index].progress:
                    heapq.heappush(steps, (now + engines[index].begin_step(), index))
        now, index = heapq.heappop(steps)
        ended = {draw_of[sample] for sample in engines[index].end_step() if sample.done}
        for draw in sorted(ended):
            if all(sample.done for sample in groups[draw]):
                selection.judge(draw, kept[draw])
                refill_now()

    batch = [draw for draw in selection.used() if kept[draw]]
    return Run(
        seconds=FULL_SIZE * now,
        tokens=FULL_SIZE * sum(engine.batch.counters.generated_tokens for engine in engines),
        mean_length=statistics.mean(len(s.tokens) for draw in batch for s in groups[draw]),
        batch=batch,
    )


def true_mean_length():
    engine = Core(MODEL, Costs(instant=True), Lengths())
    samples = [make_group("mean", draw)[0][0] for draw in range(TRUE_MEAN_GROUPS)]
    for sample in samples:
        engine.add(sample)
    while engine.progress:
        engine.begin_step()
        engine.end_step()
    return statistics.mean(len(sample.tokens) for sample in samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=8)
    seeds = range(parser.parse_args().seeds)
    true_mean = true_mean_length()

    print(f"Simulated: {GROUPS} groups of {GROUP_SIZE}, {REPLICAS} replicas, {len(seeds)} seeds,")
    print(f"with {' / '.join(f'{rate:.0%}' for rate in KEEP_RATES)} of groups kept.\n")
    print("| Refill and acceptance | Time (s) | Tokens (millions) | Mean length over true mean |")
    print("| --- | --- | --- | --- |")
    runs = {}
    for name, way in WAYS.items():
        runs[name] = [[run_batch(seed, rate, *way) for seed in seeds] for rate in KEEP_RATES]
        cells = [
            " / ".join(
                f"{statistics.mean(getattr(run, figure) for run in of_rate) / unit:.{digits}f}"
                for of_rate in runs[name]
            )
            for figure, unit, digits in (
                ("seconds", 1, 0),
                ("tokens", 1e6, 2),
                ("mean_length", true_mean, 2),
            )
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print()
    met = True
    for rate, ours, theirs in zip(KEEP_RATES, runs[DRAW_ORDER], runs[ONE_FOR_ONE], strict=True):
        pairs = list(zip(ours, theirs, strict=True))
        speedups = [one.seconds / auto.seconds for auto, one in pairs]
        speedup = statistics.geometric_mean(speedups)
        cost = statistics.geometric_mean(auto.tokens / one.tokens for auto, one in pairs)
        same = all(auto.batch == one.batch for auto, one in pairs)
        print(
            f"At {rate:.0%} kept, draw order is {speedup:.2f} times sooner than one for each "
            f"rejection ({min(speedups):.2f} to {max(speedups):.2f} by seed), for {cost:.2f} times "
            f"the tokens, with {'the same' if same else 'OTHER'} groups."
        )
        met &= same
        if rate == min(KEEP_RATES):
            met &= speedup >= MIN_SPEEDUP and cost <= MAX_TOKEN_RATIO
    if not met:
        sys.exit(
            f"Missed: the same groups, {MIN_SPEEDUP} times sooner, for at most {MAX_TOKEN_RATIO} "
            "times the tokens."
        )


if __name__ == "__main__":
    main()
