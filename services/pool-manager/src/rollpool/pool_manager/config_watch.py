"""Applies a changed config without a restart. A bad one is logged, and the old one stays."""

from __future__ import annotations

import asyncio
import logging
import signal
from contextlib import suppress
from pathlib import Path

from rollpool.common.config import Config, load_config
from rollpool.common.errors import RollpoolError
from rollpool.pool_manager.leader import Leader

log = logging.getLogger(__name__)

# Reading the files also works where change events do not: on NFS, and behind swapped links.
POLL_S = 0.5


async def watch_config(path: Path | None, leader: Leader) -> None:
    """Editors empty a file before they write it, so a change counts once it is read twice."""
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    before: Config | str = leader.config
    handled = before
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S if path else None):
                await hangup.wait()
        asked = hangup.is_set()
        hangup.clear()
        found = await asyncio.to_thread(_read, path)
        if asked or (found == before and found != handled):
            handled = found
            if isinstance(found, str):
                log.error("the config is not valid, so the old one stays in force: %s", found)
            elif asked or found != leader.config:
                leader.reconfigure(found)
                log.info("reloaded the config")
        before = found


def _read(path: Path | None) -> Config | str:
    """The config with the files that it includes, or what is wrong with it."""
    try:
        return load_config(path)
    except RollpoolError as error:
        return error.message
