"""OpenAI's Chat Completions, with vLLM's common extras."""

from __future__ import annotations

from collections.abc import Iterable

from rollpool.gateway.apis import settings, tokens
from rollpool.gateway.apis.base import Api, Json, Reply
from rollpool.gateway.apis.fields import Fields
from rollpool.gateway.chat.answers import ChatChoice
from rollpool.gateway.chat.messages import Ask, Message, Tool, ToolCall
from rollpool.gateway.chat.traits import EFFORTS

_ROLES = ("system", "developer", "user", "assistant", "tool")
# What SDKs and proxies leave on an answer that the agent sends back.
_ECHOED = ("annotations", "cache_control", "parsed", "provider_specific_fields", "thinking_blocks")


class ChatCompletions(Api):
    name = "chat_completions"

    def _read(self, body: Fields) -> Ask:
        ask = settings.start(body)
        ask.messages = [_read_message(message) for message in body.children("messages")]
        ask.continues = body.flag("continue_final_message")
        body.only("add_generation_prompt", not ask.continues)
        settings.end_messages(ask, body, "messages")
        ask.tools = [_read_tool(tool) for tool in body.children("tools")]
        ask.strict_tools = {tool["name"] for tool in ask.tools if tool.get("strict")}
        settings.read_openai_tool_choice(ask, body)
        settings.read_sampling(ask, body, "max_tokens", "max_completion_tokens")
        settings.read_choices(ask, body)
        wanted = body.flag("logprobs")
        settings.read_logprobs(ask, body, "top_logprobs", wanted)
        if not (wanted or ask.logprobs):
            ask.logprobs = None
        settings.read_format(ask, body.child("response_format"))
        settings.read_template_options(ask, body)
        ask.effort = body.word("reasoning_effort", EFFORTS, "")
        ask.verbosity = body.word("verbosity", settings.VERBOSITIES, "")
        ask.show_reasoning = body.flag("include_reasoning", True)
        ask.token_ids = body.flag("return_token_ids")
        body.only("modalities", ["text"], remedy="Answers are text")
        for name in ("functions", "function_call"):
            body.only(name, remedy="Use tools and tool_choice")
        body.done(*settings.OPENAI_IDLE, "prediction")
        return ask

    def _plain(self, reply: Reply) -> Json:
        choices = [
            {"index": choice.sequence.index, "message": _message(reply, choice)}
            | _ending(reply, choice)
            for choice in reply.choices
        ]
        whole = {"choices": choices, "usage": tokens.usage(reply)}
        return _head(reply, "chat.completion") | whole | tokens.prompt_ids(reply)

    def _events(self, reply: Reply) -> Iterable[Json]:
        head, once = _head(reply, "chat.completion.chunk"), tokens.prompt_ids(reply)
        for choice in reply.choices:
            message, place = _message(reply, choice), {"index": choice.sequence.index}
            deltas = [{"role": "assistant", "content": None if choice.message.calls else ""}]
            deltas += [{k: message[k]} for k in ("reasoning_content", "content") if message.get(k)]
            for index, call in enumerate(message.get("tool_calls", ())):
                deltas.append({"tool_calls": [{"index": index} | call]})  # type: ignore[dict-item]
            for delta in deltas:
                yield head | once | {"choices": [place | {"delta": delta, "finish_reason": None}]}
                once = {}
            yield head | {"choices": [place | {"delta": {}} | _ending(reply, choice)]}
        if reply.ask.stream_usage:
            yield head | {"choices": [], "usage": tokens.usage(reply)}


def _read_message(fields: Fields) -> Message:
    role = fields.word("role", _ROLES)
    message = Message("system" if role == "developer" else role)
    if role == "assistant":
        message.content = settings.read_text(fields, "content", ("text", "refusal"), "")
    else:
        message.content = settings.read_text(fields, "content", ("text",))
    if not fields.rest:
        return message
    message.name = fields.get("name", str) or ""
    if role == "tool":
        message.call_id = fields.get("tool_call_id", str) or ""
    elif role == "assistant":
        message.content += fields.get("refusal", str) or ""
        first, second = fields.get("reasoning_content", str), fields.get("reasoning", str)
        message.reasoning = first or second or ""
        message.calls = tuple(map(_read_call, fields.children("tool_calls")))
    fields.done(*_ECHOED)
    return message


def _read_call(fields: Fields) -> ToolCall:
    fields.word("type", ("function",), "function")
    function = fields.child("function")
    arguments = function.get("arguments", str, dict) or ""
    text = arguments if isinstance(arguments, str) else settings.as_json(arguments)
    call = ToolCall(function.need("name", str), text, fields.get("id", str) or "")
    function.done("parsed_arguments")
    fields.done("index", *_ECHOED)
    return call


def _read_tool(fields: Fields) -> Tool:
    fields.word("type", ("function",), "function")
    function = fields.child("function")
    tool = settings.read_function(function)
    if (strict := function.get("strict", bool)) is not None:
        tool["strict"] = strict  # `apply_chat_template` would show it
    function.done()
    fields.done("cache_control")
    return tool


def _head(reply: Reply, kind: str) -> Json:
    name = f"chatcmpl-{reply.id}"
    return {"id": name, "object": kind, "created": reply.created, "model": reply.ask.model}


def _message(reply: Reply, choice: ChatChoice) -> Json:
    message = choice.message
    content = message.content or (None if message.calls else "")
    written: Json = {"role": "assistant", "content": content, "refusal": None}
    if message.reasoning and reply.ask.show_reasoning:
        written["reasoning_content"] = message.reasoning
    if message.calls:
        written["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
    return written


def _ending(reply: Reply, choice: ChatChoice) -> Json:
    wanted = reply.ask.logprobs is not None
    logprobs = {"content": tokens.logprobs(reply, choice), "refusal": None} if wanted else None
    return {"logprobs": logprobs} | tokens.ending(reply, choice)
