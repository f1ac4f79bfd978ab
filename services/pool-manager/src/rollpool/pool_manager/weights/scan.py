"""Each byte of a tensor is read once, and those same bytes are checked, hashed and written.

A few threads take chunks in turn; reading, hashing, NumPy and writing all release the GIL. Memory
is one chunk for each thread.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

import numpy as np

from rollpool.common.errors import RollpoolError
from rollpool.pool_manager.weights.refusal import broken
from rollpool.pool_manager.weights.tensor_file import (
    FIRST_NON_FINITE,
    ITEM_BYTES,
    Tensor,
    TensorFile,
)

# Small enough to stay in cache between the steps. Digests depend on it: it is part of the format.
CHUNK_BYTES = 2 << 20
# SHA-256 runs at about 1 GB/s a core, and few disks take more than four of those.
THREADS = 4


class Target(NamedTuple):
    descriptor: int
    offset: int


def scan(file: TensorFile, targets: Mapping[str, Sequence[Target]]) -> dict[str, str]:
    """Writes each tensor to its targets, if it has any, and returns the hash of each."""
    chunks = [
        (tensor, start)
        for tensor in file.tensors
        for start in range(0, tensor.type.size_bytes, CHUNK_BYTES)
    ]
    hashes = [b""] * len(chunks)
    failed = Event()

    def work(first: int) -> None:
        buffer = memoryview(bytearray(CHUNK_BYTES))
        try:
            for index in range(first, len(chunks), THREADS):
                if failed.is_set():
                    return
                tensor, start = chunks[index]
                data = buffer[: tensor.type.size_bytes - start]
                _read(file, data, tensor.offset + start)
                _check_finite(file, tensor, data, start)
                hashes[index] = hashlib.sha256(data).digest()
                for target in targets.get(tensor.name, ()):
                    write_at(target.descriptor, data, target.offset + start)
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(THREADS, thread_name_prefix="weights") as threads:
        list(threads.map(work, range(THREADS)))

    totals = {tensor.name: hashlib.sha256() for tensor in file.tensors}
    for (tensor, _), chunk_hash in zip(chunks, hashes, strict=True):
        totals[tensor.name].update(chunk_hash)
    return {name: total.hexdigest() for name, total in totals.items()}


def check_unchanged(file: TensorFile) -> None:
    now = os.fstat(file.descriptor)
    if (now.st_size, now.st_mtime_ns) != (file.stat.st_size, file.stat.st_mtime_ns):
        raise _changed(file)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
    if len(data) == CHUNK_BYTES and hasattr(os, "posix_fadvise"):
        # Starts the write to disk now, so that the final fsync has little left to wait for.
        os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


def _read(file: TensorFile, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        count = os.preadv(file.descriptor, [data[done:]], offset + done)
        if not count:
            raise _changed(file)
        done += count


def _check_finite(file: TensorFile, tensor: Tensor, data: memoryview, start: int) -> None:
    if not tensor.type.is_float:
        return
    width = ITEM_BYTES[tensor.type.dtype]
    limit, sign = FIRST_NON_FINITE[tensor.type.dtype], 1 << (8 * width - 1)
    bits = np.frombuffer(data, f"<u{width}")
    # The signed maximum is the largest positive pattern, the unsigned one the largest negative.
    if int(bits.view(f"<i{width}").max()) < limit and int(bits.max()) < sign + limit:
        return
    element = start // width + int(np.argmax(bits & (sign - 1) >= limit))
    position = [int(index) for index in np.unravel_index(element, tensor.type.shape)]
    raise broken(f"Tensor {tensor.name!r} in {file.name} has a NaN or an infinity at {position}.")


def _changed(file: TensorFile) -> RollpoolError:
    return broken(f"{file.name} changed while it was being read. Finish saving, then publish.")
