"""A drawn prompt and the work done on it. Joined pieces keep their budget, logprobs and spans."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from rollpool.client.results import Sequence, Span
from rollpool.client.rollouts.groups import Group, Prompt, Turn
from rollpool.client.rollouts.scores import TOTAL, Score


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["kept", "filtered", "failed"]
    reason: str = ""
    message: str = ""


KEPT = Verdict("kept")
UNKNOWN = -1  # the number of no revision, so its tokens are never carried over


def default_verdict(rewards: list[float]) -> Verdict:
    """Rewards that differ only by rounding give no signal, and huge advantages once normalised."""
    equal = math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)
    return Verdict("filtered", "equal rewards") if equal else KEPT


@dataclass(eq=False)
class Member:
    turns: list[Turn] = field(default_factory=list)  # only the last can be unfinished
    score: Score | None = None

    @property
    def sampled(self) -> bool:
        return bool(self.turns) and self.turns[-1].sequence.finish_reason != "cancelled"


@dataclass(eq=False)
class Draw:
    number: int  # its place in the data
    prompt: Prompt
    members: list[Member]
    # The numbers of the revisions that it was started on, and of those behind its tokens.
    made_by: set[int] = field(default_factory=set)
    # While it is launched:
    verdict: Verdict | None = None
    revision: str = ""  # what its requests name
    batch: int | None = None  # the one that it is expected in, if sampling runs ahead

    @property
    def oldest(self) -> int:
        return min(self.made_by - {UNKNOWN}, default=UNKNOWN)

    @property
    def tokens(self) -> int:
        return sum(len(turn.sequence.token_ids) for m in self.members for turn in m.turns)

    def reset(self) -> None:
        """The whole group starts again: keeping its finished members would keep the short ones."""
        self.members = [Member() for _ in self.members]
        self.made_by = set()

    def copy(self) -> Draw:
        """Its work so far, which further work leaves as it is."""
        members = [Member(list(member.turns), member.score) for member in self.members]
        return Draw(self.number, self.prompt, members, set(self.made_by))

    def extend(self, member: int, piece: Sequence, max_tokens: int | None) -> None:
        """Adds tokens to a single sample."""
        turns = self.members[member].turns
        sequence = replace(_join(turns[0].sequence, piece) if turns else piece, index=member)
        if sequence.finish_reason == "cancelled" and len(sequence.token_ids) == max_tokens:
            sequence = replace(sequence, finish_reason="length")
        if len(sequence.token_ids) or sequence.finish_reason != "cancelled":
            turns[:] = [Turn(self.prompt.token_ids, sequence)]

    def continuation(
        self, member: int, sampling: Mapping[str, Any]
    ) -> tuple[list[int], dict[str, Any]]:
        """The prompt and arguments that make the rest of a single sample."""
        turns = self.members[member].turns
        made: list[int] = turns[0].sequence.token_ids.tolist() if turns else []
        arguments = {**sampling, "n": 1, "continued_tokens": len(made)}
        for budget in ("max_tokens", "min_tokens"):
            if budget in arguments:
                arguments[budget] = max(0, arguments[budget] - len(made))
        if turns and (routed := turns[0].sequence.routed_experts) is not None:
            start = sampling.get("routed_experts_start", 0)
            arguments["routed_experts_start"] = start + len(routed)
        return self.prompt.token_ids + made, arguments

    @property
    def scores(self) -> list[Score]:
        return [member.score for member in self.members if member.score]

    def group(self) -> Group:
        scores, turns = self.scores, [list(member.turns) for member in self.members]
        assert len(scores) == len(turns), "a group is whole"
        rewards = [score[TOTAL] for score in scores]
        return Group(self.prompt, self.number, turns, rewards, [dict(score) for score in scores])


def _join(head: Sequence, tail: Sequence) -> Sequence:
    if not len(tail.token_ids):
        return replace(head, finish_reason=tail.finish_reason, stop_reason=tail.stop_reason)
    shift, spans = len(head.token_ids), list(head.spans)
    for span in tail.spans:
        start = spans.pop().start if spans[-1].revision == span.revision else span.start + shift
        spans.append(Span(span.revision, start, span.end + shift))
    return replace(
        tail,
        token_ids=np.concatenate([head.token_ids, tail.token_ids]),
        logprobs=np.concatenate([head.logprobs, tail.logprobs]),
        spans=spans,
        top_token_ids=_stack(head.top_token_ids, tail.top_token_ids),
        top_logprobs=_stack(head.top_logprobs, tail.top_logprobs),
        routed_experts=_stack(head.routed_experts, tail.routed_experts),
    )


def _stack(head: Any, tail: Any) -> Any:
    """A cancelled piece may lack its routed experts. The next one then has them."""
    parts = [part for part in (head, tail) if part is not None]
    return np.concatenate(parts) if parts else None
