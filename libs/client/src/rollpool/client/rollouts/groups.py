"""A prompt, and the whole group that was sampled from it. All of them pickle if `data` does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rollpool.client.results import Sequence
from rollpool.client.tokens import TokenIds, token_array


@dataclass(frozen=True, init=False)
class Prompt:
    """Token ids, and whatever a reward needs to judge them. `data` never leaves the trainer."""

    token_ids: list[int]
    data: Any

    def __init__(self, token_ids: TokenIds, data: Any = None) -> None:
        object.__setattr__(self, "token_ids", token_array(token_ids, "token_ids").tolist())
        object.__setattr__(self, "data", data)


@dataclass(frozen=True, eq=False)
class Turn:
    """What the engine was given, and what it made of it."""

    prompt_token_ids: list[int]
    sequence: Sequence


@dataclass(frozen=True, eq=False)
class Group:
    """The `n` members of one prompt: single samples, or episodes."""

    prompt: Prompt
    draw: int  # the prompt's place in the data, from 0
    turns: list[list[Turn]]  # for each member; a single sample is one turn
    rewards: list[float]  # for each member

    @property
    def sequences(self) -> list[Sequence]:
        """Each member's sequence; of an episode, the last."""
        return [turns[-1].sequence for turns in self.turns]
