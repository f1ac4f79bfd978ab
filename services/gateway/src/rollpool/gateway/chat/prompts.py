"""Turns a request into the tokens to sample from. Sampled text is never tokenized again."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from rollpool.common.errors import RollpoolError, invalid
from rollpool.common.packed import TOKEN_BYTES
from rollpool.gateway.chat.messages import Ask
from rollpool.gateway.chat.parsing import ReadingRules
from rollpool.gateway.chat.steering import steer
from rollpool.gateway.chat.template import Template
from rollpool.gateway.chat.tree import Cause, Ending, Transcript, Tree, Turn
from rollpool.gateway.chat.vocabulary import Vocabulary
from rollpool.v1.sampling_pb2 import SamplingParams


@dataclass(frozen=True, slots=True)
class ChatModel:
    """A base model's tokenizer and templates. Threads may share it."""

    vocabulary: Vocabulary
    template: Template | None
    tool_template: Template | None = None  # some models have one apart for requests with tools


@dataclass(slots=True)
class ChatPrompt:
    ask: Ask
    params: SamplingParams  # to send, in place of the request's own
    vocabulary: Vocabulary | None
    token_ids: bytes = b""
    new_ids: bytes = b""  # the end of `token_ids`, after the parent's sampled tokens
    parent: str = ""
    cause: Cause = ""
    reading: ReadingRules = field(default_factory=ReadingRules)
    # What each of its turns will need to be found again.
    ending: Ending = field(init=False)
    tools: bytes = b""
    settings: bytes = b""
    reasoning: dict[int, bytes] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return len(self.token_ids) // TOKEN_BYTES


def prepare(
    model: ChatModel | None, tree: Tree, ask: Ask, now: float, max_context: int = 0
) -> ChatPrompt:
    """Changes neither the tree nor the request. `max_context` is 0 while unknown.

    `now` is the Unix time, which some templates write. Token ids need no `model`.
    """
    params = SamplingParams()
    params.CopyFrom(ask.params)
    prompt = ChatPrompt(ask, params, model.vocabulary if model else None)
    try:
        if ask.raw is None:
            assert model
            parent = _from_messages(prompt, model, tree, now, max_context)
        else:
            parent = _from_raw(prompt, tree, max_context)
    except (RecursionError, msgspec.DecodeError) as error:
        raise invalid(f"A tool or a schema is not usable JSON: {error}") from error
    prompt.parent = parent.id if parent else ""
    prompt.token_ids = (tree.token_ids(parent) if parent else b"") + prompt.new_ids
    if not prompt.token_ids:
        raise invalid("The prompt has no tokens")
    if max_context:
        room = max_context - prompt.tokens
        if room < max(1, params.min_tokens):
            raise context_full(prompt.tokens, max_context)
        if params.max_tokens > room:
            params.max_tokens = room
    return prompt


def context_full(prompt_tokens: int, max_context: int) -> RollpoolError:
    return invalid(
        f"The prompt has {prompt_tokens} tokens, which leaves no room to answer in the context of "
        f"{max_context}",
        "CONTEXT_FULL",
        prompt_tokens=str(prompt_tokens),
        max_context=str(max_context),
    )


def _attach(prompt: ChatPrompt, tree: Tree, transcript: Transcript) -> Turn | None:
    parent, prompt.cause = tree.attach(transcript)
    prompt.ending = transcript.ending()
    prompt.tools, prompt.settings = transcript.tools, transcript.settings
    return parent


def _from_raw(prompt: ChatPrompt, tree: Tree, max_context: int) -> Turn | None:
    transcript = Transcript(prompt.ask)
    parent = _attach(prompt, tree, transcript)
    rest = transcript.data[parent.answered[0] if parent else 1 :]
    if isinstance(prompt.ask.raw, str):
        assert prompt.vocabulary
        text = rest.decode()
        _check_length(prompt.vocabulary, text, max_context)
        rest = prompt.vocabulary.encode_raw(text, follows=parent is not None)
    prompt.new_ids = rest
    return parent


def _from_messages(
    prompt: ChatPrompt, model: ChatModel, tree: Tree, now: float, max_context: int
) -> Turn | None:
    ask, vocabulary = prompt.ask, model.vocabulary
    template = (ask.tools and model.tool_template) or model.template
    if not template:
        message = "The model has no chat template. Use /v1/completions, or a model that has one"
        raise invalid(message, "NO_CHAT_TEMPLATE", fields="messages")
    template.check(ask)
    options = template.options(ask)
    transcript = Transcript(ask, template.settings_digest(options))
    parent = _attach(prompt, tree, transcript)

    if parent and ask.continues and parent.messages == len(ask.messages):
        # It goes on with the parent's own answer, whose tokens are all there.
        _, prompt.reading = steer(ask, template.traits, vocabulary, "", prompt.params)
        return parent
    text = template.after(ask, parent.messages, options, now) if parent else None
    if text is None:
        prompt.cause = "template" if parent else prompt.cause
        parent, text = None, template.whole(ask, options, now)
    known = parent.messages if parent else 0
    prompt.reasoning = {i: mark for i, mark in transcript.reasoning.items() if i >= known}
    lead, prompt.reading = steer(ask, template.traits, vocabulary, text, prompt.params)
    _check_length(vocabulary, text + lead, max_context)
    if parent:
        prompt.new_ids = _encode_after(parent, text + lead, template, vocabulary)
    else:
        prompt.new_ids = vocabulary.encode(text + lead)
    return parent


def _encode_after(parent: Turn, text: str, template: Template, vocabulary: Vocabulary) -> bytes:
    """`text` starts with the template's end of turn, which the model may have sampled itself."""
    last = int.from_bytes(parent.sampled_ids[-TOKEN_BYTES:], "little")
    end = next(vocabulary.controls(text), None)
    if end and not text[: end.start()].strip():
        ended = last == vocabulary.control_ids[end[0]] or last in template.traits.ender_ids
        if ended:
            # It is encoded and then cut off, because it can change how the next text is cut.
            return vocabulary.encode(text[end.start() :], follows=True)[TOKEN_BYTES:]
    return vocabulary.encode(text, follows=True)


def _check_length(vocabulary: Vocabulary, text: str, max_context: int) -> None:
    if max_context and (tokens := vocabulary.tokens_if_over(text, max_context)):
        raise context_full(tokens, max_context)
