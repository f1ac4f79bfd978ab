"""A stored difference: the packed chunks that changed between two weights with the same tensors.

Each follows its number and its length, as little-endian 32-bit integers. They come in any order.
"""

import os
import struct
from typing import BinaryIO

from rollpool.common.weights.difference import MAX_PACKED_BYTES, unpack_into
from rollpool.common.weights.hashing import TensorChunk
from rollpool.common.weights.tensor_file import DamagedWeights

_RECORD = struct.Struct("<II")


def record(number: int, packed: bytes) -> bytes:
    return _RECORD.pack(number, len(packed)) + packed


class DifferenceFile:
    """Any number of threads may apply it. Only a manifest can tell that no chunk is missing."""

    def __init__(self, key: str, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._places: dict[int, tuple[int, int]] = {}
        offset, end = 0, os.fstat(self._descriptor).st_size
        while offset + _RECORD.size <= end:
            number, size = _RECORD.unpack(os.pread(self._descriptor, _RECORD.size, offset))
            if not 0 < size <= MAX_PACKED_BYTES:
                break
            self._places[number] = size, offset + _RECORD.size
            offset += _RECORD.size + size
        if offset != end:
            raise DamagedWeights(f"{key} is cut short or damaged.")

    def apply(self, chunk: TensorChunk, data: memoryview) -> None:
        if place := self._places.get(chunk.number):
            unpack_into(data, os.pread(self._descriptor, *place))
