"""OpenAI's Responses. No response is kept by its id, so each request holds the whole input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import msgspec

from rollpool.common.errors import RollpoolError
from rollpool.gateway.apis import errors, settings, tokens
from rollpool.gateway.apis.base import Api, Json, Reply, named_frame
from rollpool.gateway.apis.fields import Fields
from rollpool.gateway.chat.messages import Ask, Message, Tool, ToolCall
from rollpool.gateway.chat.traits import EFFORTS

_ITEMS = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_TEXTS = ("input_text", "output_text", "refusal")
_ECHOED_ON_ITEMS = ("id", "status", "phase", "caller", "parsed_arguments", "provider_data")
# An answer repeats these settings, and has these values for those that were left out.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
}
# A custom tool takes free text. Models know only functions, so it is shown as one.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class Responses(Api):
    name = "responses"

    def _read(self, body: Fields) -> Ask:
        ask = settings.start(body)
        given = {name: body.rest[name] for name in _REPEATED if body.rest.get(name) is not None}
        ask.echo = {"settings": _REPEATED | given, "tools": {}}
        for name in ("previous_response_id", "conversation"):
            body.only(name, remedy="Send the whole conversation in input")
        if instructions := body.get("instructions", str):
            ask.messages.append(Message("system", instructions))
        if body.holds("input", str):
            ask.messages.append(Message("user", body.get("input", str)))
        for item in body.children("input"):
            _read_item(item, ask.messages)
        settings.end_messages(ask, body, "input")
        ask.tools = [tool for fields in body.children("tools") for tool in _read_tools(ask, fields)]
        settings.read_openai_tool_choice(ask, body)
        settings.read_sampling(ask, body, "max_output_tokens")
        settings.read_template_options(ask, body)
        # The other things to include belong to hosted tools, or to reasoning that is hidden.
        included = body.get("include", list) or ()
        if not all(isinstance(name, str) for name in included):
            raise body.wrong("include", "must hold strings")
        wanted = "message.output_text.logprobs" in included
        settings.read_logprobs(ask, body, "top_logprobs", wanted)
        text = body.child("text")
        settings.read_format(ask, text.child("format"))
        ask.verbosity = text.word("verbosity", settings.VERBOSITIES, "")
        text.done()
        reasoning = body.child("reasoning")
        ask.effort = reasoning.word("effort", EFFORTS, "")
        reasoning.only("context", "auto", "all_turns")
        reasoning.only("mode", "standard")
        reasoning.done("summary", "generate_summary")
        body.only("background", False)
        body.only("context_management", [])
        body.only("truncation", "disabled", remedy="A full context is an error")
        body.done(*settings.OPENAI_IDLE, "client_metadata", "max_tool_calls")
        return ask

    def _plain(self, reply: Reply) -> Json:
        cut_short, params = reply.choices[0].cut_short, reply.prompt.params
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": reply.created,
            "model": reply.ask.model,
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "error": None,
            "output": list(_items(reply)),
            "temperature": params.temperature if params.HasField("temperature") else 1.0,
            "top_p": params.top_p if params.HasField("top_p") else 1.0,
            "usage": {
                "input_tokens": reply.prompt.tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt.tokens + reply.output_tokens,
            },
            **reply.ask.echo["settings"],
        }

    def _events(self, reply: Reply) -> Iterable[Json]:
        whole = self._plain(reply)
        begun: Json = {"status": "in_progress", "output": [], "usage": None}
        begun["incomplete_details"] = None
        yield {"type": "response.created", "response": whole | begun}
        yield {"type": "response.in_progress", "response": whole | begun}
        for index, item in enumerate(whole["output"]):
            for kind, event in _item_events(item):
                yield {"type": f"response.{kind}", "output_index": index} | event
        yield {"type": f"response.{whole['status']}", "response": whole}

    def _frames(self, events: Iterable[Json]) -> Iterable[bytes]:
        return (named_frame(event | {"sequence_number": n}) for n, event in enumerate(events))

    def error_event(self, error: RollpoolError) -> bytes:
        """The event has the fields at its top. The SDK raises only if they are nested too."""
        nested = errors.for_openai(error)
        return named_frame(nested["error"] | nested | {"type": "error", "sequence_number": 0})


def _read_item(item: Fields, messages: list[Message]) -> None:
    kind = item.word("type", _ITEMS, "message")
    if kind == "message":
        role = item.word("role", ("system", "developer", "user", "assistant"))
        text = settings.read_text(item, "content", _TEXTS, "" if role == "assistant" else "\n")
        if role == "assistant":
            _answer(messages, "content").content = text
        else:
            messages.append(Message("user" if role == "user" else "system", text))
    elif kind == "reasoning":
        text = settings.read_text(item, "content", ("reasoning_text", "text"), "")
        _answer(messages, "content", "calls", "reasoning").reasoning = text
    elif kind.endswith("_output"):
        text = settings.read_text(item, "output", _TEXTS)
        messages.append(Message("tool", text, call_id=item.get("call_id", str) or ""))
    else:
        name = _qualified(item.get("namespace", str), item.need("name", str))
        if kind == "function_call":
            arguments = item.need("arguments", str)
        else:
            arguments = settings.as_json({"input": item.need("input", str)})
        _answer(messages).calls += (ToolCall(name, arguments, item.need("call_id", str)),)
    item.done(*_ECHOED_ON_ITEMS, "encrypted_content", "summary", "name", "namespace")


def _answer(messages: list[Message], *unset: str) -> Message:
    """One answer is several items. Another starts where the last has one of these parts."""
    last = messages[-1] if messages else None
    if last is None or last.role != "assistant" or any(getattr(last, part) for part in unset):
        messages.append(last := Message("assistant"))
    return last


def _read_tools(ask: Ask, fields: Fields, namespace: str | None = None) -> Iterator[Tool]:
    kind = fields.word("type", ("function", "custom") + ("namespace",) * (namespace is None))
    if kind == "namespace":
        name = fields.need("name", str)
        for inner in fields.children("tools"):
            yield from _read_tools(ask, inner, name)
        fields.done("description")
        return
    tool = settings.read_function(fields)
    if kind == "custom":
        tool["parameters"] = _CUSTOM_PARAMETERS
        if grammar := fields.child("format").get("definition", str):
            about = tool.get("description", "")
            tool["description"] = f"{about}\n\nThe input follows this grammar:\n{grammar}".lstrip()
    own = {"name": tool["name"]} | ({"namespace": namespace} if namespace else {})
    tool["name"] = _qualified(namespace, tool["name"])
    ask.echo["tools"][tool["name"]] = kind, own
    fields.only("allowed_callers", ["direct"])
    if fields.flag("strict"):
        ask.strict_tools.add(tool["name"])
    fields.done("defer_loading", "output_schema")
    yield tool


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _items(reply: Reply) -> Iterator[Json]:
    [choice] = reply.choices
    message = choice.message
    if message.reasoning:
        thought = [{"type": "reasoning_text", "text": message.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": thought}
    if message.content or not message.calls:
        logprobs = [] if reply.ask.logprobs is None else tokens.logprobs(reply, choice)
        part = {"type": "output_text", "text": message.content, "annotations": []}
        yield {
            "type": "message",
            "id": f"msg_{reply.id}",
            "role": "assistant",
            "status": "incomplete" if choice.cut_short else "completed",
            "content": [part | {"logprobs": logprobs}],
        }
    for call in message.calls:
        kind, own = reply.ask.echo["tools"][call.name]
        item = {"id": f"fc_{call.id}", "call_id": call.id, "status": "completed"} | own
        text = msgspec.json.decode(call.arguments).get("input") if kind == "custom" else None
        if isinstance(text, str):
            yield item | {"type": "custom_tool_call", "input": text}
        else:  # also a custom tool's call without its text, which the agent then sees as wrong
            yield item | {"type": "function_call", "arguments": call.arguments}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place: Json = {"item_id": item["id"]}
    begun = item | {"status": "in_progress"}
    if "content" in item:
        [part] = item["content"]
        place["content_index"] = 0
        scored = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        empty = part | {"text": ""} | {name: [] for name in scored}
        yield "output_item.added", {"item": begun | {"content": []}}
        yield "content_part.added", place | {"part": empty}
        yield f"{part['type']}.delta", place | scored | {"delta": part["text"]}
        yield f"{part['type']}.done", place | scored | {"text": part["text"]}
        yield "content_part.done", place | {"part": part}
    else:
        key = "arguments" if item["type"] == "function_call" else "input"
        yield "output_item.added", {"item": begun | {key: ""}}
        yield f"{item['type']}_{key}.delta", place | {"delta": item[key]}
        yield f"{item['type']}_{key}.done", place | {key: item[key], "name": item["name"]}
    yield "output_item.done", {"item": item}
