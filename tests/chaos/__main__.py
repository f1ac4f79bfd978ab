"""Runs real processes under faults. Fails if a sample is lost, doubled or mislabelled."""

import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.chaos.run import run

PROBLEMS_SHOWN = 20


@click.command()
@click.option("--samples", default=100_000, type=click.IntRange(1), show_default=True)
@click.option("--faults", default=100, type=click.IntRange(0), show_default=True)
@click.option("--seed", default=0, show_default=True, help="Chooses the faults and the work.")
def command(samples, faults, seed):
    folder, began_s = Path(tempfile.mkdtemp(prefix="rollpool-chaos-")), time.monotonic()
    print(f"The logs are in {folder} until the run has passed.", flush=True)
    audit, struck = run(folder, samples, faults, seed)
    kinds = ", ".join(f"{kind}: {count}" for kind, count in sorted(struck.struck.items()))
    print(f"faults: {struck.struck.total()} ({kinds}), {struck.during_publishes} during a publish")
    print(", ".join(f"{name}: {count:,}" for name, count in audit.counts.items()))
    found = Counter(dict.fromkeys(("lost", "doubled", "mislabelled"), 0))
    found.update(kind for kind, _ in audit.problems)
    verdict = ", ".join(f"{kind}: {count}" for kind, count in found.items())
    print(f"{verdict}, in {time.monotonic() - began_s:.0f} s")
    if audit.problems:
        problems = (f"{kind}: {what}" for kind, what in audit.problems[:PROBLEMS_SHOWN])
        print(*problems, sep="\n")
        raise SystemExit(1)
    shutil.rmtree(folder)


command()
