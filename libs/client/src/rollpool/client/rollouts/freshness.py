"""How old a batch's tokens may be, and so how early its work may start. No I/O and no clock.

A batch may use any revision from the one that was newest when the trainer asked for the batch
`ahead` before it. With one publish for each batch, that is `ahead` revisions. Ages are counted in
steps, which `Account.step` gives.
"""

from __future__ import annotations


class Freshness:
    """One loop's. Batches are numbered from 0, and `ask` comes before each."""

    def __init__(self, ahead: int, max_staleness: int | None, newest: int) -> None:
        self.ahead = ahead
        self._max_staleness = max_staleness  # if given, it is the bound instead
        self._start = newest
        self._published = newest  # the step of the newest revision that can be sampled from
        self._trained = newest  # the same, counting the publishes that are under way
        self._asked = -1
        self._marks = {-back: newest - back for back in range(1, ahead + 2)}  # `_trained` at asks

    def see(self, newest: int, coming: int) -> None:
        """Takes in the newest revision's step, and how many publishes have yet to follow it."""
        self._published = newest
        self._trained = self._published + coming
        # A publish that failed must not be waited for.
        self._marks = {batch: min(mark, self._trained) for batch, mark in self._marks.items()}

    def ask(self) -> None:
        self._asked += 1
        self._marks[self._asked] = self._trained
        self._marks.pop(self._asked - self.ahead - 2, None)

    def age(self, step: int) -> int:
        return max(0, self._trained - step)

    def oldest(self, batch: int) -> int:
        """The oldest step that a batch may use, if it is at most `ahead` after the last asked."""
        asked, marks = self._asked, self._marks
        if self._max_staleness is not None:
            pace = max(1, marks[asked] - marks[asked - 1])
            expected = max(self._trained, marks[asked] + (batch - asked) * pace)
            return expected - self._max_staleness
        several_a_batch = self._trained - self._start > asked
        if batch == asked and not several_a_batch:  # however late a publish was noticed
            return max(marks[batch - self.ahead], self._trained - self.ahead)
        return marks[batch - self.ahead]

    def startable(self, nearest: int) -> int:
        """For how many batches, from `nearest` on, the newest revision is fresh enough."""
        count = 0
        while nearest + count <= self._asked + self.ahead:
            if self.oldest(nearest + count) > self._published:
                break
            count += 1
        return count
