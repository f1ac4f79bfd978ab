"""The arguments of `publish` and `resume`. One that cannot apply to the weights is refused."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import psutil

from rollpool.client.options import Folder, absolute, check_names
from rollpool.common.errors import invalid
from rollpool.common.weights.stored import BUCKET_SCHEME

# A folder, a torch module, or a mapping or an iterable of (name, tensor).
Weights: TypeAlias = Any

CAST_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
# By default, copies take at most one part in this many of the memory that the process may have.
_MEMORY_PARTS = 4
_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class PublishOptions(TypedDict, total=False):
    """What `publish` and `resume` take beside the weights. None means unset."""

    adapter_config: Mapping[str, Any] | None
    dtype: Any
    cache: bool | None
    cache_memory_bytes: int | None
    cache_dir: Folder | None
    progress: bool | None


class PublishSettings:
    def __init__(self, options: PublishOptions) -> None:
        check_names(options, PublishOptions.__optional_keys__)
        self.adapter_config = options.get("adapter_config")
        self.dtype = _cast_type(options.get("dtype"))
        self.progress = options.get("progress")
        cache = options.get("cache")
        if not isinstance(cache, bool | None):
            raise invalid(f"cache is {cache!r}; it must be True or False. A folder is cache_dir")
        self.cache = cache is not False
        self.memory_bytes = _memory_bytes(options.get("cache_memory_bytes"))
        folder = options.get("cache_dir")
        self.cache_dir = None if folder is None else absolute(folder)
        if self.cache_dir and not Path(self.cache_dir).is_dir():
            raise invalid(f"cache_dir is {self.cache_dir!r}, which is not a folder")


def given_weights(**given: Weights) -> Weights:
    """The one of these arguments that was passed."""
    passed = [name for name, value in given.items() if value is not None]
    if len(passed) != 1:
        got = " and ".join(passed) or "none"
        raise TypeError(f"pass the weights once, as one of {', '.join(given)}; got {got}")
    return given[passed[0]]


def folder_of(weights: Weights) -> str | None:
    if isinstance(weights, str) and weights.startswith(BUCKET_SCHEME):
        return weights
    return absolute(weights) if isinstance(weights, str | os.PathLike) else None


def _cast_type(dtype: Any) -> str:
    if dtype is None:
        return ""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in CAST_TYPES:
        raise invalid(f"dtype is {dtype!r}; it must be one of {', '.join(CAST_TYPES)}")
    return CAST_TYPES[name]


def _memory_bytes(given: int | None) -> int:
    if given is not None:
        if not isinstance(given, int | float) or not given >= 0:
            raise invalid(f"cache_memory_bytes is {given!r}; it must be a number, 0 or more")
        return given
    limits: list[int] = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits) // _MEMORY_PARTS
