"""Writes what OpenAI's APIs and vLLM's say about tokens: counts, ids and logprobs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rollpool.common.packed import TOKEN_DTYPE
from rollpool.gateway.apis.base import Json, Reply
from rollpool.gateway.chat.answers import ChatChoice

Scored = tuple[int, float]
# JSON has no infinity, and this is what OpenAI writes for a token that was ruled out.
_LOWEST_LOGPROB = -9999.0


def usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt.tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.prompt.tokens + reply.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }


def prompt_ids(reply: Reply) -> Json:
    if not reply.ask.token_ids:
        return {}
    return {"prompt_token_ids": np.frombuffer(reply.prompt.token_ids, TOKEN_DTYPE).tolist()}


def ending(reply: Reply, choice: ChatChoice) -> Json:
    """Why a choice ended, and vLLM's additions to it."""
    calls = "tool_calls" if choice.message.calls else "stop"
    sequence = choice.sequence
    own_token = sequence.HasField("stop_token_id") and (
        sequence.stop_token_id in reply.ask.params.stop_token_ids
    )
    return {
        "finish_reason": "length" if choice.cut_short else calls,
        "stop_reason": sequence.stop_token_id if own_token else choice.stop_string or None,
    } | ({"token_ids": list(sequence.token_ids)} if reply.ask.token_ids else {})


def scores(reply: Reply, choice: ChatChoice) -> Iterator[tuple[Scored, list[Scored]]]:
    """Each sampled token and its alternatives, of which an endpoint may fix the number."""
    sequence = choice.sequence
    width = len(sequence.top_token_ids) // max(1, len(sequence.token_ids))
    shown = min(width, reply.ask.logprobs or 0)
    tops = list(zip(sequence.top_token_ids, map(_finite, sequence.top_logprobs), strict=True))
    sampled = zip(sequence.token_ids, map(_finite, sequence.logprobs), strict=True)
    for position, scored in enumerate(sampled):
        yield scored, tops[position * width : position * width + shown]


def logprobs(reply: Reply, choice: ChatChoice) -> list[Json]:
    """A row for every sampled token, those of reasoning, calls and the stop included."""
    vocabulary = reply.prompt.vocabulary
    assert vocabulary
    known: dict[int, Json] = {}

    def row(scored: Scored) -> Json:
        id, logprob = scored
        if id not in known:
            data = vocabulary.token_bytes(id)
            known[id] = {"token": data.decode(errors="replace"), "bytes": list(data)}
        return known[id] | {"logprob": logprob}

    return [row(own) | {"top_logprobs": [*map(row, tops)]} for own, tops in scores(reply, choice)]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
