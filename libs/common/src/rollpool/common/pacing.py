"""How long a busy hop lets work gather after sending a batch. An idle hop never waits.

A message costs about as much CPU as ten items in it. A hop that keeps up with its peers would
otherwise send items one by one, and spend that on each.
"""

from __future__ import annotations

import asyncio

# Small beside the time that so much outstanding work takes, and about one step of a busy engine.
_PAUSE_PER_ITEM_S = 50e-6
_LONGEST_PAUSE_S = 0.025
_SHORTEST_PAUSE_S = 0.002


def pause_s(outstanding: int) -> float:
    pause = outstanding * _PAUSE_PER_ITEM_S
    return min(pause, _LONGEST_PAUSE_S) if pause >= _SHORTEST_PAUSE_S else 0.0


async def gather_more(outstanding: int) -> None:
    if pause := pause_s(outstanding):
        await asyncio.sleep(pause)
