"""The user's reward, episode and filter, each run where the options say, and its answer read."""

from __future__ import annotations

from typing import Any

from rollpool.client.results import Sequence
from rollpool.client.rollouts.episodes import EpisodeContext
from rollpool.client.rollouts.failures import Probation
from rollpool.client.rollouts.groups import Group, Prompt
from rollpool.client.rollouts.options import Settings
from rollpool.client.rollouts.processes import RewardProcesses
from rollpool.client.rollouts.scores import Score, read_score, read_scores
from rollpool.client.rollouts.user_code import UserCode
from rollpool.client.rollouts.user_executor import UserExecutor


class Functions:
    """They outlive a batch, as do their threads and processes."""

    def __init__(self, settings: Settings, own_loop: bool) -> None:
        self.probation = Probation()
        self._settings = settings
        self._name = name = settings.scorer
        self._function = getattr(settings, name)
        self._code = UserCode(settings.reward_concurrency, own_loop)
        executor = settings.reward_executor
        self._executor = UserExecutor(executor) if executor else None
        self._processes = None
        if settings.reward_processes:  # then reward_concurrency is the number of processes
            self._processes = RewardProcesses(name, self._function, settings.reward_concurrency)

    async def reward(self, prompt: Prompt, sequence: Sequence) -> Score:
        return read_score(self._name, await self._reward(prompt, sequence))

    async def group_reward(self, prompt: Prompt, sequences: list[Sequence]) -> list[Score]:
        return read_scores(self._name, await self._reward(prompt, sequences), len(sequences))

    async def episode(self, prompt: Prompt, context: EpisodeContext, timeout_s: float) -> Any:
        own_prompt = Prompt(prompt.token_ids, prompt.data)  # it may add to the ids
        return await self._code.call(
            self._name,
            self._function,
            (own_prompt, context),
            timeout_s,
            in_slot=False,  # an episode mostly waits for the pool, which has its own limits
        )

    async def keep(self, group: Group) -> Any:
        settings = self._settings
        assert settings.keep
        return await self._code.call("keep", settings.keep, (group,), settings.reward_timeout_s)

    def stop_processes(self) -> None:
        if self._processes:
            self._processes.stop()

    async def _reward(self, *arguments: Any) -> Any:
        timeout_s = self._settings.reward_timeout_s
        if self._processes:
            return await self._processes.call(arguments, timeout_s)
        return await self._code.call(
            self._name, self._function, arguments, timeout_s, executor=self._executor
        )
