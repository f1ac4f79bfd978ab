"""Decides which draws start, which start again, and when a batch is ready. No I/O and no clock.

Batches are cut in draw order, and none holds a token that is too old for it. A draw starts again
only for its place and its revision, never for its own length or verdict. With `ahead=0` a plan
makes one batch, on one revision.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from rollpool.client.rollouts.account import Account
from rollpool.client.rollouts.batch import Batch
from rollpool.client.rollouts.draws import UNKNOWN, Draw, Verdict
from rollpool.client.rollouts.freshness import Freshness
from rollpool.client.rollouts.groups import Prompt
from rollpool.client.rollouts.options import Ask, Settings
from rollpool.client.rollouts.selection import Selection

# With work running ahead, a trainer that waits less than this share of its own time sets the pace.
NEGLIGIBLE_WAIT = 0.1


class Listing(NamedTuple):
    """The job's revisions at one moment."""

    numbers: dict[str, int]  # by name, oldest first
    coming: tuple[str, ...] = ()  # this trainer's publishes that are under way, oldest first
    rewinds: int | None = None  # the job's counts, if they are known
    resumes: int | None = None

    @property
    def newest(self) -> str:
        return next(reversed(self.numbers))


class Plan:
    def __init__(self, account: Account, settings: Settings, ask: Ask, listing: Listing) -> None:
        self.selection = Selection(
            ask.groups, settings.refill, settings.ordered, ask.max_draws, account.history
        )
        self._account = account
        self._ahead = ahead = ask.ahead
        self._revision = ask.revision or listing.newest  # what draws start on
        self._number = listing.numbers[self._revision]
        self._label = self._revision  # the batch's
        bound = settings.max_staleness
        self._freshness = Freshness(ahead, bound, account.step(listing.numbers[listing.newest]))
        carried_bound = ahead if ahead and bound is None else None
        self._carried = deque(account.begin(self._number, listing.resumes, carried_bound))
        self._nearest = 0  # the number of the next batch to hand over
        self._unchecked = False  # whether some draw may have become too old
        self._restarted = 0

    @property
    def ready(self) -> bool:
        selection = self.selection
        return selection.full and not any(map(self._too_old, selection.used()))

    @property
    def stuck(self) -> bool:
        """Whether only further draws could fill the batch, or not even those."""
        selection = self.selection
        return bool(self._startable()) and (selection.spent or not selection.running)

    def see(self, listing: Listing) -> None:
        newest = listing.numbers[listing.newest]
        self._freshness.see(self._account.step(newest), len(listing.coming))
        if self._ahead:
            self._revision, self._number = listing.newest, newest
            self._label = (self._revision, *listing.coming)[-1]
            self._unchecked = True

    def ask(self) -> None:
        """The trainer wants the next batch, so it has published what it had to."""
        self._freshness.ask()
        self._unchecked = True

    def wanted(self) -> int:
        """How many more draws there is room for."""
        return self.selection.wanted(self._startable())

    def starts(self, take: Callable[[], Prompt | None], launch: bool = True) -> list[Draw]:
        """The draws to start now. Each replaces any that is running under its number."""
        draws, batches = self._restarts(), self._startable()
        while launch and self.selection.wanted(batches) and (draw := self._next(take)):
            self._start(draw, min(self.selection.batch_of_next(), batches - 1))
            self.selection.launch(draw.number)
            draws.append(draw)
        return draws

    def judge(self, draw: Draw, verdict: Verdict) -> None:
        if self._account.open.get(draw.number) is draw:
            draw.verdict = verdict
            self.selection.judge(draw.number, verdict.outcome == "kept")
            self._unchecked = True

    def used(self, but: Collection[int] = ()) -> list[int]:
        """The draws that leave with the batch, whether or not it is full."""
        return [n for n in self.selection.used() if n not in but and not self._too_old(n)]

    def hand_over(
        self, used: list[int], waited_s: float, trained_s: float, drained: bool | None
    ) -> Batch:
        """Ends the batch. `drained` is None if the other draws run on, for the next ones."""
        account, running = self._account, drained is None
        oldest = {number: account.open[number].oldest for number in used}
        elapsed_s = waited_s + (trained_s if self._nearest else 0.0)
        batch = account.settle(used, self._label, elapsed_s, drained is not False, running)
        ages: dict[str, int] = {}
        tokens: Counter[str] = Counter()
        for group in batch.groups:
            for span in (s for turns in group.turns for t in turns for s in t.sequence.spans):
                # A revision that was retired unseen is no older than the draw's first.
                number = account.numbers.get(span.revision, oldest[group.draw])
                age = 0 if number == UNKNOWN else self._freshness.age(account.step(number))
                ages[span.revision] = max(age, ages.get(span.revision, 0))
                tokens[span.revision] += span.end - span.start
        bearable_s = trained_s * (NEGLIGIBLE_WAIT if self._ahead else 1)
        report = replace(
            batch.report,
            waited_s=waited_s,
            trained_s=trained_s,
            bottleneck="training" if waited_s < bearable_s else "sampling",
            mean_staleness=sum(ages[name] * n for name, n in tokens.items())
            / (tokens.total() or 1),
            max_staleness=max(ages.values(), default=0),
            restarted=self._restarted,
        )
        if running:
            self.selection.cut(account.history)
            self._nearest, self._restarted = self._nearest + 1, 0
        return replace(batch, report=report, staleness=ages)

    def _startable(self) -> int:
        return self._freshness.startable(self._nearest) if self._ahead else 1

    def _next(self, take: Callable[[], Prompt | None]) -> Draw | None:
        if self._carried:
            self._unchecked = True
            return self._carried.popleft()
        prompt = take()
        return self._account.draw(prompt) if prompt else None

    def _start(self, draw: Draw, batches_before: int) -> None:
        draw.revision = self._revision
        draw.batch = self._nearest + batches_before if self._ahead else None
        if not draw.tokens:
            draw.made_by = set()
        if not all(member.sampled for member in draw.members):
            draw.made_by.add(self._number)

    def _restarts(self) -> list[Draw]:
        """A draw starts again as soon as the kept ones before it show that it will be too old."""
        if not (self._ahead and self._unchecked):
            return []
        self._unchecked = False
        selection, freshness = self.selection, self._freshness
        oldest = [freshness.oldest(self._nearest + i) for i in range(self._startable())]
        draws, kept = [], 0
        for number in selection.launched:
            batches_before = kept // selection.groups
            if batches_before == len(oldest):
                break
            if self._account.step(self._account.open[number].oldest) < oldest[batches_before]:
                selection.restart(number)
                draws.append(self._account.restart(number))
                self._start(draws[-1], batches_before)
            kept += selection.is_kept(number)
        self._restarted += len(draws)
        return draws

    def _too_old(self, number: int) -> bool:
        if not self._ahead:
            return False
        step = self._account.step(self._account.open[number].oldest)
        return step < self._freshness.oldest(self._nearest)
