"""The time of a whole sampling step in virtual time, beside models of vllm-router's policies.

    python -m benchmarks.virtual [--workload NAME...] [--seeds N...] [--epochs 2] [--replicas N...]

The dispatcher's core and the simulated engine's are the real ones. A larger pool gets as many more
groups, and as many more slow or dying replicas. CPU is the dispatcher core's alone, without gRPC
or Redis. Exits with 1 if a ratio on four replicas is below what it must reach.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import repeat
from statistics import mean

from benchmarks.step_workloads import (
    GROUP_SAMPLES,
    PEER_POLICIES,
    WORKLOADS,
    Comparison,
    lower_bound_s,
)
from benchmarks.virtual.peer import Peer
from benchmarks.virtual.pool import Pool


def run(workload, seed, epochs):
    """For each epoch: the times to compare, then CPU per sample, share of a core and moves."""
    pool, peers = Pool(workload, seed), [Peer(workload, policy, seed) for policy in PEER_POLICIES]
    rows = []
    for epoch in range(epochs):
        groups = workload.groups(seed, epoch)
        seconds, lengths = pool.step(groups)
        times = seconds, [p.step(groups) for p in peers], lower_bound_s(workload, groups, lengths)
        samples = len(groups) * GROUP_SAMPLES
        rows.append((times, (pool.cpu_s / samples, pool.cpu_s / seconds, pool.continued / samples)))
    return rows


def measure(processes, name, replicas, seeds, epochs):
    """Prints a line for each epoch. Returns whether every one reached its figure."""
    workload = replace(WORKLOADS[name], replicas=replicas)
    epochs = 1 if workload.dying() else epochs
    by_seed = processes.map(run, repeat(workload), seeds, repeat(epochs))
    reached = True
    for epoch, rows in enumerate(zip(*by_seed, strict=True), 1):
        comparison = Comparison(workload)
        for times, _ in rows:
            comparison.add(*times)
        cpu_s, share, moved = map(mean, zip(*(costs for _, costs in rows), strict=True))
        print(
            f"{name}, {replicas} replicas, epoch {epoch}: {comparison}; "
            f"{cpu_s * 1e6:.0f} µs a sample, {share:.1%} of a core; {moved:.2f} moves a sample",
            flush=True,
        )
        reached &= comparison.reached
    return reached


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--epochs", type=int, default=1, help="steps over the same prompts")
    parser.add_argument("--replicas", nargs="+", type=int, default=[4])
    args = parser.parse_args()
    missed = []
    with ProcessPoolExecutor() as processes:
        for name in args.workload:
            for replicas in args.replicas:
                reached = measure(processes, name, replicas, args.seeds, args.epochs)
                if not reached and replicas == WORKLOADS[name].replicas:
                    missed.append(name)
    if missed:
        sys.exit("Below what it must reach: " + ", ".join(missed))


if __name__ == "__main__":
    main()
