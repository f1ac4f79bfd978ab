"""Takes token ids as a list, an array or a tensor, exactly as given or not at all."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollpool.common.errors import invalid
from rollpool.common.packed import TOKEN_DTYPE

_MAX_TOKEN_ID = 2**32 - 1


class _ArrayLike(Protocol):
    def __array__(self) -> NDArray[Any]: ...


TokenIds: TypeAlias = Sequence[int] | _ArrayLike


def token_array(values: TokenIds, field: str) -> NDArray[np.int64]:
    """A checked copy."""
    return _checked(values, field).astype(np.int64)


def token_bytes(values: TokenIds, field: str) -> bytes:
    """The ids in their wire form."""
    return _checked(values, field).astype(TOKEN_DTYPE, copy=False).tobytes()


def _checked(values: Any, field: str) -> NDArray[Any]:
    if type(values) is list and values and type(values[0]) is int:
        # Twice as quick as NumPy. What it refuses is explained below.
        with contextlib.suppress(TypeError, OverflowError):
            return np.frombuffer(array("I", values), np.uintc)
    if isinstance(values, str | bytes):
        raise invalid(f"{field} is text; send the token ids that your tokenizer gives for it")
    try:
        ids = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError) as error:
        raise invalid(f"{field} must be a flat list of token ids: {error}") from None
    if ids.ndim != 1:
        given = f"shape {ids.shape}" if ids.ndim else f"a {type(values).__name__}"
        raise invalid(f"{field} must be a flat list of token ids, not {given}")
    if not ids.size:
        return np.empty(0, TOKEN_DTYPE)
    if ids.dtype.kind not in "iu":
        raise invalid(f"{field} must hold integers from 0 to {_MAX_TOKEN_ID}, not {ids.dtype}")
    for position in (int(ids.argmin()), int(ids.argmax())):
        if not 0 <= int(ids[position]) <= _MAX_TOKEN_ID:
            raise invalid(
                f"{field}[{position}] is {ids[position]}; a token id is from 0 to {_MAX_TOKEN_ID}"
            )
    return ids
