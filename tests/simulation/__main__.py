"""Runs seeds of the simulation, and exits with 1 if any breaks a promise."""

import gc
import time
from collections import Counter

import click

from tests.simulation.checkers import check


@click.command()
@click.option("--seeds", default=10_000, show_default=True, help="How many seeds to run.")
@click.option("--first", default=0, show_default=True, help="The first of them.")
@click.option("--seed", type=int, help="Run this seed alone.")
@click.option("--verbose", is_flag=True, help="Print what happens, in virtual time.")
def command(seeds, first, seed, verbose):
    gc.freeze()  # or the collector walks every module again and again
    chosen = range(first, first + seeds) if seed is None else [seed]
    counts, failed, began_s = Counter(), 0, time.process_time()
    for each in chosen:
        trace = [] if verbose else None
        violations, history = check(each, trace)
        counts += history.counts
        failed += bool(violations)
        for line in trace or ():
            print(line)
        for promise, what in violations[: None if verbose else 1]:
            print(f"seed {each} breaks {promise}: {what}", flush=True)
    print(", ".join(f"{name}: {count:,}" for name, count in counts.most_common()))
    spent_s = time.process_time() - began_s
    print(f"{len(chosen) - failed:,} of {len(chosen):,} seeds pass, in {spent_s:.0f} s of CPU")
    raise SystemExit(bool(failed))


command()
