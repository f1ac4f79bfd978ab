"""Learns a distribution of output lengths that unfinished sequences cannot drag down.

Lengths fall into bins. For each bin it keeps how many sequences went through it and how many ended
there, which gives the chance of ending there (a life table). A running or cancelled sequence thus
counts for the tokens that it has made, and says nothing about where it would have ended.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bins = NDArray[np.float64]

# Bin b holds the lengths in (_EDGES[b], _EDGES[b + 1]]: four bins to a doubling, so none is more
# than a fifth wide. Longer outputs than the last edge count as that long.
_EDGES = sorted({0, *(round(2 ** (step / 4)) for step in range(81))})
LONGEST_TOKENS = _EDGES[-1]
_LOW = np.array(_EDGES[:-1], dtype=np.float64)
_HIGH = np.array(_EDGES[1:], dtype=np.float64)
_MIDDLE = (_LOW + 1 + _HIGH) / 2
_BINS = len(_LOW)

# With no evidence, half of all outputs are taken to be shorter than this, and a sequence that has
# outlived all evidence is expected to double.
_PRIOR_MEDIAN_TOKENS = 256
PRIOR_HAZARD = 1 - (_PRIOR_MEDIAN_TOKENS**2 + _LOW**2) / (_PRIOR_MEDIAN_TOKENS**2 + _HIGH**2)
# A history counts for as much as its parent once it holds this many requests.
_PARENT_REQUESTS = 4.0
# The prior is only a guess, so it counts for less.
_PRIOR_REQUESTS = 1.0
# Evidence this many nats in favour of sequences ending twice or half as often as the history says
# means that the workload has changed. Chance gives that about once in e**12 requests.
_CHANGE_NATS = 12.0
# Lengths are never taken to be known better than to a tenth.
_MIN_LOG_VARIANCE = 0.01


class Fit(NamedTuple):
    mean_tokens: float
    log_variance: float


class Lesson:
    """What sequences did since the last lesson. Every update takes constant time."""

    __slots__ = ("_at_limit", "_ended", "_marks", "_tokens")

    def __init__(self) -> None:
        # A run of tokens is a positive mark at its end and a negative one at its start.
        self._marks: defaultdict[int, float] = defaultdict(float)
        self._tokens: defaultdict[int, float] = defaultdict(float)
        self._ended: defaultdict[int, float] = defaultdict(float)
        self._at_limit: defaultdict[int, float] = defaultdict(float)

    def run(self, start: int, end: int, weight: float) -> None:
        """A sequence went from `start` to `end` tokens. Going back undoes going forward."""
        if start:
            at = bisect_left(_EDGES, start, 1, _BINS) - 1
            self._marks[at] -= weight
            self._tokens[at] -= weight * start
        at = bisect_left(_EDGES, end, 1, _BINS) - 1
        self._marks[at] += weight
        self._tokens[at] += weight * end

    def end(self, start: int, end: int, weight: float, at_limit: bool) -> None:
        """As `run`, and it ended there, so it was at risk for the whole of its last bin."""
        edge = bisect_left(_EDGES, end, 1, _BINS)
        if 0 < start == end:  # its tokens were reported first, so its mark is in that bin already
            self._tokens[edge - 1] += weight * (_EDGES[edge] - end)
        else:
            self.run(start, _EDGES[edge], weight)
        (self._at_limit if at_limit else self._ended)[edge - 1] += weight

    def table(self) -> tuple[Bins, Bins, Bins]:
        """For each bin: who went through it, who stopped in it, and who hit a limit in it."""
        marks, tokens = _dense(self._marks), _dense(self._tokens)
        beyond = marks.sum() - marks.cumsum()
        through = beyond + (tokens - marks * _LOW) / (_HIGH - _LOW)
        return through, _dense(self._ended), _dense(self._at_limit)


class LifeTable:
    """A life table that fades with time, and at once where the workload has plainly changed."""

    __slots__ = ("_fits", "_longer", "_recent", "_shorter", "_table", "_time_s", "hazard", "seen")

    def __init__(self, now_s: float) -> None:
        self._table = np.zeros((2, _BINS))  # went through, ended
        self._recent = np.zeros((2, _BINS))  # the part of it since a change was first suspected
        self._longer = self._shorter = 0.0  # the evidence for a change each way, in nats
        self._time_s = now_s
        self._fits: dict[int, Fit] = {}
        self.hazard = PRIOR_HAZARD  # as last blended
        self.seen = 0  # lessons; equal to a child's when that child is all that it knows

    def learn(self, now_s: float, half_life_s: float, through: Bins, ended: Bins) -> None:
        self._table *= 0.5 ** (max(0.0, now_s - self._time_s) / half_life_s)
        self._time_s = now_s
        self.seen += 1
        expected = float(self._blended(self.hazard) @ through)
        observed = float(ended.sum())
        self._longer = max(0.0, self._longer + expected / 2 - observed * math.log(2))
        self._shorter = max(0.0, self._shorter + observed * math.log(2) - expected)

        lesson = np.stack((through, ended))
        self._table = np.maximum(self._table + lesson, 0)
        self._recent = np.maximum(self._recent + lesson, 0)
        suspicion = max(self._longer, self._shorter)
        if suspicion > _CHANGE_NATS:
            self._table = np.where(self._recent[0] >= 1, self._recent, self._table)
            self._longer = self._shorter = suspicion = 0.0
        if suspicion == 0:
            self._recent.fill(0)

    def blend(self, parent_hazard: Bins) -> None:
        self.hazard = self._blended(parent_hazard)
        self._fits.clear()

    def fit(self, cap_tokens: int) -> Fit:
        """The moments of its lengths when they are cut off at `cap_tokens`."""
        fit = self._fits.get(cap_tokens)
        if fit is None:
            alive = np.cumprod(1 - self.hazard)
            alive[-1] = 0
            share = np.append(1, alive[:-1]) - alive
            lengths = np.where(cap_tokens <= _HIGH, cap_tokens, _MIDDLE)
            logs = np.log(lengths)
            variance = max(float(share @ logs**2 - (share @ logs) ** 2), _MIN_LOG_VARIANCE)
            fit = self._fits[cap_tokens] = Fit(float(share @ lengths), variance)
        return fit

    def _blended(self, parent_hazard: Bins) -> Bins:
        through, ended = self._table
        weight = _PRIOR_REQUESTS if parent_hazard is PRIOR_HAZARD else _PARENT_REQUESTS
        hazard: Bins = (ended + weight * parent_hazard) / (through + weight)
        return np.minimum(hazard, 1)


def _dense(sparse: dict[int, float]) -> Bins:
    bins = np.zeros(_BINS)
    bins[list(sparse)] = list(sparse.values())
    return bins
