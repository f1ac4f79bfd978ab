"""The one form that every API's request is turned into."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from rollpool.v1.sampling_pb2 import SamplingParams

Role = Literal["system", "user", "assistant", "tool"]
# A function's "name" and, if it has them, its "description" and "parameters".
Tool = dict[str, Any]


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str  # JSON text
    id: str = ""


class Message(Struct):
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool's message answers
    name: str = ""


@dataclass(slots=True)
class Ask:
    """A request of any API. It has `messages`, or else a `raw` prompt."""

    model: str = ""
    messages: list[Message] = field(default_factory=list)
    raw: str | bytes | None = None  # text, or packed token ids, which no template touches
    continues: bool = False  # the last message is the start of the answer
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tools: set[str] | None = None  # the names that may be called, if not all
    strict_tools: set[str] = field(default_factory=set)  # their calls must fit their schemas
    parallel_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    effort: str = ""
    verbosity: str = ""
    template_options: dict[str, Any] = field(default_factory=dict)
    params: SamplingParams = field(default_factory=SamplingParams)
    n: int = 1
    user: str = ""

    # The rest shapes the answer, and never what is sampled.
    stream: bool = False
    stream_usage: bool = False
    logprobs: int | None = None  # how many alternatives to show, if logprobs are wanted
    token_ids: bool = False
    show_reasoning: bool = True
    show_stop: bool = False
    show_special: bool = False
    echo: dict[str, Any] = field(default_factory=dict)  # what an API keeps for its own answer

    @property
    def reasoning_tag(self) -> str:
        """The reasoning settings in a word, for the length predictor."""
        return self.effort or {None: "", True: "on", False: "off"}[self.thinking]
