"""Derives many seeds from one. Saved rollout state replays by them, so they must not change."""

from __future__ import annotations

import hashlib


def derive_seed(root: int, *path: int) -> int:
    """A seed for a draw, member or turn. It is hashed, so neighbouring paths share no samples."""
    digest = hashlib.blake2b(repr((root, *path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
