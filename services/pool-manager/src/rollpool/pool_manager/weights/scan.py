"""The bytes that are checked and hashed are the very ones that are written."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollpool.common.errors import RollpoolError
from rollpool.common.weights.hashing import CHUNK_BYTES, hash_tensors
from rollpool.common.weights.refusal import broken
from rollpool.common.weights.tensor_file import (
    FIRST_NON_FINITE,
    ITEM_BYTES,
    DamagedWeights,
    Tensor,
    TensorFile,
    TensorType,
    write_at,
)
from rollpool.pool_manager.weights.plan import Origin, Planned


class TensorSource(Protocol):
    """A tensor that a plan takes bytes from. Any number of threads may read it."""

    @property
    def type(self) -> TensorType: ...

    @property
    def label(self) -> str:
        """What a refusal calls it."""

    def read(self, start: int, data: memoryview) -> None: ...


Sources = Mapping[tuple[Origin, str], TensorSource]


@dataclass(frozen=True)
class FileTensor:
    file: TensorFile
    tensor: Tensor

    @property
    def type(self) -> TensorType:
        return self.tensor.type

    @property
    def label(self) -> str:
        return f"Tensor {self.tensor.name!r} in {self.file.name}"

    def read(self, start: int, data: memoryview) -> None:
        try:
            self.file.read_into(data, self.tensor.offset + start)
        except DamagedWeights as error:
            raise _changed(self.file) from error


class Destination(NamedTuple):
    descriptor: int
    offset: int


def file_tensors(files: list[TensorFile]) -> dict[str, TensorSource]:
    return {tensor.name: FileTensor(file, tensor) for file in files for tensor in file.tensors}


def scan(
    tensors: Mapping[str, Planned],
    sources: Sources,
    targets: Mapping[str, Destination],
    see: Callable[[str, int, memoryview], None],
) -> dict[str, str]:
    """Shows each chunk to `see`, writes it to its target if it has one, and gives the hashes."""

    def fill(name: str, start: int, data: memoryview) -> None:
        _gather(tensors[name], sources, start, data)
        see(name, start, data)
        if target := targets.get(name):
            write_at(target.descriptor, data, target.offset + start)
            _start_flush(target.descriptor, target.offset + start, len(data))

    return hash_tensors({name: each.type for name, each in tensors.items()}, fill)


def same_values(first: TensorSource, second: TensorSource) -> bool:
    """Whether two tensors of one shape hold the same numbers, whatever their types."""
    count, step = math.prod(first.type.shape), CHUNK_BYTES // max(ITEM_BYTES.values())
    spans = ((start, min(step, count - start)) for start in range(0, count, step))
    return all(np.array_equal(_values(first, *span), _values(second, *span)) for span in spans)


def read_as(source: TensorSource, dtype: str, start: int, data: memoryview) -> None:
    """Reads the bytes that a tensor would have as `dtype`, if that holds its values exactly."""
    width = ITEM_BYTES[dtype]
    values = _values(source, start // width, len(data) // width)
    if dtype == "BF16":
        values = values.astype("<f4").view("<u4") >> 16
    np.frombuffer(data, _numpy_type(dtype))[:] = values


def check_unchanged(file: TensorFile) -> None:
    now = os.fstat(file.descriptor)
    if (now.st_size, now.st_mtime_ns) != (file.stat.st_size, file.stat.st_mtime_ns):
        raise _changed(file)


def _start_flush(descriptor: int, offset: int, size_bytes: int) -> None:
    """Starts the write to disk, so that the final fsync has little left to wait for."""
    if size_bytes == CHUNK_BYTES and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size_bytes, os.POSIX_FADV_DONTNEED)


def _values(source: TensorSource, start: int, count: int) -> NDArray[Any]:
    """Types other than the usual floats come as their bits."""
    dtype, width = source.type.dtype, ITEM_BYTES[source.type.dtype]
    data = memoryview(bytearray(count * width))
    source.read(start * width, data)
    values = np.frombuffer(data, _numpy_type(dtype))
    if dtype == "BF16":  # the upper half of a float32
        return np.frombuffer(values.astype("<u4") << 16, "<f4")
    return values


def _numpy_type(dtype: str) -> str:
    return f"<{'f' if dtype in ('F64', 'F32', 'F16') else 'u'}{ITEM_BYTES[dtype]}"


def _gather(planned: Planned, sources: Sources, start: int, data: memoryview) -> None:
    if planned.origin is Origin.ZEROS:
        data[:] = bytes(len(data))
        return
    for piece in planned.pieces:
        if start < piece.size_bytes and data:
            source = sources[planned.origin, piece.name]
            part, data = data[: piece.size_bytes - start], data[piece.size_bytes - start :]
            source.read(piece.start + start, part)
            _check_finite(source, part, piece.start + start)
        start = max(start - piece.size_bytes, 0)


def _check_finite(source: TensorSource, data: memoryview, start: int) -> None:
    if not source.type.is_float:
        return
    width = ITEM_BYTES[source.type.dtype]
    limit, sign = FIRST_NON_FINITE[source.type.dtype], 1 << (8 * width - 1)
    bits = np.frombuffer(data, f"<u{width}")
    # The signed maximum is the largest positive pattern, the unsigned one the largest negative.
    if int(bits.view(f"<i{width}").max()) < limit and int(bits.max()) < sign + limit:
        return
    element = start // width + int(np.argmax(bits & (sign - 1) >= limit))
    position = [int(index) for index in np.unravel_index(element, source.type.shape)]
    raise broken(f"{source.label} has a NaN or an infinity at {position}.")


def _changed(file: TensorFile) -> RollpoolError:
    return broken(f"{file.name} changed while it was being read. Finish saving, then publish.")
