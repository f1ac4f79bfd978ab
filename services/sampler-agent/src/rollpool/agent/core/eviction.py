"""Decides which folders leave the weights cache. One that an engine needs never does.

`sizes` has every folder's bytes by its name, the least recently needed first.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

# An evaluation may return to a recent revision, and the next difference may start from one.
MAX_SPARE_FOLDERS = 2
# The rest of the disk is left to others. A kubelet evicts pods when less than 15% is free.
DEFAULT_SHARE = 0.8


class NoRoom(Exception):
    """The text says whether the cache is too small or full, and what to do."""


def limit_bytes(setting_bytes: int | None, held_bytes: int, free_bytes: int) -> int:
    possible_bytes = held_bytes + free_bytes
    if setting_bytes is None:
        return int(DEFAULT_SHARE * possible_bytes)
    return min(setting_bytes, possible_bytes)


def for_room(
    sizes: Mapping[str, int],
    size_bytes: int,
    limit_bytes: int,
    *,
    needed: Collection[str],
    useful: Collection[str],
) -> list[str]:
    """The folders to remove so that `size_bytes` more fit. `useful` ones go last."""
    remedy = "Raise the agent's --weights-cache-size, or give --weights-cache a larger disk"
    if size_bytes > limit_bytes:
        raise NoRoom(
            f"the weights cache is too small: it takes {shown(limit_bytes)}, and these weights "
            f"need {shown(size_bytes)}. {remedy}"
        )
    needed_bytes = sum(size for name, size in sizes.items() if name in needed)
    if needed_bytes + size_bytes > limit_bytes:
        raise NoRoom(
            f"the weights cache is full: engines need {shown(needed_bytes)} of its "
            f"{shown(limit_bytes)}, and {shown(size_bytes)} more do not fit. {remedy}"
        )
    excess_bytes, doomed = sum(sizes.values()) + size_bytes - limit_bytes, []
    for name in sorted(sizes, key=lambda name: name in useful):
        if excess_bytes > 0 and name not in needed:
            doomed.append(name)
            excess_bytes -= sizes[name]
    return doomed


def surplus(sizes: Mapping[str, int], kept: Collection[str]) -> list[str]:
    """The folders that are not worth their disk, even though there is room."""
    return [name for name in sizes if name not in kept][:-MAX_SPARE_FOLDERS]


def shown(size_bytes: int) -> str:
    """rich has this too, and is left out of the agent's image for its size."""
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes} bytes"
