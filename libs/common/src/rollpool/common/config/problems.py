"""Words a failed validation for an operator: each line names a key and what is wrong with it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from rollpool.common.config.schema import SECTIONS, BucketsFile, Section
from rollpool.common.config.values import shown

MAX_PROBLEMS = 10  # past this, they are mostly one mistake repeated

_EXPECTED = {
    "model_type": "a mapping of keys to values",
    "dict_type": "a mapping of keys to values",
    "list_type": "a list",
    "tuple_type": "a list",
    "string_type": "text",
    "string_too_short": "some text",
    "string_unicode": "valid Unicode",
    "float_type": "a number of seconds",
    "float_parsing": "a number of seconds, such as 30 or 0.5",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le:.0f}",
}


def describe(error: ValidationError, root: type[Section]) -> str:
    problems = error.errors(include_url=False)
    # A misspelt key also leaves the right one missing. The misspelling is the cause.
    problems.sort(key=lambda problem: problem["type"] != "extra_forbidden")
    lines = [
        f"{_path(problem['loc']) or 'the top level'}: {_cause(problem, root)}"
        for problem in problems[:MAX_PROBLEMS]
    ]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_PROBLEMS} more")
    return lines[0] if len(lines) == 1 else "".join(f"\n  {line}" for line in lines)


def _path(location: Sequence[int | str]) -> str:
    return "".join(
        f"[{part}]" if isinstance(part, int) else "." + shown(part).strip("'") for part in location
    ).removeprefix(".")


def _cause(problem: Mapping[str, Any], root: type[Section]) -> str:
    kind, context = problem["type"], problem.get("ctx", {})
    if kind == "extra_forbidden":
        return _unknown_key(problem["loc"], root)
    if kind == "missing":
        return "is required"
    if kind == "value_error":
        return str(context["error"])
    if kind in _EXPECTED:
        return f"must be {_EXPECTED[kind].format(**context)}, not {shown(problem['input'])}"
    return str(problem["msg"])


def _unknown_key(location: Sequence[int | str], root: type[Section]) -> str:
    key = str(location[-1])
    place = re.sub(r"\[\d+]", "[]", _path(location[:-1]))
    if root is BucketsFile:
        section = SECTIONS["models[].routing.buckets[]"] if place else root
    else:
        section = SECTIONS[place]
    nearest = difflib.get_close_matches(key.lower()[:100], section.model_fields, n=1, cutoff=0)[0]
    homes = [home or "the top level" for home, s in SECTIONS.items() if key in s.model_fields]
    what = f"misplaced key, which belongs in {' or '.join(homes)}" if homes else "unknown key"
    return f"{what}; the nearest valid key here is {nearest!r}"
