"""An account as plain, versioned data that JSON and `torch.load(weights_only=True)` both take.

It holds no prompt: those are read again from the data, by their place. It names no request.
Version 1 has each turn's whole prompt, where version 2 has the episode's pieces.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from rollpool.client.results import Sequence, Span
from rollpool.client.rollouts.account import Account
from rollpool.client.rollouts.draws import Draw, Member
from rollpool.client.rollouts.groups import Prompt, Turn, episode_turn, stored_prompt
from rollpool.client.rollouts.scores import TOTAL
from rollpool.client.rollouts.selection import GroupHistory
from rollpool.client.rollouts.transcripts import NO_PIECE, Piece, StoredPrompt, Transcript
from rollpool.common.errors import invalid
from rollpool.common.packed import TOKEN_DTYPE
from rollpool.common.routed_experts import pack, unpack
from rollpool.v1.sampling_pb2 import RoutedExperts

VERSION = 2
READS_VERSIONS = (1, VERSION)
_Count = Annotated[int, msgspec.Meta(ge=0)]
_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


class _Turn(msgspec.Struct):
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length", "cancelled"]
    stop_reason: int | str | None
    spans: list[Span]
    top_token_ids: list[list[int]] | None
    top_logprobs: list[list[float]] | None
    # With neither of these, the prompt is the draw's own.
    last_piece: _Count | None = None  # the prompt is `prompt_length` tokens, and ends in this piece
    prompt_length: _Count = 0
    prompt_token_ids: _TokenIds | None = None  # in version 1
    routed_experts: bytes | None = None  # a serialized RoutedExperts


class _Piece(msgspec.Struct):
    parent: int
    start: _Count
    token_ids: _TokenIds


class _Member(msgspec.Struct):
    turns: list[_Turn]
    reward: float | None
    reward_parts: dict[str, float] = {}
    pieces: list[_Piece] = []


class _Draw(msgspec.Struct):
    number: _Count
    made_by: list[int]
    members: list[_Member]


class State(msgspec.Struct):
    version: int
    job_uid: str
    seed: int
    terms: str  # what the tokens were sampled under; with other terms they cannot be used
    position: _Count
    checksum: int  # of the prompts before `position`
    lineage: list[int]
    rewinds: int | None
    history: GroupHistory
    resumed: _Count
    resumed_tokens: _Count
    generated_tokens: _Count
    draws: list[_Draw]
    resumes: int = 0
    numbers: dict[str, int] = {}  # of the revisions that spans name
    skipped: dict[int, int] = {}  # by number, their `skipped_numbers`


def dump(account: Account, terms: str, checksum: int) -> dict[str, Any]:
    draws = [
        _Draw(draw.number, sorted(draw.made_by), [_dump_member(m) for m in draw.members])
        for draw in account.open.values()
    ]
    state = State(
        version=VERSION,
        job_uid=account.job_uid,
        seed=account.seed,
        terms=terms,
        position=account.position,
        checksum=checksum,
        lineage=sorted(account.lineage),
        rewinds=account.rewinds,
        history=account.history,
        resumed=account.resumed,
        resumed_tokens=account.resumed_tokens,
        generated_tokens=account.generated_tokens,
        draws=draws,
        resumes=account.resumes,
        numbers=account.numbers,
        skipped=account.skipped,
    )
    plain: dict[str, Any] = msgspec.to_builtins(state, str_keys=True)
    return plain


def parse(plain: Any) -> State:
    version = plain.get("version") if isinstance(plain, Mapping) else None
    if version not in READS_VERSIONS:
        raise invalid(f"the state has version {version!r}; this release reads 1 to {VERSION}")
    try:
        state = msgspec.convert(plain, State, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid(f"the state is damaged: {error}") from None
    if any(draw.number >= state.position for draw in state.draws):
        raise invalid("the state is damaged: it has a draw beyond its place in the data")
    if not all(_pieces_fit(member) for draw in state.draws for member in draw.members):
        raise invalid("the state is damaged: an episode's prompts do not fit together")
    return state


def restore(state: State, like: Account, terms: str, prompts: Mapping[int, Prompt]) -> Account:
    """The saved account under the settings of `like`. Another job keeps the prompts, not tokens."""
    same_job = state.job_uid == like.job_uid
    draws = {}
    for saved in state.draws:
        draw = Draw(saved.number, prompts[saved.number], [Member() for _ in range(like.n)])
        if same_job and state.terms == terms:
            draw.made_by = set(saved.made_by)
            draw.members = [_load_member(m, i, draw.prompt) for i, m in enumerate(saved.members)]
        draws[draw.number] = draw
    return replace(
        like,
        seed=state.seed,
        position=state.position,
        open=draws,
        lineage=set(state.lineage) if same_job else set(),
        rewinds=state.rewinds,
        resumes=state.resumes,
        numbers=state.numbers if same_job else {},
        skipped=state.skipped if same_job else {},
        history=state.history,
        resumed=state.resumed,
        resumed_tokens=state.resumed_tokens,
        generated_tokens=state.generated_tokens,
        branch_causes=Counter(),
        unsettled=None,
    )


def _dump_member(member: Member) -> _Member:
    stored = stored_prompt(member.turns[0]) if member.turns else None
    pieces = [
        _Piece(parent, start, np.frombuffer(tokens, TOKEN_DTYPE).tolist())
        for parent, start, tokens in (stored.pieces if stored else ())
    ]
    parts = dict(member.score or {})
    return _Member([_dump_turn(t) for t in member.turns], parts.pop(TOTAL, None), parts, pieces)


def _dump_turn(turn: Turn) -> _Turn:
    sequence, stored, routed = turn.sequence, stored_prompt(turn), turn.sequence.routed_experts
    return _Turn(
        sequence.token_ids.tolist(),
        sequence.logprobs.tolist(),
        sequence.finish_reason,
        sequence.stop_reason,
        sequence.spans,
        None if sequence.top_token_ids is None else sequence.top_token_ids.tolist(),
        None if sequence.top_logprobs is None else sequence.top_logprobs.tolist(),
        stored.last if stored else None,
        stored.length if stored else 0,
        routed_experts=None if routed is None else pack(routed, 0).SerializeToString(),
    )


def _pieces_fit(member: _Member) -> bool:
    def ends_in(index: int, length: int, among: int) -> bool:
        if not 0 <= index < among:
            return False
        return 0 < length - member.pieces[index].start <= len(member.pieces[index].token_ids)

    return all(
        (piece.parent, piece.start) == (NO_PIECE, 0) or ends_in(piece.parent, piece.start, index)
        for index, piece in enumerate(member.pieces)
    ) and all(
        turn.last_piece is None or ends_in(turn.last_piece, turn.prompt_length, len(member.pieces))
        for turn in member.turns
    )


def _load_member(saved: _Member, index: int, prompt: Prompt) -> Member:
    pieces = [
        Piece(piece.parent, piece.start, np.array(piece.token_ids, TOKEN_DTYPE).tobytes())
        for piece in saved.pieces
    ]
    whole_prompts = any(turn.prompt_token_ids for turn in saved.turns)
    transcript, turns = Transcript(), []
    for turn in saved.turns:
        sequence = _load_sequence(turn, index)
        if turn.last_piece is not None:
            stored = StoredPrompt(pieces, turn.last_piece, turn.prompt_length)
            turns.append(episode_turn(stored, sequence))
        elif whole_prompts:
            stored = transcript.store(np.array(turn.prompt_token_ids or prompt.token_ids))
            turns.append(episode_turn(stored, sequence))
        else:
            turns.append(Turn(prompt.token_ids, sequence))
    score = None if saved.reward is None else {TOTAL: saved.reward, **saved.reward_parts}
    return Member(turns, score)


def _load_sequence(turn: _Turn, member: int) -> Sequence:
    routed = turn.routed_experts
    return Sequence(
        index=member,
        token_ids=np.array(turn.token_ids, np.int64),
        logprobs=np.array(turn.logprobs, np.float32),
        finish_reason=turn.finish_reason,
        stop_reason=turn.stop_reason,
        spans=turn.spans,
        top_token_ids=np.array(turn.top_token_ids, np.int64) if turn.top_token_ids else None,
        top_logprobs=np.array(turn.top_logprobs, np.float32) if turn.top_logprobs else None,
        routed_experts=unpack(RoutedExperts.FromString(routed)) if routed else None,
    )
