"""An upload, read as a checkpoint: its chunks are unpacked as staging asks for them.

A difference is against a tensor as it was published, and the store holds the base as it was
staged. The same plan relates the two for both revisions, so it is followed backwards to find the
base's bytes. Each chunk's checksum proves that those were the right ones.
"""

from __future__ import annotations

import bisect
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollpool.common.errors import RollpoolError
from rollpool.common.limits import GIB
from rollpool.common.weights.difference import needs_base, unpack_into
from rollpool.common.weights.hashing import CHUNK_BYTES, THREADS
from rollpool.common.weights.refusal import broken
from rollpool.common.weights.stored import ADAPTER_CONFIG, OpenWeights
from rollpool.common.weights.tensor_file import DamagedWeights, TensorFile, TensorType
from rollpool.pool_manager.weights.checkpoint import Shard
from rollpool.pool_manager.weights.plan import ByteRange, Origin, Planned, StagingPlan
from rollpool.pool_manager.weights.scan import TensorSource, read_as
from rollpool.pool_manager.weights.spool import Spool, base_unusable, damaged

# Near what transformers saves, so that no engine meets a file of a size that it never has.
SHARD_BYTES = 5 * GIB


class _Span(NamedTuple):
    """Where some bytes of a published tensor are stored."""

    start: int
    size_bytes: int
    stored_name: str
    stored_start: int


@dataclass(frozen=True)
class _Tensor:
    type: TensorType
    label: str
    reader: Callable[[int, memoryview], None]

    def read(self, start: int, data: memoryview) -> None:
        self.reader(start, data)


class UploadedCheckpoint:
    def __init__(self, spool: Spool, base: OpenWeights | None) -> None:
        """`base` is None if the upload has none, or if that cannot be read."""
        self._spool = spool
        self._base = base
        self._spans: dict[str, list[_Span]] = {}
        self._originals: dict[str, TensorSource] = {}
        # Stored chunks straddle published ones where a tensor is cut or joined.
        self._recent: dict[tuple[str, int], memoryview] = {}

    def shards(self, *, adapter: bool) -> list[dict[str, TensorType]]:
        if adapter and ADAPTER_CONFIG not in self._spool.files:
            raise broken(
                "These weights have no adapter config, but the job's tuning is lora. Publish a "
                "PEFT adapter with its config, or create the job with tuning='full'."
            )
        if not adapter and ADAPTER_CONFIG in self._spool.files:
            raise broken(
                "These weights are an adapter, but the job's tuning is full. Merge it into the "
                "model first, or create the job with tuning='lora'."
            )
        groups: list[dict[str, TensorType]] = [{}]
        size_bytes = 0
        for name, tensor in self._spool.tensors.items():
            size_bytes += tensor.type.size_bytes
            if size_bytes > SHARD_BYTES:
                groups.append({})
                size_bytes = tensor.type.size_bytes
            groups[-1][name] = tensor.type
        return groups

    def read_json(self, name: str, *, required: bool) -> Mapping[str, Any]:
        try:
            content = json.loads(self._spool.files.get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise broken(f"{name} is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise broken(f"{name} must hold a JSON object.")
        return content

    def glance(self, name: str) -> Mapping[str, Any]:
        try:
            return self.read_json(name, required=False)
        except RollpoolError:
            return {}

    def sources(
        self, plan: StagingPlan, base_model: Mapping[str, TensorSource]
    ) -> Mapping[str, TensorSource]:
        spans: dict[str, dict[int, _Span]] = defaultdict(dict)
        in_base = self._base.types if self._base else {}
        for name, planned in plan.tensors.items():
            if planned.origin is Origin.CHECKPOINT and in_base.get(name) == planned.type:
                offset = 0
                for piece in planned.pieces:
                    span = _Span(piece.start, piece.size_bytes, name, offset)
                    spans[piece.name].setdefault(piece.start, span)
                    offset += piece.size_bytes
        self._spans = {name: sorted(found.values()) for name, found in spans.items()}
        self._originals = {copy: base_model[name] for copy, name in plan.copies.items()}
        return {
            name: _Tensor(each.type, f"Tensor {name!r}", functools.partial(self._read, name))
            for name, each in self._spool.tensors.items()
        }

    def same_file(self, shard: Shard) -> TensorFile | None:
        return None

    def link(self, file: TensorFile, path: Path) -> bool:
        return False

    def packed(self, planned: Planned, start: int, earlier: str) -> bytes | None:
        name = planned.pieces[0].name
        if planned.origin is not Origin.CHECKPOINT or earlier != self._spool.base_digest:
            return None
        # A tensor that is stored twice was unpacked against only one of the base's two, but a tie
        # is checked at every publish.
        if planned.pieces != (ByteRange(name, 0, self._spool.tensors[name].type.size_bytes),):
            return None
        return self._spool.packed(name, start // CHUNK_BYTES)

    def check_unchanged(self) -> None:
        """A spool only grows, and every chunk has passed its checksum."""

    def _read(self, name: str, start: int, data: memoryview) -> None:
        while data:
            number, skipped = divmod(start, CHUNK_BYTES)
            size = min(CHUNK_BYTES, self._spool.tensors[name].type.size_bytes - start + skipped)
            count = min(size - skipped, len(data))
            if count == size:
                self._unpack(name, number, data[:size])
            else:
                data[:count] = self._chunk(name, number, size)[skipped : skipped + count]
            start, data = start + count, data[count:]

    def _chunk(self, name: str, number: int, size_bytes: int) -> memoryview:
        if (chunk := self._recent.get((name, number))) is None:
            chunk = memoryview(bytearray(size_bytes))
            self._unpack(name, number, chunk)
            # It is replaced, not changed, since other threads are reading it.
            self._recent = dict([*self._recent.items(), ((name, number), chunk)][-2 * THREADS :])
        return chunk

    def _unpack(self, name: str, number: int, data: memoryview) -> None:
        packed, is_difference = self._spool.packed(name, number), False
        try:
            if is_difference := needs_base(packed):
                self._read_base(name, number * CHUNK_BYTES, data)
            unpack_into(data, packed)
        except DamagedWeights as error:
            fact = f"Tensor {name!r}, chunk {number}: {error}"
            raise (base_unusable(fact.rstrip(".")) if is_difference else damaged(fact)) from error

    def _read_base(self, name: str, start: int, data: memoryview) -> None:
        if original := self._originals.get(name):  # the base's copy was found equal to it
            read_as(original, self._spool.tensors[name].type.dtype, start, data)
            return
        if self._base is None:
            raise DamagedWeights("The revision that it is a difference from is gone or damaged.")
        spans = self._spans.get(name, [])
        while data:
            index = bisect.bisect_right(spans, start, key=lambda span: span.start) - 1
            if index < 0 or (skipped := start - spans[index].start) >= spans[index].size_bytes:
                raise DamagedWeights("The base has no such tensor of this type and shape.")
            span = spans[index]
            count = min(span.size_bytes - skipped, len(data))
            self._base.fill(span.stored_name, span.stored_start + skipped, data[:count])
            start, data = start + count, data[count:]
