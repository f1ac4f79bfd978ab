"""Renders a request with a chat template: whole, or only what follows an answer."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from rollpool.common.errors import RollpoolError, invalid
from rollpool.gateway.chat.messages import Ask, Message, Tool, ToolCall
from rollpool.gateway.chat.sandbox import Sandboxed, TemplateFailed
from rollpool.gateway.chat.traits import EFFORTS, HISTORY, PROBE_TOOL, examine
from rollpool.gateway.chat.tree import digest
from rollpool.gateway.chat.vocabulary import Vocabulary, unmarked

Options = dict[str, Any]

MAX_DEPTH = 64
# Agents send these whatever the model is, so a template need not know them.
_REASONING_OPTIONS = frozenset({"enable_thinking", "thinking", "reasoning_effort"})
_NOT_OPTIONS = frozenset({"messages", "tools", "add_generation_prompt", "strftime_now"})
# Stands for an answer whose tokens are known. No agent can guess it.
_STAND_IN = secrets.token_hex(12)


class Template:
    def __init__(self, source: str, vocabulary: Vocabulary, tokens: Mapping[str, str]) -> None:
        """`tokens` has the tokenizer's `bos_token` and the like. Raises TemplateFailed."""
        self._program = Sandboxed(source)
        self._vocabulary = vocabulary
        self._tokens = tokens
        self._history_digest = functools.lru_cache(64)(self._digest_history)
        self.traits = examine(source, vocabulary, self._run)

    def options(self, ask: Ask) -> Options:
        """The variables that the request sets."""
        options: Options = {}
        thinking = ask.thinking
        if thinking is None and ask.effort:
            thinking = ask.effort != "none"
        if thinking is not None:
            options = {"enable_thinking": thinking, "thinking": thinking}
        if ask.effort and self.traits.efforts:
            rank = EFFORTS.index(ask.effort)
            # An effort that the template lacks becomes the nearest, but never "none".
            options["reasoning_effort"] = min(
                self.traits.efforts,
                key=lambda e: (e == "none" and rank > 0, abs(EFFORTS.index(e) - rank)),
            )
        if ask.verbosity:
            options["verbosity"] = ask.verbosity
        for name, value in ask.template_options.items():
            settable = name not in _NOT_OPTIONS and name not in self._tokens
            if not (settable and (name in self._program.variables or name in _REASONING_OPTIONS)):
                message = f"chat_template_kwargs has {name!r}, which the template does not take"
                raise invalid(message, "NOT_SUPPORTED", fields="chat_template_kwargs")
            options[name] = self._safe(value)
        return options

    def settings_digest(self, options: Options) -> bytes:
        """Differs between options only if they change more than the generation prompt."""
        return self._history_digest(tuple(sorted(options.items())))

    def check(self, ask: Ask) -> None:
        """Refuses tools that the model would never see, or whose calls could not be read."""
        if ask.tools and not self.traits.tools:
            raise _unable("does not show tools, so the model would never see them")
        if ask.tools and not self.traits.calls:
            raise _unable("writes tool calls or their results in no format that the gateway reads")

    def whole(self, ask: Ask, options: Options, now: float) -> str:
        return self._render(ask.messages[: -1 if ask.continues else None], ask.tools, options, now)

    def after(self, ask: Ask, count: int, options: Options, now: float) -> str | None:
        """What follows the answer that is message number `count`, from its end of turn on.

        The messages before it are not rendered. None if the template hides where an answer ends.
        """
        traits = self.traits
        calls = tuple(
            ToolCall(call.name, f'{{"x":"{_STAND_IN}"}}', call.id)
            for call in ask.messages[count - 1].calls[0 if traits.two_calls else -1 :]
        )
        messages = [
            Message("user", "x"),
            Message("assistant", "" if calls else _STAND_IN, calls=calls),
            *ask.messages[count : -1 if ask.continues else None],
        ]
        if traits.late_header and ask.messages[0].role == "system":
            messages.insert(0, ask.messages[0])
        tools = ask.tools if traits.late_header or not ask.tools else [PROBE_TOOL]
        _, found, rest = self._render(messages, tools, options, now).rpartition(_STAND_IN)
        if not (found and calls and traits.calls):
            return rest if found else None
        ends = (m for m in self._vocabulary.controls(rest) if m[0] not in traits.calls.markers)
        return rest[end.start() :] if (end := next(ends, None)) else None

    def _render(
        self, messages: list[Message], tools: list[Tool], options: Options, now: float
    ) -> str:
        needed: Tool = {}
        if not self.traits.bare_tools:
            needed = {"description": "", "parameters": {"type": "object", "properties": {}}}
        shown = [{"type": "function", "function": self._safe(t | needed | t)} for t in tools]
        try:
            return self._run(self._dicts(messages), shown or None, True, options, now)
        except TemplateFailed as error:
            cause = unmarked(str(error))[:500].encode(errors="replace").decode()
            message = f"The model's chat template refused the request: {cause}"
            raise invalid(message, "TEMPLATE_REFUSED", fields="messages") from error

    def _run(
        self, messages: list[Any], tools: Any, prompt: bool, options: Options, now: float = 0
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        return self._program.render({"documents": None, **self._tokens, **options, **given}, now)

    def _digest_history(self, options: tuple[tuple[str, Any], ...]) -> bytes:
        try:
            return digest(unmarked(self._run(HISTORY, None, False, dict(options))))
        except TemplateFailed:
            return b""  # rendering the request will say why

    def _dicts(self, messages: list[Message]) -> list[dict[str, Any]]:
        """A system message that the template would drop or refuse becomes a user's."""
        traits = self.traits
        dicts: list[dict[str, Any]] = []
        for message in messages:
            item = self._dict(message)
            last_role = dicts[-1]["role"] if dicts else ""
            merge = False
            if message.role == "system" and not (traits.later_system if dicts else traits.system):
                merge = last_role == "system"
                item["role"] = "system" if merge else "user"
            if merge or (item["role"] == last_role == "user" and not traits.user_twice):
                dicts[-1]["parts"].append(item["content"])
            else:
                dicts.append(item | {"parts": [item["content"]]})
        for item in dicts:
            item["content"] = "\n\n".join(item.pop("parts"))
        return dicts

    def _dict(self, message: Message) -> dict[str, Any]:
        as_text = self._vocabulary.as_text
        item: dict[str, Any] = {"role": message.role, "content": as_text(message.content)}
        if (message.calls or message.role == "tool") and not self.traits.calls:
            raise _unable("does not show tool calls and their results", "messages")
        if len(message.calls) > 1 and not self.traits.two_calls:
            raise _unable("shows only one tool call in a message", "messages")
        if message.name:
            item["name"] = as_text(message.name)
        if message.call_id:
            item["tool_call_id"] = self._call_id(message.call_id)
        if message.calls:
            item["tool_calls"] = [self._call(call) for call in message.calls]
        if message.reasoning and not self.traits.channels:
            item["reasoning_content"] = as_text(message.reasoning)
        elif message.reasoning and not (message.content and message.calls):
            item["thinking"] = as_text(message.reasoning)
        return item

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = call.arguments or "{}"
        if not self.traits.quoted_arguments:
            try:
                arguments = msgspec.json.decode(arguments)
            except (msgspec.DecodeError, RecursionError):
                arguments = call.arguments  # most templates can show them as they are
        function = {"name": self._safe(call.name), "arguments": self._safe(arguments)}
        return {"type": "function", "id": self._call_id(call.id), "function": function}

    def _call_id(self, id: str) -> str:
        """Mistral's templates insist on nine letters or digits."""
        mistral = self.traits.calls and self.traits.calls.name.startswith("mistral")
        if mistral and not (len(id) == 9 and id.isalnum()):
            return digest(id).hex()[:9]
        return self._vocabulary.as_text(id)

    def _safe(self, value: Any, depth: int = 0) -> Any:
        """A JSON value whose strings and keys stay text."""
        if isinstance(value, str):
            return self._vocabulary.as_text(value)
        if depth > MAX_DEPTH:
            message = f"A tool or a call's arguments are nested over {MAX_DEPTH} levels deep"
            raise invalid(message, fields="tools")
        if isinstance(value, list):
            return [self._safe(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {self._safe(key): self._safe(item, depth + 1) for key, item in value.items()}
        return value


def _unable(what: str, field: str = "tools") -> RollpoolError:
    return invalid(
        f"The model's chat template {what}. Create the job on a model whose template does, or on "
        "a copy of this one with another chat_template.jinja",
        "TEMPLATE_LACKS_TOOLS",
        fields=field,
    )
