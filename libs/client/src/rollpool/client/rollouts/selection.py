"""How many groups are launched, and which of them each batch takes. No I/O and no clock.

In draw order, a batch is the next `groups` kept draws, whatever the refill and the timing.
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
# few spare groups. "auto" covers a shortfall of this many standard deviations. For the batches
# after the nearest it stays as far short instead: a spare draw would be too old for the next one.
MARGIN_DEVIATIONS = 1.0


@dataclass(frozen=True)
class GroupHistory:
    """Decayed counts of earlier batches' groups."""

    kept: float = 0.0
    judged: float = 0.0

    def after(self, kept: int, judged: int) -> GroupHistory:
        return GroupHistory(self.kept * HISTORY_DECAY + kept, self.judged * HISTORY_DECAY + judged)


class Selection:
    """Draws are named by number, and are launched in rising order. `cut` ends a batch."""

    def __init__(
        self,
        groups: int,
        refill: float | None,
        ordered: bool,
        max_draws: int,
        history: GroupHistory,
    ) -> None:
        self.groups = groups
        self.max_draws = max_draws
        self.launched: list[int] = []
        self.kept = 0
        self._refill = refill  # None sizes refills by the keep rate
        self._ordered = ordered
        self._history = history
        self._verdicts: dict[int, bool] = {}
        # The draws that the nearest batch uses up, kept or not. None joins once it is full.
        self._used: list[int] = []
        self._used_kept = 0

    @property
    def full(self) -> bool:
        return self._used_kept == self.groups

    @property
    def spent(self) -> bool:
        return len(self._used) == self.max_draws

    @property
    def running(self) -> int:
        return len(self.launched) - len(self._verdicts)

    @property
    def rejected(self) -> int:
        return len(self._verdicts) - self.kept

    def is_kept(self, draw: int) -> bool:
        return self._verdicts.get(draw, False)

    def wanted(self, batches: int = 1) -> int:
        """How many more draws to launch now, to fill this many batches."""
        groups = batches * self.groups
        if self.kept >= groups:
            return 0
        if self._refill is None:
            nearest = self._enough(self.groups, MARGIN_DEVIATIONS)
            more = max(nearest, self._enough(groups, -MARGIN_DEVIATIONS)) - self.running
        else:
            step = math.ceil(self._refill)
            more = groups + math.ceil(self.rejected / step) * step - len(self.launched)
        return max(0, min(more, batches * self.max_draws - len(self.launched)))

    def batch_of_next(self) -> int:
        """How many batches the launched draws are expected to fill."""
        return int((self.kept + self.running * self._keep_rate()) // self.groups)

    def launch(self, draw: int) -> None:
        self.launched.append(draw)

    def judge(self, draw: int, kept: bool) -> None:
        self._verdicts[draw] = kept
        self.kept += kept
        if self._ordered:
            self._use_in_order()
        elif not self.full:
            self._use(draw)

    def restart(self, draw: int) -> None:
        """The draw keeps its place, and is running again."""
        self.kept -= self._verdicts.pop(draw, False)
        if self._used and draw <= self._used[-1]:
            self._used, self._used_kept = [], 0
            self._use_in_order()

    def cut(self, history: GroupHistory) -> None:
        """Goes on to the next batch, once this one is full. `history` includes it."""
        for draw in self._used:
            self.kept -= self._verdicts.pop(draw)
        del self.launched[: len(self._used)]
        self._used, self._used_kept, self._history = [], 0, history
        self._use_in_order()

    def used(self) -> list[int]:
        """The draws that leave with the batch, in draw order. The others are carried over.

        A rejected draw behind the last one taken is carried over too. Dropping it, while its kept
        neighbours are sampled and judged a second time, would count against quick groups.
        """
        if self.full:
            return sorted(self._used)
        used, kept = [], 0  # a short batch does not wait for the draws in between
        for draw in self.launched[: self.max_draws]:
            if kept < self.groups and draw in self._verdicts:
                used.append(draw)
                kept += self._verdicts[draw]
        return used

    def _use_in_order(self) -> None:
        while not (self.full or self.spent) and len(self._used) < len(self.launched):
            following = self.launched[len(self._used)]
            if following not in self._verdicts:
                break
            self._use(following)

    def _enough(self, groups: int, deviations: float) -> int:
        """How many running draws bring the kept ones up to `groups`, with this margin."""
        missing, rate = max(0, groups - self.kept), self._keep_rate()
        return math.ceil((missing + deviations * math.sqrt(missing * (1 - rate))) / rate)

    def _use(self, draw: int) -> None:
        self._used.append(draw)
        self._used_kept += self._verdicts[draw]

    def _keep_rate(self) -> float:
        prior = max(1.0, PRIOR_BATCHES * self.groups) if not self._history.judged else 0.0
        kept = self.kept + self._history.kept + prior
        return max(MIN_KEEP_RATE, kept / (len(self._verdicts) + self._history.judged + prior))
