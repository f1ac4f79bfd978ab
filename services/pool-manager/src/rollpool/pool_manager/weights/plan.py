"""A plan says what a stored folder holds, as ranges of bytes of the tensors that were published.

It is made from names, types and configs alone, before any tensor is read, so it does not depend on
how the bytes arrive. No step changes a value: tensors are only renamed, cut, joined or left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Self

from rollpool.common.weights.tensor_file import TensorType


class Origin(Enum):
    CHECKPOINT = auto()
    BASE_MODEL = auto()
    ZEROS = auto()


class ByteRange(NamedTuple):
    name: str  # of the tensor at the origin
    start: int  # in that tensor
    size_bytes: int


@dataclass(frozen=True)
class Planned:
    """A stored tensor, whose bytes are those of its pieces in turn."""

    type: TensorType
    pieces: tuple[ByteRange, ...]
    origin: Origin = Origin.CHECKPOINT

    @classmethod
    def whole(cls, name: str, tensor: TensorType, origin: Origin = Origin.CHECKPOINT) -> Self:
        return cls(tensor, (ByteRange(name, 0, tensor.size_bytes),), origin)


class Tie(NamedTuple):
    """Two stored tensors that must hold the same bytes."""

    embedding: str
    head: str


@dataclass(frozen=True)
class StagingPlan:
    config: Mapping[str, Any]
    tensors: Mapping[str, Planned]
    tie: Tie | None = None
    warnings: tuple[str, ...] = ()
    # Published tensors that are left out because they must equal these of the base model.
    copies: Mapping[str, str] = field(default_factory=dict)
