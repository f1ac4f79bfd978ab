"""Splits sampled text into reasoning, content and tool calls.

A call stays in the content as it was if it is malformed, names a tool that may not be called, or
breaks the schema of a strict one.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import msgspec

from rollpool.gateway.chat.formats import HARMONY, CallFormat, Tools
from rollpool.gateway.chat.messages import Message, ToolCall
from rollpool.gateway.chat.strict import fits

_RECIPIENT = re.compile(r"to=([^\s<]+)")


@dataclass(frozen=True, slots=True)
class ReadingRules:
    """How to read the answers to one prompt."""

    lead: str = ""  # the start of the answer, as far as the prompt holds it
    think: tuple[str, str] | None = None
    channels: bool = False  # the answer is a series of harmony messages
    calls: CallFormat | None = None
    tools: Tools = field(default_factory=dict)  # those that may be called
    constrained: bool = False  # a schema ends the answer before a call's closer

    @property
    def markers(self) -> tuple[str, ...]:
        """The control tokens that the text must keep for `parse` to read it."""
        formats = (self.calls, HARMONY if self.channels else None)
        return (*(self.think or ()), *(marker for f in formats if f for marker in f.markers))

    def parse(self, sampled: str) -> Message:
        text = self.lead + sampled
        message = self._by_channel(text) if self.channels else self._by_think(text)
        if self.calls and self.calls is not HARMONY and self.tools:
            message.content, message.calls = self._take_calls(self.calls, message.content)
        return message

    def _by_think(self, text: str) -> Message:
        if self.think and (start := text.lstrip()).startswith(self.think[0]):
            reasoning, _, content = start[len(self.think[0]) :].partition(self.think[1])
            return Message("assistant", content.lstrip(), reasoning.strip())
        return Message("assistant", text)

    def _by_channel(self, text: str) -> Message:
        reasoning, content, calls = [], [], []
        for part in text.split("<|end|>"):
            part = part.removeprefix("<|start|>assistant")
            header, has_body, body = part.partition("<|message|>")
            if not has_body:
                content.append(part)
            elif recipient := _RECIPIENT.search(header):
                name = recipient[1].removeprefix("functions.")
                found = self._read(HARMONY, f"{name}\n{body}")
                calls += found
                content.append("" if found else part)
            elif "analysis" in header:
                reasoning.append(body.strip())
            else:
                content.append(body)
        joined = "\n".join(filter(None, content))
        return Message("assistant", joined, "\n".join(reasoning), tuple(calls))

    def _take_calls(self, format: CallFormat, text: str) -> tuple[str, tuple[ToolCall, ...]]:
        if not format.opener:
            whole = self._read(format, text)
            return ("" if whole else text), tuple(whole)
        first, *parts = text.split(format.opener)
        content, calls = [first], []
        for part in parts:
            if format.closer and format.closer in part:
                body, _, after = part.rpartition(format.closer)
            else:
                body, after = (part if self.constrained or not format.closer else ""), ""
            found = self._read(format, body)
            calls += found
            content.append(after if found else format.opener + part)
        return ("".join(content).strip() if calls else text), tuple(calls)

    def _read(self, format: CallFormat, text: str) -> list[ToolCall]:
        """All the calls in the text, or none if one is at fault."""
        calls = []
        try:
            for name, arguments in format.read(text, self.tools):
                if isinstance(arguments, str):  # some models quote the whole object
                    arguments = msgspec.json.decode(arguments)
                if not (isinstance(name, str) and name in self.tools):
                    return []
                if not isinstance(arguments, dict):
                    return []
                tool = self.tools[name]
                if tool.get("strict") and not fits(arguments, tool.get("parameters")):
                    return []
                calls.append(ToolCall(name, msgspec.json.encode(arguments).decode()))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return []
        return calls
