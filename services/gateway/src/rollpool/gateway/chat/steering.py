"""Makes an answer obey `tool_choice` and a constraint, and says how to read it afterwards.

A constraint holds from the first sampled token, so what must come before, such as the end of the
reasoning or the opener of a call, goes into the prompt.
"""

from __future__ import annotations

from typing import Any

import msgspec

from rollpool.common.constraints import KINDS
from rollpool.common.errors import invalid
from rollpool.gateway.chat.formats import BARE, CallFormat, Tools
from rollpool.gateway.chat.messages import Ask
from rollpool.gateway.chat.parsing import ReadingRules
from rollpool.gateway.chat.traits import Traits
from rollpool.gateway.chat.vocabulary import Vocabulary, unmarked
from rollpool.v1.sampling_pb2 import SamplingParams

_FINAL_CHANNEL = "<|channel|>final<|message|>"


def steer(
    ask: Ask, traits: Traits, vocabulary: Vocabulary, rendered: str, params: SamplingParams
) -> tuple[str, ReadingRules]:
    """Changes `params`, and gives the text to add to the rendered prompt."""
    tools = {
        tool["name"]: tool | {"strict": tool["name"] in ask.strict_tools}
        for tool in ask.tools
        if ask.tool_choice != "none" and (ask.only_tools is None or tool["name"] in ask.only_tools)
    }
    calls = traits.calls if tools else None
    constraint = next((f.name for f, _ in params.ListFields() if f.name in KINDS), "")
    if calls and constraint not in ("", "json_schema"):
        message = f"A {constraint} constraint leaves no way to call tools; use a JSON schema"
        raise invalid(message, "NOT_SUPPORTED", fields="tools")
    _add_stops(traits, vocabulary, params, calls if not ask.parallel_calls else None)

    thinking = bool(traits.think and rendered.rstrip().endswith(traits.think[0]))
    forced = calls if ask.tool_choice == "required" else None
    if not (forced or constraint or ask.continues):
        lead = traits.think[0] if traits.think and thinking else ""
        return "", ReadingRules(lead, traits.think, traits.channels, calls, tools)

    skip = ""
    if traits.no_thinking and rendered.endswith(traits.opening):
        skip = traits.no_thinking
    elif traits.think and thinking:
        skip = f"\n{traits.think[1]}\n\n"
    if forced:
        if ask.continues:
            message = "An answer that has been started cannot be forced to call a tool"
            raise invalid(message, "NOT_SUPPORTED", fields="tool_choice")
        lead = _force(forced, tools, vocabulary, params)
        constrained = params.HasField("json_schema")
        return skip + lead, ReadingRules(
            unmarked(lead), None, traits.channels, calls, tools, constrained
        )
    if calls and constraint:
        answer = msgspec.json.decode(params.json_schema)
        params.json_schema = _any_of([answer], tools, BARE.arguments_key)
        calls = BARE
    lead = _FINAL_CHANNEL if traits.channels else ""
    prefill = vocabulary.as_text(ask.messages[-1].content) if ask.continues else ""
    return skip + lead + prefill, ReadingRules(lead, None, traits.channels, calls, tools)


def _add_stops(
    traits: Traits, vocabulary: Vocabulary, params: SamplingParams, one_call: CallFormat | None
) -> None:
    """A model's own EOS tokens do not always include its template's end of turn."""
    ids = set() if params.ignore_eos else set(traits.ender_ids)
    if one_call and one_call.closer in vocabulary.control_ids:
        ids.add(vocabulary.control_ids[one_call.closer])
    elif one_call and one_call.closer:
        params.stop.append(one_call.closer)
    params.stop_token_ids.extend(sorted(ids - {*params.stop_token_ids}))


def _force(format: CallFormat, tools: Tools, vocabulary: Vocabulary, params: SamplingParams) -> str:
    """The start of a call. Where all that is left is one JSON value, a schema holds it too."""
    params.ClearField("json_schema")
    if format.arguments_key:
        params.json_schema = _any_of([], tools, format.arguments_key)
        return format.before_name.partition("{")[0].removesuffix("[")
    if len(tools) > 1:
        return format.before_name
    [(name, tool)] = tools.items()
    if format.json_arguments:
        params.json_schema = msgspec.json.encode(_parameters(tool)).decode()
    return format.before_name + vocabulary.as_text(name) + format.after_name


def _parameters(tool: dict[str, Any]) -> Any:
    return tool.get("parameters") or {"type": "object", "additionalProperties": False}


def _any_of(answers: list[Any], tools: Tools, key: str) -> str:
    """A schema for one of the answers or a call. Each part's references follow it to its place."""
    parts = [*answers, *map(_parameters, tools.values())]
    definitions = {
        f"s{index}": msgspec.Raw(
            msgspec.json.encode(part).replace(b'"$ref":"#', b'"$ref":"#/$defs/s%d' % index)
        )
        for index, part in enumerate(parts)
    }
    references = [{"$ref": f"#/$defs/{name}"} for name in definitions]
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, key: reference},
            "required": ["name", key],
            "additionalProperties": False,
        }
        for name, reference in zip(tools, references[len(answers) :], strict=True)
    ]
    schema = {"anyOf": references[: len(answers)] + calls, "$defs": definitions}
    return msgspec.json.encode(schema).decode()
