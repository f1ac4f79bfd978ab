"""What routing knows of a replica and of a sequence. It reads both and changes neither."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Literal

import msgspec


@dataclass(eq=False)
class Target:
    """A replica. Its owner counts a sequence from the moment it is chosen, not from a report."""

    id: str
    url: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    mode: Literal["plain", "prefill", "decode"] = "plain"
    max_context: int = 0  # 0 is unknown, here and in the next two
    max_sequences: int = 0
    kv_tokens: int = 0
    digests: Set[str] = frozenset()  # the weights and adapters that it holds now
    in_flight: int = 0  # our attempts there
    kv_reserved: int = 0  # the tokens that those hold or are about to
    pending_prefill: int = 0  # the uncached input tokens of those that have no token yet
    foreign_sequences: int = 0  # what a fresh engine report shows beyond our own
    foreign_kv: int = 0


class Demand(msgspec.Struct, gc=False):
    """One sequence that wants a replica."""

    prompt: bytes  # little-endian uint32; a group's sequences share one object
    input_tokens: int  # the prompt and the tokens already made
    max_new_tokens: int | None  # still to be made; None fills the context
    kv_need: int  # what sending it adds to kv_reserved
    digest: str
    session: str  # empty, or already scoped to the job


def load(target: Target) -> int:
    """The sequences on a replica, whoever sent them."""
    return target.in_flight + target.foreign_sequences
