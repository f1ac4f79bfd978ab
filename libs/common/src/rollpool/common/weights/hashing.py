"""How tensors are hashed and weights are named. Both are part of the store's format.

A digest covers the config and each tensor's name, type and bytes, and nothing else: not the
sharding, the order of tensors or the files' metadata.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, NamedTuple, TypeVar

from rollpool.common.weights.tensor_file import TensorType

# Small enough to stay in cache while it is read, checked and hashed. Digests depend on it.
CHUNK_BYTES = 2 << 20
# SHA-256 runs at about 1 GB/s a core, and few disks take more than four of those.
THREADS = 4

# Given a tensor's name and an offset in it, fills the buffer with the bytes from there on.
Fill = Callable[[str, int, memoryview], None]
_T = TypeVar("_T")


class TensorChunk(NamedTuple):
    number: int  # among all the chunks of these tensors
    name: str  # of its tensor
    start: int  # in that tensor
    size_bytes: int


def chunks_of(tensors: Mapping[str, TensorType]) -> list[TensorChunk]:
    spans = (
        (name, start, min(CHUNK_BYTES, tensor.size_bytes - start))
        for name, tensor in tensors.items()
        for start in range(0, tensor.size_bytes, CHUNK_BYTES)
    )
    return [TensorChunk(number, *span) for number, span in enumerate(spans)]


def map_chunks(
    chunks: Sequence[TensorChunk], work: Callable[[TensorChunk, memoryview], _T]
) -> list[_T]:
    """A few threads call `work`, once a chunk, with a buffer of its size that they use again."""
    results: dict[int, _T] = {}
    waiting = iter(chunks)  # taking from it is atomic
    failed = Event()

    def run(_: int) -> None:
        buffer = memoryview(bytearray(CHUNK_BYTES))
        try:
            for chunk in waiting:
                if failed.is_set():
                    return
                results[chunk.number] = work(chunk, buffer[: chunk.size_bytes])
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(THREADS, thread_name_prefix="weights") as threads:
        list(threads.map(run, range(THREADS)))
    return [results[chunk.number] for chunk in chunks]


def hash_tensors(tensors: Mapping[str, TensorType], fill: Fill) -> dict[str, str]:
    """The hash of each tensor. A few threads call `fill`, once a chunk, and hold one chunk each."""

    def hash_chunk(chunk: TensorChunk, data: memoryview) -> bytes:
        fill(chunk.name, chunk.start, data)
        return hashlib.sha256(data).digest()

    chunks = chunks_of(tensors)
    totals = {name: hashlib.sha256() for name in tensors}
    for chunk, chunk_hash in zip(chunks, map_chunks(chunks, hash_chunk), strict=True):
        totals[chunk.name].update(chunk_hash)
    return {name: total.hexdigest() for name, total in totals.items()}


def weights_digest(
    config: Mapping[str, Any], tensors: Mapping[str, TensorType], hashes: Mapping[str, str]
) -> str:
    content = {name: [each.dtype, each.shape, hashes[name]] for name, each in tensors.items()}
    return hashlib.sha256(json.dumps([config, content], sort_keys=True).encode()).hexdigest()
