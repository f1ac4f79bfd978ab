"""Reads the pool's refusal of a request from the error's metadata.

`fields` names the arguments that together cause it, and `max_context` comes with those about room.
A refusal that names no field is put down to the prompt, so that one prompt can never end a batch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import grpc

from rollpool.common.errors import RollpoolError


def blames_options(
    error: RollpoolError, arguments: Mapping[str, Any], options: Mapping[str, Any]
) -> bool:
    """Whether the refusal names only options that all requests share, so that all would get it.

    An option that a turn has overridden does not count.
    """
    return error.reason == "INVALID_ARGUMENT" and all(
        options.get(name) is not None and arguments.get(name) is options[name]
        for name in error.metadata.get("fields", "").split(",")
    )


def shortened(
    error: RollpoolError, prompt_tokens: int, arguments: Mapping[str, Any]
) -> dict[str, Any] | None:
    """A turn's arguments cut to the room in the context, or None if that cannot help."""
    context = int(error.metadata.get("max_context", 0))
    if not context:
        return None
    room = context - prompt_tokens
    if room <= 0:
        raise RollpoolError(
            grpc.StatusCode.OUT_OF_RANGE,
            "CONTEXT_FULL",
            f"the turn's prompt has {prompt_tokens} tokens, which leaves no room in the context of "
            f'{context}; catch the reason "CONTEXT_FULL" to end the episode or shorten its history',
            metadata={"max_context": str(context)},
        ) from None
    over = [name for name in ("max_tokens", "min_tokens") if (arguments.get(name) or 0) > room]
    return {**arguments, **dict.fromkeys(over, room)} if over else None
