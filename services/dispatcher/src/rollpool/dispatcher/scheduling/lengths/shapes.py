"""Keeps a length prior for each shape of request, in bounded tables.

A shape is a request's features, from coarse to fine. Every prefix of it has a history, blended with
its parent's, so that a shape with thin evidence leans on the requests most like it.
"""

from __future__ import annotations

from collections import OrderedDict
from itertools import islice
from math import log
from typing import NamedTuple

from rollpool.dispatcher.scheduling.lengths.survival import (
    LONGEST_TOKENS,
    PRIOR_HAZARD,
    Fit,
    Lesson,
    LifeTable,
)

MAX_SHAPES = 512
MAX_HISTORIES = 2048  # about 4 KB each
# A shape's lesson takes some tenths of a millisecond, and sends wait meanwhile.
_MAX_LESSON_SHAPES = 16
# Until samples of one prompt have been compared, their lengths are taken to differ by about half.
_PRIOR_WITHIN_VARIANCE = 0.25
_PRIOR_WITHIN_SAMPLES = 4.0
_MAX_WITHIN_SAMPLES = 1024.0
# Neither the prompt nor chance is taken to explain less than this share of the variance.
_MIN_VARIANCE_SHARE = 0.05

Features = tuple[int, ...]


class Prior(NamedTuple):
    mean_tokens: float
    level: float  # the mean log length that gives that mean
    between: float  # the variance of log lengths between prompts
    within: float  # and between one prompt's samples


class Shape:
    __slots__ = ("_samples", "_within", "cap_tokens", "features", "groups", "lesson", "prior")

    def __init__(self, features: Features, cap_tokens: int, fit: Fit) -> None:
        self.features = features
        self.cap_tokens = cap_tokens
        self.groups = 0  # open ones; a shape stays in the table while it has any
        self.lesson = Lesson()
        self._within = _PRIOR_WITHIN_VARIANCE
        self._samples = _PRIOR_WITHIN_SAMPLES
        self.refit(fit)

    def compare(self, squares: float, samples: int) -> None:
        """Learns from the squared deviations of one prompt's log lengths."""
        total = self._samples + samples
        self._within += (squares - samples * self._within) / total
        self._samples = min(total, _MAX_WITHIN_SAMPLES)

    def refit(self, fit: Fit) -> None:
        mean, variance = fit
        least = _MIN_VARIANCE_SHARE * variance
        within = min(max(self._within, least), variance - least)
        self.prior = Prior(mean, log(mean) - variance / 2, variance - within, within)


class Shapes:
    def __init__(self) -> None:
        self._shapes: OrderedDict[Features, Shape] = OrderedDict()
        self._histories: OrderedDict[Features, LifeTable] = OrderedDict()
        self._root = LifeTable(0.0)
        # Takes the requests for which the table has no room, and teaches the root alone.
        self._overflow = Shape((), LONGEST_TOKENS, self._root.fit(LONGEST_TOKENS))
        self.changed: dict[Shape, None] = {}  # those with a lesson to learn from, oldest first

    def mean_tokens(self) -> float:
        return self._root.fit(LONGEST_TOKENS).mean_tokens

    def sizes(self) -> tuple[int, int]:
        return len(self._shapes), len(self._histories)

    def find(self, features: Features, cap_tokens: int) -> Shape:
        shape = self._shapes.get(features)
        if shape is not None:
            self._shapes.move_to_end(features)
            return shape
        if len(self._shapes) >= MAX_SHAPES:
            oldest = next(iter(self._shapes.values()))
            if oldest.groups or oldest in self.changed:
                self._shapes.move_to_end(oldest.features)
                return self._overflow
            del self._shapes[oldest.features]
        nearest = self._root
        for depth in range(1, len(features) + 1):
            history = self._histories.get(features[:depth])
            if history is None:
                break
            nearest = history
        shape = self._shapes[features] = Shape(features, cap_tokens, nearest.fit(cap_tokens))
        return shape

    def learn(self, now_s: float, half_life_s: float) -> None:
        for shape in list(islice(self.changed, _MAX_LESSON_SHAPES)):
            del self.changed[shape]
            self._learn(now_s, half_life_s, shape)
        self._overflow.refit(self._root.fit(LONGEST_TOKENS))
        while len(self._histories) > MAX_HISTORIES:
            self._histories.popitem(last=False)

    def forget(self, first_feature: int) -> None:
        for prefix in [p for p in self._histories if p[0] == first_feature]:
            del self._histories[prefix]
        for features in [f for f in self._shapes if f[0] == first_feature]:
            del self._shapes[features]

    def _learn(self, now_s: float, half_life_s: float, shape: Shape) -> None:
        through, stopped, at_limit = shape.lesson.table()
        shape.lesson = Lesson()
        depths = range(1, len(shape.features) + 1)
        path = [self._root, *(self._history(now_s, shape.features[:depth]) for depth in depths)]
        # Hitting a limit is an end for this shape. To others, it is a sequence cut short.
        for history in path[:-1]:
            history.learn(now_s, half_life_s, through, stopped)
        path[-1].learn(now_s, half_life_s, through, stopped + at_limit)

        hazard = PRIOR_HAZARD
        for history, child in zip(path, [*path[1:], None], strict=True):
            history.blend(hazard)
            # A history that knows only what its child knows would count that evidence twice.
            if child is None or history.seen != child.seen:
                hazard = history.hazard
        shape.refit(path[-1].fit(shape.cap_tokens))

    def _history(self, now_s: float, prefix: Features) -> LifeTable:
        history = self._histories.get(prefix)
        if history is None:
            history = self._histories[prefix] = LifeTable(now_s)
        self._histories.move_to_end(prefix)
        return history
