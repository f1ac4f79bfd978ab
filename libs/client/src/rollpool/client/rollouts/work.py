"""Takes one draw to its verdict, doing only what is missing. A bad reward is never a zero."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from typing import Any

from rollpool.client.results import Sequence
from rollpool.client.rollouts.draws import KEPT, Draw, Verdict, default_verdict, derive_seed
from rollpool.client.rollouts.episodes import EpisodeContext
from rollpool.client.rollouts.groups import Prompt, Turn
from rollpool.client.rollouts.options import Settings
from rollpool.client.rollouts.requests import Requests, closed, spawn
from rollpool.client.rollouts.user_code import GroupFailure, UserCode
from rollpool.common.errors import RollpoolError

MAX_MESSAGE_CHARS = 500  # a verifier's error may quote a whole answer


class Work:
    def __init__(self, settings: Settings, seed: int, requests: Requests, user: UserCode) -> None:
        self._settings = settings
        self._seed = seed
        self._requests = requests
        self._user = user

    async def judge(self, draw: Draw) -> Verdict:
        try:
            if self._settings.episode:
                await _all(self._episode(draw, member) for member in _unscored(draw))
            else:
                await self._sample(draw)
                await self._score(draw)
            return await self._keep(draw)
        except (GroupFailure, RollpoolError) as failure:
            return Verdict("failed", failure.reason, failure.message[:MAX_MESSAGE_CHARS])

    async def _sample(self, draw: Draw) -> None:
        if any(member.turns for member in draw.members):
            unfinished = [index for index, member in enumerate(draw.members) if not member.sampled]
            await _all(self._continue(draw, member) for member in unfinished)
            return
        # One request, so that the pool sees a group. The server gives each index its own seed.
        sampling = self._settings.sampling
        await self._requests.sample(
            draw,
            draw.prompt.token_ids,
            {**sampling, "n": self._settings.n, "seed": derive_seed(self._seed, draw.number)},
            lambda piece: draw.extend(piece.index, piece, sampling.get("max_tokens")),
        )

    async def _continue(self, draw: Draw, member: int) -> None:
        sampling = self._settings.sampling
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
            value = await self._reward("reward", draw, sequences[member])
            draw.members[member].reward = _number("reward", value)

        if self._settings.reward:
            await _all(score(member) for member in _unscored(draw))
        elif _unscored(draw):
            values = await self._reward("group_reward", draw, sequences)
            for member, value in zip(draw.members, _numbers(values, len(sequences)), strict=True):
                member.reward = value

    async def _reward(self, name: str, draw: Draw, sampled: object) -> Any:
        settings = self._settings
        return await self._user.call(
            name,
            getattr(settings, name),
            (draw.prompt, sampled),
            settings.reward_timeout_s,
            executor=settings.reward_executor,
        )

    async def _episode(self, draw: Draw, index: int) -> None:
        member, settings, over = draw.members[index], self._settings, False
        session_id = f"{self._requests.rollout_id}-{draw.number}-{index}"

        async def take_turn(prompt: list[int], turn: int, options: dict[str, Any]) -> Sequence:
            if over:
                raise closed()
            seed = derive_seed(self._seed, draw.number, index, turn)
            arguments = {**settings.sampling, **options, "seed": seed, "session_id": session_id}
            [sequence] = await self._requests.sample(draw, prompt, arguments)
            sequence = replace(sequence, index=index)
            if not over:
                member.turns.append(Turn(prompt, sequence))
            return sequence

        assert settings.episode
        context = EpisodeContext(index, self._requests.revision, session_id, take_turn)
        own_prompt = Prompt(draw.prompt.token_ids, draw.prompt.data)  # it may add to the ids
        try:
            value = await self._user.call(
                "episode",
                settings.episode,
                (own_prompt, context),
                settings.episode_timeout_s,
                in_slot=False,  # an episode mostly waits for the pool, which has its own limits
            )
        finally:
            over = True
        if not member.turns:
            raise GroupFailure("episode took no turn", "episode never called context.sample")
        member.reward = _number("episode", value)

    async def _keep(self, draw: Draw) -> Verdict:
        group, keep = draw.group(), self._settings.keep
        if keep is None:
            return default_verdict(group.rewards)
        answer = await self._user.call("keep", keep, (group,), self._settings.reward_timeout_s)
        if isinstance(answer, str):
            return Verdict("filtered", answer)
        return KEPT if answer else Verdict("filtered", "rejected by keep")


def _unscored(draw: Draw) -> list[int]:
    return [index for index, member in enumerate(draw.members) if member.reward is None]


async def _all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first failure ends the others, since the group cannot be whole."""
    tasks = [spawn(coroutine) for coroutine in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _number(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except Exception:  # each array library has its own way to refuse
        number = math.nan
    if not math.isfinite(number):
        raise GroupFailure(f"{name} gave no finite number", f"{name} gave {value!r}")
    return number


def _numbers(values: Any, n: int) -> list[float]:
    try:
        values = list(values)
    except TypeError:
        values = [values]
    if len(values) != n:
        raise GroupFailure(
            "group_reward gave the wrong count",
            f"group_reward gave {len(values)} rewards for {n} sequences",
        )
    return [_number("group_reward", value) for value in values]
