"""The types of single settings. Each takes a value as people type it, and never guesses."""

from __future__ import annotations

import difflib
import re
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field

MAX_WHOLE = 2**53  # exact in Redis's Lua and in every JSON reader
MAX_DURATION_S = 10**9  # still a valid expiry in Redis and in protobuf
_MAX_SHOWN_CHARS = 60

_WHOLE = re.compile(r"([+-]?\d{1,20}(?:_\d{3}){0,6})(?:\.0{1,2})?", re.ASCII)  # 1.000 is ambiguous


def shown(value: Any) -> str:
    """A value as a message quotes it."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None:
        return "empty"
    text = repr(value)
    return text if len(text) <= _MAX_SHOWN_CHARS else text[:_MAX_SHOWN_CHARS] + "..."


def _whole(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value.strip())):
        return int(match[1])
    raise ValueError(f"must be a whole number in plain digits, such as 4096, not {shown(value)}")


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


def one_of(literal: Any) -> BeforeValidator:
    """Takes the literal's values in any letter case, with hyphens, spaces or neither for `_`."""
    valid: tuple[str, ...] = get_args(literal)
    by_letters = {name.replace("_", ""): name for name in valid}

    def choose(value: Any) -> str:
        if value is False and "off" in valid:  # YAML's `off`, after a tool made JSON of it
            return "off"
        letters = re.sub(r"[\s_-]", "", value).lower() if isinstance(value, str) else ""
        if letters in by_letters:
            return by_letters[letters]
        near = difflib.get_close_matches(letters, by_letters, n=1)
        hint = f" (did you mean {by_letters[near[0]]}?)" if near else ""
        raise ValueError(f"must be one of {', '.join(valid)}, not {shown(value)}{hint}")

    return BeforeValidator(choose)


Whole = Annotated[int, Field(ge=-MAX_WHOLE, le=MAX_WHOLE), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0, le=MAX_WHOLE), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, le=MAX_WHOLE), BeforeValidator(_whole)]
Seconds = Annotated[
    float, Field(gt=0, le=MAX_DURATION_S, allow_inf_nan=False), BeforeValidator(_not_a_switch)
]
Switch = Annotated[bool, BeforeValidator(_trimmed)]
Text = Annotated[str, BeforeValidator(_text)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_trimmed), BeforeValidator(_text)]
