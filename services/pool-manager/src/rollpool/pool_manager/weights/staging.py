"""Staging turns a checkpoint into a checked, synced folder that an engine can load.

It carries out the checkpoint's plan in one pass over the bytes, and leaves the source as it is.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rollpool.common.weights.folder import Guard
from rollpool.common.weights.manifest import Checksums, Manifest, checksum, make_manifest
from rollpool.common.weights.refusal import broken
from rollpool.common.weights.stored import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODEL_CONFIG,
    MODEL_WEIGHTS,
)
from rollpool.common.weights.tensor_file import ITEM_BYTES, encode_header, write_at
from rollpool.pool_manager.weights.adapter import plan_adapter
from rollpool.pool_manager.weights.base_model import (
    BaseModel,
    open_tensors,
    read_layout,
    read_small_file,
    settle_tie,
)
from rollpool.pool_manager.weights.checkpoint import Checkpoint, Shard
from rollpool.pool_manager.weights.differencing import DifferenceWriter
from rollpool.pool_manager.weights.end_tokens import check_end_tokens
from rollpool.pool_manager.weights.full_model import plan_full_model
from rollpool.pool_manager.weights.plan import Origin, StagingPlan
from rollpool.pool_manager.weights.scan import Destination, Sources, file_tensors, same_values, scan

# Engines on other nodes may run as another user.
FILE_MODE = 0o644


class Expected(NamedTuple):
    """What a job takes."""

    base: BaseModel
    adapter: bool
    max_lora_rank: int
    allowed: Guard | None


class Staged(NamedTuple):
    manifest: Manifest
    warnings: tuple[str, ...]


def stage_checkpoint(
    source: Checkpoint, stage: Path, expected: Expected, difference: DifferenceWriter | None
) -> Staged:
    groups = source.shards(adapter=expected.adapter)
    published = {name: tensor for group in groups for name, tensor in group.items()}
    layout = read_layout(expected.base)
    base = settle_tie(expected.base, layout)
    config_name = ADAPTER_CONFIG if expected.adapter else MODEL_CONFIG
    config = source.read_json(config_name, required=expected.adapter)
    if expected.adapter:
        plan = plan_adapter(config, published, base, layout, expected.max_lora_rank)
        shards = {ADAPTER_WEIGHTS: dict(plan.tensors)}
    else:
        plan = plan_full_model(config, published, layout, base.tied)
        shards = _shards(plan, groups)
    check_end_tokens(source.glance, functools.partial(read_small_file, base), layout.config)

    hashes: dict[str, str] = {}
    checksums: Checksums = {}
    if difference:
        difference.begin(plan.tensors)

    def see(name: str, start: int, data: memoryview) -> None:
        checksums[name, start] = checksum(data)
        if difference:
            difference.add(source, name, plan.tensors[name], start, data)

    borrowed = [name for name, each in plan.tensors.items() if each.origin is Origin.BASE_MODEL]
    with open_tensors(base, layout, [*borrowed, *plan.copies.values()], expected.allowed) as files:
        in_base = file_tensors(files)
        origins = {Origin.CHECKPOINT: source.sources(plan, in_base), Origin.BASE_MODEL: in_base}
        sources = {(key, name): each for key in origins for name, each in origins[key].items()}
        _check_copies(plan, sources)
        for name, shard in shards.items():
            shards[name] = _in_file_order(shard, source)
            hashes |= _write_shard(stage / name, shards[name], source, sources, see)
    source.check_unchanged()
    if plan.tie and hashes[plan.tie.embedding] != hashes[plan.tie.head]:
        raise broken(
            f"The base model ties {plan.tie.head!r} to {plan.tie.embedding!r}, but the "
            "checkpoint's two differ, and an engine may hold only one. Keep them tied, or use an "
            "untied base model."
        )

    types = {key: {name: each.type for name, each in shards[key].items()} for key in shards}
    manifest = make_manifest(config_name, plan.config, types, hashes, checksums)
    for name, text in manifest.small_files.items():
        with _new_file(stage / name) as descriptor:
            write_at(descriptor, text.encode(), 0)
    return Staged(manifest, plan.warnings)


def _check_copies(plan: StagingPlan, sources: Sources) -> None:
    for copy, original in plan.copies.items():
        if not same_values(sources[Origin.CHECKPOINT, copy], sources[Origin.BASE_MODEL, original]):
            raise broken(
                f"The adapter's {copy!r} differs from the base model's {original!r}, which engines "
                "use. If it was changed, create the job on a base model that has the change. If it "
                "was only rounded, save with save_embedding_layers=False."
            )


def _shards(plan: StagingPlan, published: Sequence[Collection[str]]) -> dict[str, Shard]:
    """One for each published file, one for what the base model gives, and one for a tied head.

    The head is alone and last, so that an engine that has no such tensor can be shown the rest.
    """
    place = {name: index for index, names in enumerate(published) for name in names}
    groups: list[Shard] = [{} for _ in range(len(published) + 2)]
    for name, planned in plan.tensors.items():
        if plan.tie and name == plan.tie.head:
            groups[-1][name] = planned
        elif planned.origin is Origin.BASE_MODEL:
            groups[-2][name] = planned
        else:
            groups[place[planned.pieces[0].name]][name] = planned
    groups = [group for group in groups if group]
    if len(groups) == 1:
        return {MODEL_WEIGHTS: groups[0]}
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }


def _in_file_order(shard: Shard, source: Checkpoint) -> Shard:
    if file := source.same_file(shard):
        return {tensor.name: shard[tensor.name] for tensor in file.tensors}
    # With the widest types first, every tensor is aligned.
    return dict(sorted(shard.items(), key=lambda item: -ITEM_BYTES[item[1].type.dtype]))


def _write_shard(
    path: Path,
    shard: Shard,
    source: Checkpoint,
    sources: Sources,
    see: Callable[[str, int, memoryview], None],
) -> Mapping[str, str]:
    file = source.same_file(shard)
    if file and source.link(file, path):
        hashes = scan(shard, sources, {}, see)
        os.fsync(file.descriptor)
        return hashes
    header = file.header if file else encode_header({key: shard[key].type for key in shard})
    with _new_file(path) as descriptor:
        write_at(descriptor, header, 0)
        targets, offset = {}, len(header)
        for name, planned in shard.items():
            targets[name] = Destination(descriptor, offset)
            offset += planned.type.size_bytes
        return scan(shard, sources, targets, see)


@contextmanager
def _new_file(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE)
    try:
        yield descriptor
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
