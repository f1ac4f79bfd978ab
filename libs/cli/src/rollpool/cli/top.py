"""`rollpool top`: the tables of `status`, live. An outage leaves the last of them, marked old."""

from __future__ import annotations

import asyncio
import contextlib
import time
from functools import partial

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from rollpool.cli import text
from rollpool.cli.snapshot import connected, take_snapshot
from rollpool.cli.status import render
from rollpool.client.pool_managers import PoolManagers
from rollpool.common.credentials import Credentials
from rollpool.common.errors import RollpoolError, invalid
from rollpool.common.retries import can_retry
from rollpool.common.service import credential_flags, flag, pool_manager_flag

# The figures behind the tables change no faster.
_SHORTEST_INTERVAL_S = 0.1


@click.command("top")
@pool_manager_flag()
@flag("--interval-s", type=float, default=1.0, help="How often to redraw.")
@flag("--job", metavar="ID", help="Show only this job and its pool.")
@credential_flags
def command(
    pool_manager: str, interval_s: float, job: str | None, credentials: Credentials
) -> None:
    """Show pools, replicas, revisions, jobs and why work waits, live. Ctrl-C ends it."""
    if not interval_s >= _SHORTEST_INTERVAL_S:
        raise invalid(f"--interval-s is {interval_s}; it must be at least {_SHORTEST_INTERVAL_S}")
    console = text.console()
    if not console.is_terminal or console.is_dumb_terminal:
        raise invalid("`rollpool top` needs a terminal; `rollpool status` prints the same once")
    with contextlib.suppress(KeyboardInterrupt):
        connected(
            pool_manager, credentials, partial(_watch, console, pool_manager, interval_s, job)
        )


async def _watch(
    console: Console, address: str, interval_s: float, job: str | None, pool_managers: PoolManagers
) -> None:
    snapshot, trouble = await take_snapshot(pool_managers), ""
    taken = time.strftime("%X")
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            parts = list(render(snapshot.of_job(job) if job else snapshot))
            live.update(_screen(console, f"{address} at {taken}", trouble, parts), refresh=True)
            await asyncio.sleep(interval_s)
            try:
                snapshot, trouble = await take_snapshot(pool_managers, patience_s=0), ""
                taken = time.strftime("%X")
            except RollpoolError as error:
                if not can_retry(error):
                    raise
                trouble = error.message


def _screen(console: Console, title: str, trouble: str, parts: list[RenderableType]) -> Group:
    if trouble:
        warning = f"Out of date: {text.printable(trouble)}"
        parts.insert(0, Text(warning, "bold red", no_wrap=True, overflow="ellipsis"))
    hidden = len(console.render_lines(Group(*parts))) + 1 - console.height
    more = f"; {hidden} lines do not fit, try --job" if hidden > 0 else ""
    heading = f"Rollpool {text.printable(title)}{more}".ljust(console.width)
    return Group(Text(heading, "reverse", no_wrap=True), *parts)
