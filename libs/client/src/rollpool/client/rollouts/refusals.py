"""Tells a refusal of a rollout's options, which every prompt would get, from one of a prompt.

Both are INVALID_ARGUMENT, but a dispatcher's message starts with the field at fault. A message
that is not recognised is put down to the prompt, so that one prompt can never end a batch.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from rollpool.common.errors import RollpoolError

_ONE_FIELD = re.compile(
    r"(?:the number of |the length of |a key of )?(\w+)(?:\[.*\])? "
    r"(?:is \S+;|is \d+, outside|is empty|has \d+ characters|cannot be used)"
)
# Without max_tokens, these depend on the room that the prompt leaves.
_WITH_MAX_TOKENS = re.compile(r"(min_tokens) is \d+, but|(n)=\d+ sequences")
_CONTEXT = re.compile(r"max_tokens is (\d+), which is over the context of (\d+)")


def blames_options(
    error: RollpoolError, arguments: Mapping[str, Any], options: Mapping[str, Any]
) -> bool:
    """`arguments` are the request's. What a turn has set for itself is no fault of `options`."""

    def shared(name: str) -> bool:
        return options.get(name) is not None and arguments.get(name) is options[name]

    if error.reason != "INVALID_ARGUMENT":
        return False
    if match := _ONE_FIELD.match(error.message):
        return shared(match[1])
    if match := _WITH_MAX_TOKENS.match(error.message):
        return shared("max_tokens") and shared(match[1] or match[2])
    if match := _CONTEXT.search(error.message):
        return shared("max_tokens") and int(match[1]) >= int(match[2])
    return False
