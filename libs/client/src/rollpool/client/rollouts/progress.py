"""A batch's progress bar. Unless asked for, it shows only on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(groups: int, wanted: bool | None) -> Iterator[Callable[[int, int, int], None]]:
    """Gives a function of the kept, rejected and running groups."""
    if not (sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted):
        yield lambda kept, rejected, running: None
        return

    from rich import progress  # slow to import, and most trainers have no terminal
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("groups kept{task.description}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=groups)
        yield lambda kept, rejected, running: bar.update(
            task,
            completed=min(kept, groups),
            description=f", {rejected} rejected, {running} running",
        )
