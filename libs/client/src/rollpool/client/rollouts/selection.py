"""How many groups one batch launches, and which of them it takes. No I/O and no clock.

In draw order, the batch is the first `groups` kept draws, whatever the refill and the timing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

# A run of rejections must not launch without bound: at most ten groups for each missing one.
MIN_KEEP_RATE = 0.1
# The keep rate drifts as the model learns, so each batch halves the weight of those before it.
HISTORY_DECAY = 0.5
# Before any evidence the rate is taken as 1, with the weight of this share of a batch, so that
# the first few rejections do not launch a flood.
PRIOR_BATCHES = 0.125
# A batch that ends one group short waits for a whole further generation, which costs more than a
# few spare groups. "auto" covers a shortfall of this many standard deviations.
MARGIN_DEVIATIONS = 1.0


@dataclass(frozen=True)
class History:
    """Decayed counts of earlier batches' groups."""

    kept: float = 0.0
    judged: float = 0.0

    def after(self, kept: int, judged: int) -> History:
        return History(self.kept * HISTORY_DECAY + kept, self.judged * HISTORY_DECAY + judged)


class Selection:
    """Draws are named by number, and are launched in rising order."""

    def __init__(
        self, groups: int, refill: float | None, ordered: bool, max_draws: int, history: History
    ) -> None:
        self.groups = groups
        self.max_draws = max_draws
        self.launched: list[int] = []
        self.kept = 0
        self._refill = refill  # None sizes refills by the keep rate
        self._ordered = ordered
        self._history = history
        self._verdicts: dict[int, bool] = {}
        # The draws that the batch uses up, kept or not. Nothing joins once `groups` are kept.
        self._used: list[int] = []
        self._used_kept = 0

    @property
    def full(self) -> bool:
        return self._used_kept == self.groups

    @property
    def running(self) -> int:
        return len(self.launched) - len(self._verdicts)

    @property
    def rejected(self) -> int:
        return len(self._verdicts) - self.kept

    def wanted(self) -> int:
        """How many more draws to launch now."""
        missing = self.groups - self.kept
        if missing <= 0:
            return 0
        if self._refill is None:
            rate = self._keep_rate()
            margin = MARGIN_DEVIATIONS * math.sqrt(missing * (1 - rate))
            more = math.ceil((missing + margin) / rate) - self.running
        else:
            step = math.ceil(self._refill)
            more = self.groups + math.ceil(self.rejected / step) * step - len(self.launched)
        return max(0, min(more, self.max_draws - len(self.launched)))

    def launch(self, draw: int) -> None:
        self.launched.append(draw)

    def judge(self, draw: int, kept: bool) -> None:
        self._verdicts[draw] = kept
        self.kept += kept
        if not self._ordered:
            if not self.full:
                self._use(draw)
            return
        while not self.full and len(self._used) < len(self.launched):
            following = self.launched[len(self._used)]
            if following not in self._verdicts:
                break
            self._use(following)

    def used(self) -> list[int]:
        """The draws that leave with the batch, in draw order. The others are carried over.

        A rejected draw behind the last one taken is carried over too. Dropping it, while its kept
        neighbours are sampled and judged a second time, would count against quick groups.
        """
        if self.full:
            return sorted(self._used)
        used, kept = [], 0  # a short batch does not wait for the draws in between
        for draw in sorted(self._verdicts):
            if kept < self.groups:
                used.append(draw)
                kept += self._verdicts[draw]
        return used

    def _use(self, draw: int) -> None:
        self._used.append(draw)
        self._used_kept += self._verdicts[draw]

    def _keep_rate(self) -> float:
        prior = max(1.0, PRIOR_BATCHES * self.groups) if not self._history.judged else 0.0
        kept = self.kept + self._history.kept + prior
        return max(MIN_KEEP_RATE, kept / (len(self._verdicts) + self._history.judged + prior))
