"""Turns sampled tokens into what the agent is told, and into the turn that is recorded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rollpool.common.packed import TOKEN_DTYPE
from rollpool.gateway.chat.messages import Message, ToolCall
from rollpool.gateway.chat.prompts import ChatPrompt
from rollpool.gateway.chat.tree import Turn, call_id, canonical, digest
from rollpool.gateway.chat.vocabulary import Vocabulary
from rollpool.v1.sampling_pb2 import FINISH_REASON_STOP, Sequence

# No text holds this byte, so no prompt repeats an answer that has no text at all.
_NO_TEXT = b"\xff"


@dataclass(frozen=True, slots=True)
class ChatChoice:
    sequence: Sequence
    message: Message
    turn: Turn
    reasoning_tokens: int
    stop_string: str  # the caller's stop string that ended it, if one did

    @property
    def cut_short(self) -> bool:
        return self.sequence.finish_reason != FINISH_REASON_STOP


def read_choice(prompt: ChatPrompt, sequence: Sequence, turn_id: str) -> ChatChoice:
    ask, vocabulary = prompt.ask, prompt.vocabulary
    ids = list(sequence.token_ids)
    sampled = np.array(ids, TOKEN_DTYPE).tobytes()
    stop = sequence.stop_string if sequence.stop_string in ask.params.stop else ""
    message = Message("assistant")
    if vocabulary:
        message = prompt.reading.parse(_shown_text(prompt, vocabulary, sequence, ids, stop))
    message.calls = tuple(
        ToolCall(call.name, call.arguments, call_id(turn_id, index))
        for index, call in enumerate(message.calls[: None if ask.parallel_calls else 1])
    )

    count, reasoning = len(ask.messages) + (not ask.continues), dict(prompt.reasoning)
    if ask.raw is None:
        prefill = ask.messages[-1].content if ask.continues else ""
        answer = canonical(Message("assistant", prefill + message.content, calls=message.calls))
        if message.reasoning:
            reasoning[count - 1] = digest(message.reasoning.strip())
    elif vocabulary and isinstance(ask.raw, str):
        answer = vocabulary.decode(ids).encode() or _NO_TEXT
    else:
        answer = sampled or _NO_TEXT
    cut_short = sequence.finish_reason != FINISH_REASON_STOP
    turn = Turn(
        id=turn_id,
        parent=prompt.parent,
        cause="resampled" if sequence.index else prompt.cause,
        prompt_ids=prompt.new_ids,
        sampled_ids=sampled,
        asked=prompt.ending.asked,
        answered=prompt.ending.answered(answer),
        messages=count,
        tools=prompt.tools,
        settings=prompt.settings,
        reasoning=reasoning,
        unfinished=cut_short and bool(message.content.strip()) and not message.calls,
    )
    thought = _reasoning_tokens(prompt, vocabulary, ids, message) if vocabulary else 0
    return ChatChoice(sequence, message, turn, thought, stop)


def _shown_text(
    prompt: ChatPrompt, vocabulary: Vocabulary, sequence: Sequence, ids: list[int], stop: str
) -> str:
    """Without what ended it, and without the special tokens that are no part of its format."""
    ask, markers = prompt.ask, prompt.reading.markers
    kept = {vocabulary.control_ids.get(marker) for marker in markers}
    if ids and sequence.HasField("stop_token_id") and ids[-1] not in kept and not ask.show_stop:
        ids = ids[:-1]
    hidden = set() if ask.show_special else (vocabulary.special_ids.intersection(ids) - kept)
    text = vocabulary.decode(ids, hidden)
    if stop:
        # The last token completed it. An earlier one can have been passed under min_tokens.
        before_last = len(vocabulary.decode(ids[:-1], hidden).rstrip("\ufffd"))
        at = text.find(stop, max(0, before_last - len(stop) + 1))
        if (at := at if at >= 0 else text.rfind(stop)) >= 0:
            text = text[: at + len(stop) * ask.show_stop]
    return text


def _reasoning_tokens(
    prompt: ChatPrompt, vocabulary: Vocabulary, ids: list[int], message: Message
) -> int:
    if not message.reasoning:
        return 0
    closer = prompt.reading.think[1] if prompt.reading.think else "<|end|>"
    if (closer_id := vocabulary.control_ids.get(closer)) is not None:
        return ids.index(closer_id) + 1 if closer_id in ids else len(ids)
    # Where the closer is ordinary text, the reasoning's share of the characters has to do.
    return min(len(ids), len(ids) * len(message.reasoning) // len(vocabulary.decode(ids)))
