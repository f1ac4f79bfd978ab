"""Turns the calls of verl's agent loops into requests for the revision that the trainer holds.

It runs as one Ray actor, and renews the job's lease. verl gives each turn a new id, so the
dispatcher knows a conversation by its growing prompt.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollpool.client.async_client import AsyncClient
from rollpool.client.job import Job
from rollpool.client.steps import held_sequences, step_name
from rollpool.client.tokens import TokenIds, token_array
from rollpool.common.errors import invalid
from rollpool.common.seeds import derive_seed
from rollpool.verl.settings import VerlSettings

_CLOSE_TIMEOUT_S = 120.0
_MEDIA = ("image_data", "video_data", "audio_data")


@dataclass(frozen=True, slots=True)
class Answer:
    """It unpickles as verl's `TokenOutput`, so the server's process loads no verl and no torch."""

    fields: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _token_output, (self.fields,)


def _token_output(fields: dict[str, Any]) -> Any:
    from verl.workers.rollout.replica import TokenOutput

    return TokenOutput(**fields)


class Server:
    def __init__(self, settings: VerlSettings) -> None:
        self._settings = settings
        self._client = AsyncClient(settings.address)
        self._step = 0
        self._eos_token_id: int | None = None
        self._asked: Counter[int] = Counter()  # how often each prompt has come, at this step
        self._rollout_id = uuid.uuid4().hex
        self._failure: Exception | None = None

    async def start(self) -> Job:
        """Gives the job for the first rank to publish to, once an engine serves it."""
        self._job = await self._client.create_job(**self._settings.job)
        await self._job.wait_ready(1)
        return Job(self._job)

    async def hold(self, step: int, resumes: int, eos_token_id: int | None) -> None:
        """Samples that step from now on, unless a later run has resumed the job."""
        if self._job._courier.resumes != resumes:
            self._job._resumed(resumes)
        self._step, self._eos_token_id = step, eos_token_id
        self._asked.clear()

    async def generate(
        self, request_id: str, prompt_ids: TokenIds, sampling_params: Mapping[str, Any], **more: Any
    ) -> Answer:
        try:
            return await self._generate(prompt_ids, sampling_params, more)
        except Exception as error:
            self._failure = self._failure or error
            raise

    async def end_sampling(self) -> None:
        """Frees the conversations' room, and raises the first failure of `generate`.

        verl only logs such a failure, and would train on the samples that are left.
        """
        if self._failure:
            raise self._failure
        ended, self._rollout_id = self._rollout_id, uuid.uuid4().hex
        await self._job._close_rollout(ended, _CLOSE_TIMEOUT_S)

    async def _generate(
        self, prompt_ids: TokenIds, params: Mapping[str, Any], more: dict[str, Any]
    ) -> Answer:
        more.pop("mm_processor_kwargs", None)  # they only say how to read media
        if given := [name for name, value in more.items() if value]:
            why = "samples from text only" if given[0] in _MEDIA else "does not know it"
            raise invalid(f"an agent loop gave {given[0]}, and Rollpool {why}")
        step, prompt = self._step, token_array(prompt_ids, "prompt_ids")
        options = self._settings.sample_options(params, len(prompt), self._eos_token_id)
        # The members of a group come one by one, with the same prompt, and each needs its own seed.
        key = hash(prompt.tobytes())
        options.setdefault("seed", derive_seed(self._settings.seed, step, self._asked[key]))
        self._asked[key] += 1
        revision = step_name(step)
        future = self._job._sample(
            prompt, rollout_id=self._rollout_id, revision=revision, **options
        )
        (sequence,) = held_sequences(await future, revision)
        return Answer(
            {
                "token_ids": sequence.token_ids.tolist(),
                "log_probs": sequence.logprobs.tolist() if params.get("logprobs") else None,
                "stop_reason": "completed",
                "extra_fields": {"global_steps": step},
            }
        )
