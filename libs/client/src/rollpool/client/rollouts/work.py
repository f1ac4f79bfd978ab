"""Takes one draw to its verdict, doing only what is missing."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollpool.client.results import Sequence
from rollpool.client.rollouts.draws import KEPT, Draw, Verdict, default_verdict
from rollpool.client.rollouts.endpoint import AsyncEndpoint
from rollpool.client.rollouts.episode_endpoints import EpisodeEndpoints
from rollpool.client.rollouts.episodes import EpisodeContext
from rollpool.client.rollouts.failures import MAX_MESSAGE_CHARS, GroupFailure
from rollpool.client.rollouts.functions import Functions
from rollpool.client.rollouts.groups import Turn, episode_turn, prompt_array
from rollpool.client.rollouts.options import Ask, Settings
from rollpool.client.rollouts.requests import Requests, closed
from rollpool.client.rollouts.scores import read_score
from rollpool.client.rollouts.tasks import spawn
from rollpool.client.rollouts.transcripts import Transcript
from rollpool.client.rollouts.waits import Waits
from rollpool.common.errors import RollpoolError
from rollpool.common.seeds import derive_seed


class Work:
    def __init__(
        self,
        settings: Settings,
        ask: Ask,
        seed: int,
        requests: Requests,
        functions: Functions,
        waits: Waits,
    ) -> None:
        self._settings = settings
        self._ask = ask
        self._seed = seed
        self._requests = requests
        self._functions = functions
        self._waits = waits

    async def judge(self, draw: Draw) -> Verdict:
        """What it raises is no fault of this prompt."""
        try:
            if self._settings.episode:
                await _all(self._episode(draw, member) for member in _unscored(draw))
            else:
                await self._sample(draw)
                await self._score(draw)
            return await self._keep(draw)
        except (GroupFailure, RollpoolError) as failure:
            if failure.reason == "REWARD_BROKEN":
                raise
            return Verdict("failed", failure.reason, failure.message[:MAX_MESSAGE_CHARS])

    async def _sample(self, draw: Draw) -> None:
        if not draw.prompt.token_ids:
            message = "the prompt has no token ids, which only an episode can do without"
            raise GroupFailure("INVALID_ARGUMENT", message)
        if any(member.turns for member in draw.members):
            unfinished = [index for index, member in enumerate(draw.members) if not member.sampled]
            await _all(self._continue(draw, member) for member in unfinished)
            return
        # One request, so that the pool sees a group. The server gives each index its own seed.
        sampling = self._ask.sampling
        await self._requests.sample(
            draw,
            draw.prompt.token_ids,
            {**sampling, "n": self._settings.n, "seed": derive_seed(self._seed, draw.number)},
            lambda piece: draw.extend(piece.index, piece, sampling.get("max_tokens")),
        )

    async def _continue(self, draw: Draw, member: int) -> None:
        sampling = self._ask.sampling
        prompt, arguments = draw.continuation(member, sampling)
        await self._requests.sample(
            draw,
            prompt,
            {**arguments, "seed": derive_seed(self._seed, draw.number, member, len(prompt))},
            lambda piece: draw.extend(member, piece, sampling.get("max_tokens")),
        )

    async def _score(self, draw: Draw) -> None:
        sequences = [member.turns[0].sequence for member in draw.members]

        async def score(member: int) -> None:
            with self._calling("reward", draw):
                given = await self._functions.reward(draw.prompt, sequences[member])
            draw.members[member].score = given

        if self._settings.reward:
            await _all(score(member) for member in _unscored(draw))
        elif _unscored(draw):
            with self._calling("group_reward", draw):
                scores = await self._functions.group_reward(draw.prompt, sequences)
            for member, given in zip(draw.members, scores, strict=True):
                member.score = given

    async def _episode(self, draw: Draw, index: int) -> None:
        member, sampling, transcript = draw.members[index], self._ask.sampling, Transcript()
        session_id, over = f"{self._requests.rollout_id}-{draw.number}-{index}", False

        def arguments_of(turn: int, options: dict[str, Any]) -> dict[str, Any]:
            seed = derive_seed(self._seed, draw.number, index, turn)
            return {**sampling, **options, "seed": seed, "session_id": session_id}

        async def take_turn(
            prompt: NDArray[np.uint32], turn: int, options: dict[str, Any]
        ) -> Sequence:
            if over:
                raise closed()

            def record(sequence: Sequence) -> None:
                if awaited and not over and sequence.finish_reason != "cancelled":
                    sequence = replace(sequence, index=index)
                    member.turns.append(episode_turn(transcript.store(prompt), sequence))

            arguments = arguments_of(turn, options)
            awaited = True  # a turn that the episode gave up on is not trained on
            try:
                sequence = await self._requests.turn(draw, prompt, arguments, record)
            finally:
                awaited = False
            return replace(sequence, index=index)

        def add_turn(turn: Turn) -> None:
            sequence = replace(turn.sequence, index=index)
            member.turns.append(episode_turn(transcript.store(prompt_array(turn)), sequence))

        async def open_endpoint(turn: int, options: dict[str, Any]) -> AsyncEndpoint:
            return await endpoints.open(arguments_of(turn, options))

        endpoints = EpisodeEndpoints(self._requests, self._waits, draw, add_turn)
        context = EpisodeContext(index, draw.revision, session_id, take_turn, open_endpoint)
        with self._calling("episode", draw):
            try:
                value = await self._functions.episode(
                    draw.prompt, context, self._ask.episode_timeout_s
                )
            finally:
                over = True
                self._requests.end_session(session_id)
                await endpoints.end()
            if not member.turns:
                message = "episode never called context.sample, and no agent of its had an answer"
                raise GroupFailure("episode took no turn", message)
            member.score = read_score("episode", value)

    async def _keep(self, draw: Draw) -> Verdict:
        group = draw.group()
        if self._settings.keep is None:
            return default_verdict(group.rewards)
        with self._calling("keep", draw):
            answer = await self._functions.keep(group)
        if isinstance(answer, str):
            return Verdict("filtered", answer)
        return KEPT if answer else Verdict("filtered", "rejected by keep")

    @contextmanager
    def _calling(self, function: str, draw: Draw) -> Iterator[None]:
        probation = self._functions.probation
        try:
            with self._waits.call(function, draw.number):
                yield
        except GroupFailure as failure:
            if not self._requests.closed:
                probation.failed(function, draw.number, failure.message)
            raise
        probation.passed(function)


def _unscored(draw: Draw) -> list[int]:
    return [index for index, member in enumerate(draw.members) if member.score is None]


async def _all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure ends the others, since the group cannot be whole."""
    tasks = [spawn(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
