"""Predicts one request's lengths from its shape, its prompt's past and its own samples.

A log length is taken as the prompt's level plus a sample's own deviation, both normal, with spreads
that the shape has learned. A finished sample measures the level; a running one bounds it from
below. A prediction is never below the tokens made, nor above the limit.
"""

from __future__ import annotations

from heapq import nlargest
from math import erfc, exp, log, pi, sqrt

from rollpool.dispatcher.scheduling.lengths.shapes import Shape

# Only the furthest running samples are weighed: more add little, and a group may have a thousand.
_WEIGHED_SAMPLES = 8
# Beyond this many deviations a sample shows that the prediction was wrong, not that it will end
# at once. It is then expected to go on as one at this distance would.
_MAX_DEVIATIONS = 3.0
_ROOT_2 = sqrt(2)
_ROOT_2_OVER_PI = sqrt(2 / pi)

Level = tuple[float, float]  # the mean and variance of a prompt's mean log length


class GroupLengths:
    """Lengths in here include `offset`: the output that a continued request starts from."""

    __slots__ = (
        "_levels",
        "_levels_of",
        "done",
        "finished",
        "lengths",
        "limit",
        "log_squares",
        "log_sum",
        "offset",
        "past",
        "prompt_key",
        "shape",
    )

    def __init__(
        self,
        shape: Shape,
        prompt_key: int,
        past: tuple[float, float],
        n: int,
        limit: int,
        offset: int,
    ) -> None:
        self.shape = shape
        self.prompt_key = prompt_key
        self.past = past  # the prompt's earlier samples: how many, and their mean log length
        self.offset = offset
        self.limit = offset + limit
        self.lengths = [offset] * n
        self.done = bytearray(n)
        self.finished = 0
        self.log_sum = self.log_squares = 0.0  # over the finished samples
        self._levels: tuple[Level, Level]
        self._levels_of: object = None  # the shape's prior that they hold for; None if outdated

    def advance(self, index: int, length: int) -> None:
        self.shape.lesson.run(self.lengths[index], length, 1 / len(self.lengths))
        self.lengths[index] = length
        self._levels_of = None

    def finish(self, index: int, length: int) -> None:
        lengths = self.lengths
        self.shape.lesson.end(lengths[index], length, 1 / len(lengths), length >= self.limit)
        lengths[index] = length
        self.done[index] = True
        self.finished += 1
        logarithm = log(length or 1)
        self.log_sum += logarithm
        self.log_squares += logarithm * logarithm
        self._levels_of = None

    def expected_tokens(self, index: int) -> float:
        """The tokens that this request is expected to make for the sequence, in all."""
        return self.expected(index) - self.offset

    def expected(self, index: int) -> float:
        length = self.lengths[index]
        if self.done[index]:
            return length
        prior = self.shape.prior
        if self._levels_of is not prior:
            if not (self.past[0] or self.finished or any(self.lengths)):
                return min(prior.mean_tokens, self.limit)
            self._levels, self._levels_of = self._weigh(), prior
        mean, variance = self._levels[length > 0]
        variance += prior.within
        if not length:
            return min(exp(mean + variance / 2), self.limit)
        spread = sqrt(variance)
        z = min((log(length) - mean) / spread, _MAX_DEVIATIONS)
        growth = exp(variance / 2 - z * spread) * erfc((z - spread) / _ROOT_2) / erfc(z / _ROOT_2)
        return min(length * growth, self.limit)

    def evidence(self) -> tuple[float, float]:
        """What it tells of its prompt: as many samples as it is worth, and their mean log length.

        Samples that were cut short count at their expected lengths. Leaving them out would keep
        only the short ones.
        """
        if self.finished == len(self.lengths):
            return self.finished, self.log_sum / self.finished
        cut = [log(self.expected(i)) for i, x in enumerate(self.lengths) if x and not self.done[i]]
        if not self.finished and max(self.lengths) < self.shape.prior.mean_tokens:
            return 0, 0.0
        return self.finished or 1, (self.log_sum + sum(cut)) / (self.finished + len(cut))

    def _weigh(self) -> tuple[Level, Level]:
        """The level for a sample that has not started, and for one that has.

        The second leaves out one running sample, since `expected` weighs a sample's own length.
        """
        _, mean, variance, within = self.shape.prior
        samples, past_mean = self.past
        if samples or self.finished:
            precision = 1 / variance + (samples + self.finished) / within
            mean = (mean / variance + (samples * past_mean + self.log_sum) / within) / precision
            variance = 1 / precision
        level = others = mean, variance
        if any(self.lengths):
            running = [x for x, done in zip(self.lengths, self.done, strict=True) if x and not done]
            for length in nlargest(_WEIGHED_SAMPLES, running):
                others, level = level, _outlived(level, within, length)
        return level, others


def _outlived(level: Level, within: float, length: int) -> Level:
    """The normal closest to `level` once a sample is known to be longer than `length`."""
    mean, variance = level
    spread = sqrt(variance + within)
    distance = (log(length) - mean) / spread
    z = min(distance, _MAX_DEVIATIONS)
    rate = _ROOT_2_OVER_PI * exp(-z * z / 2) / erfc(z / _ROOT_2)
    gain = variance / spread
    return mean + gain * (rate + distance - z), variance - gain * gain * rate * (rate - z)
