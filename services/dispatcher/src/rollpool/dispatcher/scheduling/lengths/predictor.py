"""Predicts output lengths for one model. Its state is bounded, and holds no text and no prompt."""

from __future__ import annotations

from collections import OrderedDict

from rollpool.dispatcher.scheduling.lengths.group import GroupLengths
from rollpool.dispatcher.scheduling.lengths.shapes import Shapes
from rollpool.v1.sampling_pb2 import SampleRequest

MAX_PROMPTS = 131_072  # a large RL data set; about 300 bytes each
_TOKEN_BYTES = 4
# Lessons become predictions this often, which keeps array arithmetic off the path of a request.
_LESSON_INTERVAL_S = 0.25
# An epoch may take many half-lives, and a hard prompt stays hard. So its past fades no further.
_LASTING_SAMPLES = 2.0
# The policy changes as it trains, so even a prompt that never rests keeps only its latest samples.
_MAX_PAST_SAMPLES = 32.0
_NO_PAST = (0.0, 0.0)


class Predictor:
    def __init__(self, half_life_s: float) -> None:
        self.half_life_s = half_life_s
        self.shapes = Shapes()
        # Samples, their mean log length and when; the least recently sampled prompt comes first.
        self.prompts: OrderedDict[int, tuple[float, float, float]] = OrderedDict()
        self._lesson_s = 0.0

    def open(
        self,
        now_s: float,
        job_uid: str,
        request: SampleRequest,
        prompt: bytes,
        n: int,
        limit: int,
        endpoint: str,
    ) -> GroupLengths:
        self.learn(now_s)
        offset = min(max(request.continued_tokens, 0), len(prompt) // _TOKEN_BYTES)
        if offset:
            prompt = prompt[: -offset * _TOKEN_BYTES]
        user, workload, flags = job_uid, "", 0
        if tags := request.tags:
            user, workload = tags.get("user") or job_uid, tags.get("workload", "")
            flags = hash((tags.get("tools", ""), tags.get("reasoning", "")))
            endpoint = tags.get("route") or endpoint
        prompt_band = len(prompt).bit_length() // 2  # a factor of four wide
        limit_band = max(offset + limit - 1, 0).bit_length()  # a factor of two
        features = (hash(user), hash(workload), hash(endpoint), prompt_band, limit_band, flags)
        shape = self.shapes.find(features, 1 << limit_band)
        shape.groups += 1
        # Lengths cut off by one limit would mislead under another.
        key = hash((job_uid, prompt, limit_band))
        return GroupLengths(shape, key, self._past(now_s, key), n, limit, offset)

    def close(self, now_s: float, group: GroupLengths) -> None:
        group.shape.groups -= 1
        samples, mean = group.evidence()
        if not samples:
            return
        past_samples, past_mean = self._past(now_s, group.prompt_key)
        if group.finished == len(group.lengths):
            if group.finished > 1:
                group.shape.compare(group.log_squares - group.log_sum * mean, group.finished - 1)
            elif past_samples:
                group.shape.compare((mean - past_mean) ** 2 / (1 + 1 / past_samples), 1)
        total = past_samples + samples
        mean = past_mean + (mean - past_mean) * samples / total
        self.prompts[group.prompt_key] = min(total, _MAX_PAST_SAMPLES), mean, now_s
        self.prompts.move_to_end(group.prompt_key)
        if len(self.prompts) > MAX_PROMPTS:
            self.prompts.popitem(last=False)

    def learn(self, now_s: float) -> None:
        if abs(now_s - self._lesson_s) >= _LESSON_INTERVAL_S:
            self._lesson_s = now_s
            self.shapes.learn(now_s, self.half_life_s)

    def forget(self, job_uid: str) -> None:
        """Its prompts are left to age out, since finding them would take a scan of them all."""
        self.shapes.forget(hash(job_uid))

    def _past(self, now_s: float, prompt_key: int) -> tuple[float, float]:
        past = self.prompts.get(prompt_key)
        if past is None:
            return _NO_PAST
        samples, mean, time_s = past
        faded = samples * 0.5 ** (max(0.0, now_s - time_s) / self.half_life_s)
        return max(faded, min(samples, _LASTING_SAMPLES)), mean
