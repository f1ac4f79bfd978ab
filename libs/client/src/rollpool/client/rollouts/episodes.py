"""What an episode samples through: every turn is under the rollout, and is recorded."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from rollpool.client.options import SampleOptions
from rollpool.client.results import Sequence
from rollpool.client.rollouts.endpoint import AsyncEndpoint
from rollpool.client.rollouts.tasks import on_loop
from rollpool.client.tokens import TokenIds, token_bytes
from rollpool.common.errors import invalid
from rollpool.common.packed import TOKEN_DTYPE

TakeTurn = Callable[[NDArray[np.uint32], int, dict[str, Any]], Coroutine[Any, Any, Sequence]]
OpenEndpoint = Callable[[int, dict[str, Any]], Coroutine[Any, Any, AsyncEndpoint]]

_SET_BY_THE_ROLLOUT = ("n", "revision", "seed", "session_id", "request_id", "batch")


class EpisodeContext:
    """One member's way to the model."""

    def __init__(
        self,
        member: int,
        revision: str,
        session_id: str,
        take_turn: TakeTurn,
        open_endpoint: OpenEndpoint,
    ) -> None:
        self.member = member  # its place in the group
        self.revision = revision
        self.session_id = session_id
        self._take_turn = take_turn
        self._open_endpoint = open_endpoint
        self._client_loop = asyncio.get_running_loop()
        self._turns = 0

    async def sample(self, prompt: TokenIds, **options: Unpack[SampleOptions]) -> Sequence:
        """Runs one turn. `options` override those of the rollouts for this turn.

        Near the end of the context the turn is shortened. With no room at all it raises a
        `RollpoolError` whose reason is "CONTEXT_FULL".
        """
        _check(options, "a turn")
        token_ids = np.frombuffer(token_bytes(prompt, "prompt"), TOKEN_DTYPE)
        turn = self._take_turn(token_ids, self._turns, dict(options))
        self._turns += 1
        return await on_loop(self._client_loop, turn)

    async def endpoint(self, **options: Unpack[SampleOptions]) -> AsyncEndpoint:
        """A base URL and a key for an agent. It closes with the episode, whose turns it adds to.

        `options` override those of the rollouts, and both win over the agent's.
        """
        _check(options, "an episode's endpoint")
        opening = self._open_endpoint(self._turns, dict(options))
        self._turns += 1
        return await on_loop(self._client_loop, opening)


def _check(options: SampleOptions, what: str) -> None:
    for name in _SET_BY_THE_ROLLOUT:
        if name in options:
            raise invalid(f"{what} does not take {name}: the rollout sets it")
