"""An upload's parts, as they came, in one file that only grows. It is all that an upload is.

So whichever pool-manager can read the file can take the upload up, after any crash: a record that
was cut short is dropped and sent again. The file is not synced, since its chunks are checked as
they are unpacked. A record is a kind, a length and a body, and the first gives the version.
"""

from __future__ import annotations

import math
import os
import struct
import threading
import time
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import grpc
import msgspec
from google.protobuf.message import DecodeError

from rollpool.common.errors import RollpoolError, invalid
from rollpool.common.weights.difference import HEADER_BYTES, needs_base
from rollpool.common.weights.folder import SETTINGS_FILES
from rollpool.common.weights.hashing import CHUNK_BYTES
from rollpool.common.weights.refusal import broken
from rollpool.common.weights.tensor_file import ITEM_BYTES, DamagedWeights, TensorType, write_at
from rollpool.common.weights.upload_parts import part_checksum
from rollpool.v1.uploads_pb2 import UploadPart

VERSION = 1
MAX_PART_BYTES = 8 << 20
MAX_NAME_CHARS = 512
MAX_DIMENSIONS = 32

_RECORD = struct.Struct("<BI")
_OPENING, _CHUNK, _OTHER_PART = 1, 2, 3


class UploadBounds(NamedTuple):
    """The most that an upload may hold. It is far more than any checkpoint that could pass."""

    tensors: int
    values: int


class _Opening(msgspec.Struct):
    version: int
    base_digest: str
    began_at: float


@dataclass
class Received:
    type: TensorType
    offsets: array[int] = field(default_factory=lambda: array("q"))  # of its chunks' records

    @property
    def missing_bytes(self) -> int:
        return max(self.type.size_bytes - len(self.offsets) * CHUNK_BYTES, 0)


class Spool:
    """Raises FileNotFoundError if there is no such upload, or none that this release can read."""

    def __init__(self, path: Path) -> None:
        self.parts = 0
        self.tensors: dict[str, Received] = {}
        self.files: dict[str, bytes] = {}
        self.size_bytes = 0  # up to the end of the last whole record
        self._values = 0
        self._lock = threading.Lock()
        self._file = path.open("r+b", buffering=0)
        try:
            opening = self._load()
        except BaseException:
            self._file.close()
            raise
        self.base_digest = opening.base_digest
        self.send_s = max(os.fstat(self._file.fileno()).st_mtime - opening.began_at, 0.0)

    @classmethod
    def create(cls, path: Path, base_digest: str) -> Self:
        body = msgspec.json.encode(_Opening(VERSION, base_digest, time.time()))
        path.unlink(missing_ok=True)
        path.touch(0o600)
        path.write_bytes(_RECORD.pack(_OPENING, len(body)) + body)
        return cls(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for a write that is under way, and refuses any later one."""
        with self._lock:
            self._file.close()

    def append(self, first_part: int, parts: Iterable[UploadPart], room: UploadBounds) -> None:
        with self._lock:
            if self._file.closed:
                raise out_of_step("Another call has taken this upload over")
            if first_part != self.parts:
                raise out_of_step(f"The upload has {self.parts} parts, not {first_part}")
            descriptor = self._file.fileno()
            if os.fstat(descriptor).st_size > self.size_bytes:
                os.ftruncate(descriptor, self.size_bytes)
            for part in parts:
                if part.HasField("chunk"):
                    kind, body = _CHUNK, part.chunk
                    self._check_chunk(body)
                    self._take_chunk(len(body))
                else:
                    kind, body = _OTHER_PART, part.SerializeToString()
                    self._take(part)
                    self._check_room(room)
                write_at(descriptor, _RECORD.pack(kind, len(body)), self.size_bytes)
                write_at(descriptor, body, self.size_bytes + _RECORD.size)
                self._count(len(body))

    def check_complete(self, parts: int) -> None:
        if parts != self.parts:
            raise out_of_step(f"The upload has {self.parts} parts, not {parts}")
        self._check_last_tensor()

    def packed(self, name: str, number: int) -> bytes:
        offset, descriptor = self.tensors[name].offsets[number], self._file.fileno()
        _, size = _RECORD.unpack(os.pread(descriptor, _RECORD.size, offset))
        return os.pread(descriptor, size, offset + _RECORD.size)

    def _load(self) -> _Opening:
        descriptor, opening = self._file.fileno(), None
        end = os.fstat(descriptor).st_size
        # After a machine's crash anything may follow the last good record.
        with suppress(RollpoolError, DecodeError, msgspec.DecodeError, UnicodeError):
            while (start := self.size_bytes + _RECORD.size) <= end:
                kind, size = _RECORD.unpack(os.pread(descriptor, _RECORD.size, self.size_bytes))
                if size > min(MAX_PART_BYTES, end - start):
                    break
                if kind == _OPENING and opening is None:
                    opening = msgspec.json.decode(os.pread(descriptor, size, start), type=_Opening)
                    self.size_bytes = start + size
                    continue
                if kind == _CHUNK:
                    self._take_chunk(size)
                elif kind == _OTHER_PART:
                    self._take(UploadPart.FromString(os.pread(descriptor, size, start)))
                else:
                    break
                self._count(size)
        if opening is None or opening.version != VERSION:
            raise FileNotFoundError(f"{self._file.name} is not an upload of version {VERSION}")
        return opening

    def _count(self, size_bytes: int) -> None:
        self.parts += 1
        self.size_bytes += _RECORD.size + size_bytes

    def _last(self) -> tuple[str, Received | None]:
        name = next(reversed(self.tensors), "")
        return name, self.tensors.get(name)

    def _check_chunk(self, packed: bytes) -> None:
        try:
            if needs_base(packed) and not self.base_digest:
                raise base_unusable(f"Part {self.parts} is a difference, and there is no base")
        except DamagedWeights as error:
            raise damaged(f"Part {self.parts}: {error}") from error

    def _take_chunk(self, size_bytes: int) -> None:
        name, last = self._last()
        if not last or not last.missing_bytes:
            raise damaged(f"Part {self.parts} is a chunk, but no tensor lacks one.")
        if size_bytes > HEADER_BYTES + min(last.missing_bytes, CHUNK_BYTES):
            raise damaged(f"Part {self.parts} is longer than what is left of tensor {name!r}.")
        last.offsets.append(self.size_bytes)

    def _take(self, part: UploadPart) -> None:
        if not part.WhichOneof("part"):
            raise invalid(f"Part {self.parts} is empty, or of a kind that this release lacks")
        if part.HasField("checksum") and part.checksum != part_checksum(part):
            raise damaged(f"Part {self.parts} fails its checksum.")
        self._check_last_tensor()
        if part.HasField("file"):
            if (name := part.file.name) not in SETTINGS_FILES or name in self.files:
                raise broken(
                    f"An upload may have one each of {', '.join(SETTINGS_FILES)}, and this one has "
                    f"a further {name[:MAX_NAME_CHARS]!r}."
                )
            self.files[name] = part.file.content
            return
        name, dtype, shape = part.tensor.name, part.tensor.dtype, part.tensor.shape
        where = f"Tensor {name[:MAX_NAME_CHARS]!r}"
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise broken(f"A tensor's name must have 1 to {MAX_NAME_CHARS} characters. {where}")
        if name in self.tensors:
            raise broken(f"{where} is given twice.")
        if dtype not in ITEM_BYTES:
            raise broken(f"{where} has the unsupported type {dtype!r}.")
        if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
            raise broken(f"{where} has the shape {shape[:MAX_DIMENSIONS]}, which is not valid.")
        self.tensors[name] = Received(TensorType(dtype, tuple(shape)))
        self._values += math.prod(shape)

    def _check_last_tensor(self) -> None:
        name, last = self._last()
        if last and last.missing_bytes:
            raise damaged(f"Tensor {name!r} is cut short: it lacks {last.missing_bytes} bytes.")

    def _check_room(self, room: UploadBounds) -> None:
        if len(self.tensors) > room.tensors or self._values > room.values:
            raise too_large(
                f"With {self._last()[0]!r} the upload has {len(self.tensors)} tensors of "
                f"{self._values} values, far more than weights for this job can have: the limits "
                f"are {room.tensors} and {room.values}. Is it another model's?"
            )


def stays_after(error: RollpoolError) -> bool:
    """An upload outlasts only the failures after which its caller comes back to it."""
    return error.code is grpc.StatusCode.UNAVAILABLE or error.reason == "UPLOAD_OUT_OF_STEP"


def out_of_step(fact: str) -> RollpoolError:
    message = f"{fact}. Call BeginUpload again, and go on from where it says"
    return RollpoolError(grpc.StatusCode.ABORTED, "UPLOAD_OUT_OF_STEP", message)


def damaged(fact: str) -> RollpoolError:
    message = f"The upload was cut or altered, and is dropped. {fact}"
    return RollpoolError(grpc.StatusCode.DATA_LOSS, "UPLOAD_DAMAGED", message)


def base_unusable(fact: str) -> RollpoolError:
    message = f"{fact}. The upload is dropped; send the weights whole"
    return RollpoolError(grpc.StatusCode.FAILED_PRECONDITION, "UPLOAD_BASE_UNUSABLE", message)


def too_large(message: str) -> RollpoolError:
    return invalid(message, "UPLOAD_TOO_LARGE")
