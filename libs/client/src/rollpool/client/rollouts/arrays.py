"""Padded arrays in which every sampled token appears once, after exactly what it was given."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from rollpool.client.rollouts.groups import Group, Turn


class Arrays(TypedDict):
    """A row for each member, or several for an episode that rewrote its history."""

    token_ids: NDArray[np.int64]  # [rows, width]
    logprobs: NDArray[np.float32]  # of the token in the same place; 0 where it was not sampled
    attention_mask: NDArray[np.bool_]  # not padding
    loss_mask: NDArray[np.bool_]  # sampled
    rewards: NDArray[np.float32]  # [rows]
    group_index: NDArray[np.int64]  # into batch.groups
    member_index: NDArray[np.int64]


def pad(groups: list[Group], pad_token_id: int) -> Arrays:
    rows = [
        (index, member, turns)
        for index, group in enumerate(groups)
        for member, all_turns in enumerate(group.turns)
        for turns in _extending(all_turns)
    ]
    shape = (len(rows), max((len(_whole(turns[-1])) for *_, turns in rows), default=0))
    arrays = Arrays(
        token_ids=np.full(shape, pad_token_id, np.int64),
        logprobs=np.zeros(shape, np.float32),
        attention_mask=np.zeros(shape, np.bool_),
        loss_mask=np.zeros(shape, np.bool_),
        rewards=np.array([groups[index].rewards[member] for index, member, _ in rows], np.float32),
        group_index=np.array([index for index, _, _ in rows], np.int64),
        member_index=np.array([member for _, member, _ in rows], np.int64),
    )
    for row, (*_, turns) in enumerate(rows):
        whole = _whole(turns[-1])
        arrays["token_ids"][row, : len(whole)] = whole
        arrays["attention_mask"][row, : len(whole)] = True
        for turn in turns:
            start = len(turn.prompt_token_ids)
            sampled = slice(start, start + len(turn.sequence.token_ids))
            arrays["logprobs"][row, sampled] = turn.sequence.logprobs
            arrays["loss_mask"][row, sampled] = True
    return arrays


def _whole(turn: Turn) -> list[int]:
    return [*turn.prompt_token_ids, *turn.sequence.token_ids.tolist()]


def _extending(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Runs of turns in which each prompt begins with the whole of the turn before."""
    start = 0
    for index in range(1, len(turns)):
        before = _whole(turns[index - 1])
        if turns[index].prompt_token_ids[: len(before)] != before:
            yield turns[start:index]
            start = index
    yield turns[start:]
