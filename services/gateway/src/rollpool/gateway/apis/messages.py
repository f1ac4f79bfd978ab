"""Anthropic's Messages, and its count of tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec

from rollpool.common.errors import RollpoolError
from rollpool.gateway.apis import errors, settings
from rollpool.gateway.apis.base import Api, Json, Reply, named_frame
from rollpool.gateway.apis.fields import Fields
from rollpool.gateway.chat.messages import Ask, Message, Role, Tool, ToolCall
from rollpool.gateway.chat.traits import EFFORTS

_IDLE = ("cache_control", "inference_geo", "service_tier", "speed", "user_profile_id")
# Claude Code puts a block that differs in every request first in its system prompt. It is for
# Anthropic's billing, and would make every turn a branch.
_BILLING_BLOCK = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# A budget is a target in this API, where max_tokens is the bound. Models take one as an effort.
_MEDIUM_BUDGET_TOKENS, _HIGH_BUDGET_TOKENS = 4096, 16_384


class Messages(Api):
    name = "messages"

    def _read(self, body: Fields) -> Ask:
        ask = settings.start(body)
        if system := _read_system(body):
            ask.messages.append(Message("system", system))
        for role, run in groupby(body.children("messages"), _role):
            if role == "assistant":
                ask.messages.append(_read_answer(run))
            else:
                ask.messages += [message for fields in run for message in _read_turn(role, fields)]
        ask.continues = bool(ask.messages) and ask.messages[-1].role == "assistant"
        settings.end_messages(ask, body, "messages")
        ask.tools = [_read_tool(ask, tool) for tool in body.children("tools")]
        _read_tool_choice(ask, body.child("tool_choice"))
        settings.read_sampling(ask, body, "max_tokens", stop_name="stop_sequences")
        settings.read_template_options(ask, body)
        _read_thinking(ask, body.child("thinking"))
        config = body.child("output_config")
        ask.effort = config.word("effort", EFFORTS, ask.effort)
        settings.read_format(ask, config.child("format"))
        config.done()
        settings.read_format(ask, body.child("output_format"))
        ask.user = body.child("metadata").get("user_id", str) or ask.user
        _read_context_management(body.child("context_management"))
        body.only("mcp_servers", [], remedy="The gateway runs no tools")
        body.done(*_IDLE)
        return ask

    def _plain(self, reply: Reply) -> Json:
        return _message(reply) | {"content": _blocks(reply)} | _ending(reply)

    def _events(self, reply: Reply) -> Iterable[Json]:
        whole = _message(reply)
        usage = {"input_tokens": reply.prompt.tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": whole | {"usage": usage}}
        for index, block in enumerate(_blocks(reply)):
            empty, deltas = _streamed(block)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": _ending(reply), "usage": whole["usage"]}
        yield {"type": "message_stop"}

    def _frames(self, events: Iterable[Json]) -> Iterable[bytes]:
        return map(named_frame, events)

    def error(self, error: RollpoolError) -> tuple[int, bytes]:
        return errors.status(error), msgspec.json.encode(errors.for_anthropic(error))

    def error_event(self, error: RollpoolError) -> bytes:
        return named_frame(errors.for_anthropic(error))


def read_count(body: bytes) -> Ask:
    return Messages().read(body)


def count(tokens: int) -> bytes:
    return msgspec.json.encode({"input_tokens": tokens})


def _read_system(body: Fields) -> str:
    if not body.holds("system", list):
        return body.get("system", str, list) or ""
    texts = [settings.part_text(b, b.word("type", ("text",))) for b in body.children("system")]
    return "\n".join(text for text in texts if not text.startswith(_BILLING_BLOCK))


def _role(fields: Fields) -> Role:
    role: Role = fields.word("role", ("user", "assistant", "system"))
    return role


def _read_turn(role: Role, fields: Fields) -> Iterator[Message]:
    """Tools' results are messages of their own, which go before the user's text."""
    if role == "user" and fields.holds("content", list):
        texts, blocks = [], fields.children("content")
        for block in blocks:
            if (kind := block.word("type", ("text", "tool_result"))) == "text":
                texts.append(settings.part_text(block, kind))
                continue
            result = settings.read_text(block, "content", ("text",))
            yield Message("tool", result, call_id=block.need("tool_use_id", str))
            block.done("cache_control", "is_error")
        if texts or not blocks:
            yield Message("user", "\n".join(texts))
    else:
        yield Message(role, settings.read_text(fields, "content", ("text",)))
    fields.done()


def _read_answer(run: Iterable[Fields]) -> Message:
    """The API joins an assistant's messages that follow each other."""
    texts, thoughts, calls = [], [], []
    for fields in run:
        if not fields.holds("content", list):
            texts.append(fields.get("content", str, list) or "")
        for block in fields.children("content"):
            kind = block.word("type", ("text", "thinking", "redacted_thinking", "tool_use"))
            if kind == "text":
                texts.append(settings.part_text(block, kind))
            elif kind == "tool_use":
                arguments = settings.as_json(block.need("input", dict))
                calls.append(ToolCall(block.need("name", str), arguments, block.need("id", str)))
                block.done("cache_control", "caller")
            else:
                thoughts.append(block.get("thinking", str) or "")
                block.done("cache_control", "data", "signature")
        fields.done()
    return Message("assistant", "".join(texts), "".join(thoughts), tuple(calls))


def _read_tool(ask: Ask, fields: Fields) -> Tool:
    fields.word("type", ("custom",), "custom")
    tool = settings.read_function(fields, "input_schema")
    if examples := fields.get("input_examples", list):
        tool["examples"] = examples
    fields.only("allowed_callers", ["direct"])
    if fields.flag("strict"):
        ask.strict_tools.add(tool["name"])
    fields.done("cache_control", "defer_loading", "eager_input_streaming")
    return tool


def _read_tool_choice(ask: Ask, choice: Fields) -> None:
    kind = choice.word("type", _CHOICES, "auto")
    ask.tool_choice = _CHOICES[kind]  # type: ignore[assignment]
    if kind == "tool":
        ask.only_tools = {choice.need("name", str)}
    ask.parallel_calls = not choice.flag("disable_parallel_tool_use")
    choice.done()
    settings.check_tools(ask)


def _read_thinking(ask: Ask, thinking: Fields) -> None:
    """An agent that did not ask for thinking blocks may take the first block for the text."""
    kind = thinking.word("type", ("enabled", "adaptive", "disabled"), "")
    ask.thinking = kind != "disabled" if kind else None
    display = thinking.word("display", ("summarized", "omitted"), "summarized")
    ask.show_reasoning = bool(ask.thinking) and display != "omitted"
    if (budget := thinking.get("budget_tokens", int)) is not None and ask.thinking:
        rank = (budget >= _MEDIUM_BUDGET_TOKENS) + (budget >= _HIGH_BUDGET_TOKENS)
        ask.effort = ("low", "medium", "high")[rank]
    thinking.done()


def _read_context_management(management: Fields) -> None:
    """Passes the one edit that changes nothing, which Claude Code sends."""
    for edit in management.children("edits"):
        edit.word("type", ("clear_thinking_20251015",))
        if edit.get("keep", str, dict) not in ("all", {"type": "all"}):
            raise edit.unsupported(
                "keep", 'Sampled tokens stay in the context, so it must be "all"'
            )
        edit.done()
    management.done()


def _message(reply: Reply) -> Json:
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.ask.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {
            "input_tokens": reply.prompt.tokens,
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        },
    }


def _ending(reply: Reply) -> Json:
    [choice] = reply.choices
    if choice.cut_short:
        reason = "max_tokens"
    elif choice.message.calls:
        reason = "tool_use"
    else:
        reason = "stop_sequence" if choice.stop_string else "end_turn"
    stop = choice.stop_string if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": stop}


def _blocks(reply: Reply) -> list[Json]:
    message = reply.choices[0].message
    blocks: list[Json] = []
    if message.reasoning and reply.ask.show_reasoning:
        # Agents drop a block that has no signature. Nothing checks this one.
        blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": reply.id})
    if message.content or not message.calls:
        blocks.append({"type": "text", "text": message.content})
    for call in message.calls:
        arguments = msgspec.Raw(call.arguments.encode())
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    return blocks


def _streamed(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a block starts without, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        text = bytes(block["input"]).decode()
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": text}]
    names = ("thinking", "signature")
    return dict.fromkeys(names, ""), [{"type": f"{n}_delta", n: block[n]} for n in names]
