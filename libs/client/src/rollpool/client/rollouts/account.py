"""What outlives a batch. Every drawn prompt is open here until exactly one report closes it.

Nothing is counted before a batch ends, so an interrupted one just leaves its draws open. No I/O.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from rollpool.client.rollouts.batch import Batch, Report
from rollpool.client.rollouts.draws import Draw, Member
from rollpool.client.rollouts.groups import Prompt
from rollpool.client.rollouts.scores import Score, means
from rollpool.client.rollouts.selection import GroupHistory

REPORTED_ERRORS = 10  # enough to see what goes wrong; the counts cover the rest


@dataclass
class Account:
    n: int
    seed: int
    partial: bool
    episodes: bool
    max_staleness: int
    job_uid: str
    position: int = 0  # the prompts drawn so far
    open: dict[int, Draw] = field(default_factory=dict)  # in draw order
    # Revisions known not to have been rewound away when last listed, by number.
    lineage: set[int] = field(default_factory=set)
    rewinds: int | None = None  # the job's count of them at that time, if known
    numbers: dict[str, int] = field(default_factory=dict)  # of the revisions that spans may name
    skipped: dict[int, int] = field(default_factory=dict)  # by number, their `skipped_numbers`
    resumes: int = 0  # the job's count of them when the open draws' tokens were made
    history: GroupHistory = field(default_factory=GroupHistory)
    # Since the last report:
    resumed: int = 0
    resumed_tokens: int = 0
    generated_tokens: int = 0
    branch_causes: Counter[str] = field(default_factory=Counter)
    # The account just before its last report, to go back to if that batch never reached the caller.
    unsettled: Account | None = field(default=None, compare=False, repr=False)

    def begin(
        self, revision: int, resumes: int | None = None, max_staleness: int | None = None
    ) -> list[Draw]:
        """Starts a batch. Gives the open draws, rid of tokens that this revision may not use.

        No token outlives a resume: which of the job's earlier revisions led to the restored weights
        is the trainer's knowledge alone.
        """
        bound = self.max_staleness if max_staleness is None else max_staleness
        oldest = self.step(revision) - bound
        usable = {n for n in self.lineage if n <= revision and self.step(n) >= oldest}
        if resumes is not None and resumes != self.resumes:
            usable, self.resumes = set(), resumes
        for draw in self.open.values():
            draw.verdict = None
            if not (self._can_carry(draw) and draw.made_by <= usable):
                draw.reset()
        return list(self.open.values())

    def observe(self, listed: Iterable[int], rewinds: int | None) -> None:
        """Takes in the job's revisions as they are now.

        One that is no longer listed was merely retired only if there has been no rewind since.
        """
        needed = {number for draw in self.open.values() for number in draw.made_by}
        no_rewind = rewinds is not None and rewinds == self.rewinds
        self.lineage = set(listed) | (self.lineage & needed if no_rewind else set())
        self.rewinds = rewinds

    def name(self, listed: Mapping[str, int], skipped: Mapping[int, int]) -> None:
        """Takes in the listed revisions' numbers. A retired one stays while a draw may need it."""
        needed = min((d.oldest for d in self.open.values() if d.made_by), default=math.inf)
        self.numbers = {name: n for name, n in self.numbers.items() if n >= needed} | dict(listed)
        self.skipped = {n: by for n, by in self.skipped.items() if n >= needed} | dict(skipped)

    def step(self, number: int) -> int:
        """How many publishes led to a revision. Ages count these, since a rewind skips numbers.

        One that was never listed goes by the next that was, so it can only seem too old.
        """
        known = number
        if known not in self.skipped:
            known = min((n for n in self.skipped if n > number), default=number)
        return number - self.skipped.get(known, 0)

    def draw(self, prompt: Prompt) -> Draw:
        draw = Draw(self.position, prompt, [Member() for _ in range(self.n)])
        self.open[draw.number] = draw
        self.position += 1
        return draw

    def restart(self, number: int) -> Draw:
        """Puts a blank draw in its place, so that what is still on its way reaches the old one."""
        blank = Draw(number, self.open[number].prompt, [Member() for _ in range(self.n)])
        self.open[number] = blank
        return blank

    def settle(
        self, used: list[int], revision: str, elapsed_s: float, drained: bool, running: bool = False
    ) -> Batch:
        """Ends a batch: closes the used draws, and carries over the others, which may run on."""
        self.unsettled = replace(self, open=dict(self.open), unsettled=None)
        scored = [d for d in self.open.values() if d.verdict and d.verdict.outcome != "failed"]
        closed: dict[str, list[Draw]] = {"kept": [], "filtered": [], "failed": []}
        for number in used:
            draw = self.open.pop(number)
            assert draw.verdict, "only a judged draw is used"
            closed[draw.verdict.outcome].append(draw)
        kept, filtered, failed = closed.values()
        mean_finished_length = self._mean_length(scored)
        for draw in self.open.values():
            if not (running or self._can_carry(draw)):
                draw.reset()
        carried_tokens = _tokens(self.open.values())
        placed_tokens = _tokens(kept) + _tokens(filtered) + _tokens(failed) + carried_tokens
        report = Report(
            drawn=len(used) + len(self.open) - self.resumed,
            resumed=self.resumed,
            kept=len(kept),
            filtered=len(filtered),
            failed=len(failed),
            carried_over=len(self.open),
            filter_reasons=_reasons(filtered),
            failure_reasons=_reasons(failed),
            errors=[
                f"draw {draw.number}: {draw.verdict.message}"
                for draw in failed[:REPORTED_ERRORS]
                if draw.verdict
            ],
            generated_tokens=self.generated_tokens,
            resumed_tokens=self.resumed_tokens,
            kept_tokens=_tokens(kept),
            filtered_tokens=_tokens(filtered),
            failed_tokens=_tokens(failed),
            carried_over_tokens=carried_tokens,
            wasted_tokens=self.generated_tokens + self.resumed_tokens - placed_tokens,
            keep_rate=len(kept) / len(used) if used else math.nan,
            mean_length=self._mean_length(kept),
            mean_finished_length=mean_finished_length,
            elapsed_s=elapsed_s,
            drained=drained,
            mean_rewards=_mean_scores(kept),
            mean_judged_rewards=_mean_scores(kept + filtered),
            branch_causes=dict(self.branch_causes),
        )
        self.history = self.history.after(len(kept), len(used))
        self.resumed, self.resumed_tokens, self.generated_tokens = len(self.open), carried_tokens, 0
        self.branch_causes = Counter()
        return Batch([draw.group() for draw in kept], revision, report)

    def before_report(self) -> Account:
        """The account as if an unsettled report had not been made, with all that has come since."""
        before = self.unsettled
        if before is None:
            return self
        return replace(
            self,
            open=before.open | self.open,
            lineage=self.lineage | (before.lineage if before.rewinds == self.rewinds else set()),
            numbers=before.numbers | self.numbers,
            skipped=before.skipped | self.skipped,
            history=before.history,
            resumed=before.resumed,
            resumed_tokens=before.resumed_tokens,
            generated_tokens=before.generated_tokens + self.generated_tokens,
            branch_causes=before.branch_causes + self.branch_causes,
            unsettled=None,
        )

    def copy(self) -> Account:
        """What a stop at this moment would leave."""
        draws = {number: draw.copy() for number, draw in self.open.items()}
        for draw in draws.values():
            if not self._can_carry(draw):
                draw.reset()
        return replace(self, open=draws, unsettled=None)

    def _can_carry(self, draw: Draw) -> bool:
        if self.episodes:
            return all(member.score is not None for member in draw.members)
        return self.partial or all(member.sampled for member in draw.members)

    def _mean_length(self, draws: list[Draw]) -> float:
        return _tokens(draws) / (len(draws) * self.n) if draws else math.nan


def _tokens(draws: Iterable[Draw]) -> int:
    return sum(draw.tokens for draw in draws)


def _mean_scores(draws: list[Draw]) -> Score:
    return means(score for draw in draws for score in draw.scores)


def _reasons(draws: list[Draw]) -> dict[str, int]:
    return dict(Counter(draw.verdict.reason for draw in draws if draw.verdict))
