"""What the store says about a revision's weights: what they hold, and the ways to get them.

A manifest proves itself, since its config and its tensors' hashes must give its digest. Those
hashes are SHA-256, which is slow, so it also has a checksum of each chunk: whoever reads the
weights later compares those.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import xxhash

from rollpool.common.weights.hashing import (
    TensorChunk,
    chunks_of,
    hash_tensors,
    map_chunks,
    weights_digest,
)
from rollpool.common.weights.stored import (
    MODEL_INDEX,
    OpenWeights,
    check_digest,
    tensor_files,
)
from rollpool.common.weights.tensor_file import ITEM_BYTES, DamagedWeights, TensorType

VERSION = 1
DIGEST = re.compile(r"[0-9a-f]{64}")

MANIFESTS, CHAINS, WHOLES, DIFFERENCES = "manifests", "chains", "wholes", "differences"

_Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_FileName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]
_T = TypeVar("_T")

# The checksum of each chunk, by its tensor's name and its start.
Checksums = dict[tuple[str, int], int]


class TensorEntry(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    hash: str


class Manifest(msgspec.Struct, frozen=True):
    digest: _Digest
    config_name: _FileName
    config: str  # as JSON text, which keeps NaN and the like as the digest has them
    tensors: dict[str, TensorEntry]  # by name, which is the order of chunks
    shards: dict[_FileName, list[str]]
    checksums: list[int]  # XXH3-64, of each chunk
    version: int = VERSION

    @property
    def types(self) -> dict[str, TensorType]:
        return {name: TensorType(each.dtype, each.shape) for name, each in self.tensors.items()}

    @property
    def size_bytes(self) -> int:
        """That of its tensors."""
        return sum(each.size_bytes for each in self.types.values())

    @property
    def small_files(self) -> dict[str, str]:
        """The text of every file but the shards."""
        files = {self.config_name: self.config}
        if len(self.shards) > 1:
            weight_map = {name: shard for shard, names in self.shards.items() for name in names}
            index = {"metadata": {"total_size": self.size_bytes}, "weight_map": weight_map}
            files[MODEL_INDEX] = json.dumps(index, indent=2, sort_keys=True)
        return files

    def check_chunk(self, chunk: TensorChunk, data: memoryview) -> None:
        if checksum(data) != self.checksums[chunk.number]:
            raise DamagedWeights(
                f"Its files were altered: tensor {chunk.name!r} fails its checksum, in the chunk "
                f"at byte {chunk.start}."
            )


class Link(msgspec.Struct, frozen=True):
    """A stored difference, from these earlier weights to those before it in the chain."""

    digest: _Digest
    size_bytes: int


class Chain(msgspec.Struct, frozen=True):
    """The differences that lead to some weights, the last step first."""

    links: tuple[Link, ...] = ()
    whole_after: int = 0  # so many links lead back to weights that are stored whole
    version: int = VERSION

    def digests(self, digest: str) -> list[str]:
        return [digest, *(link.digest for link in self.links)]

    def difference_keys(self, digest: str) -> list[str]:
        earlier = (link.digest for link in self.links)
        return list(map(difference_key, self.digests(digest), earlier))


def manifest_key(digest: str) -> str:
    return f"{MANIFESTS}/{digest}"


def chain_key(digest: str) -> str:
    return f"{CHAINS}/{digest}"


def whole_key(digest: str) -> str:
    """Of the bytes of all tensors, in the manifest's order."""
    return f"{WHOLES}/{digest}"


def difference_key(digest: str, earlier: str) -> str:
    return f"{DIFFERENCES}/{digest}-{earlier}"


def checksum(data: memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def make_manifest(
    config_name: str,
    config: Mapping[str, object],
    shards: Mapping[str, Mapping[str, TensorType]],
    hashes: Mapping[str, str],
    checksums: Checksums,
) -> Manifest:
    types = dict(sorted(item for shard in shards.values() for item in shard.items()))
    return Manifest(
        weights_digest(config, types, hashes),
        config_name,
        json.dumps(config, indent=2, sort_keys=True),
        {name: TensorEntry(each.dtype, each.shape, hashes[name]) for name, each in types.items()},
        {name: list(shard) for name, shard in shards.items()},
        [checksums[chunk.name, chunk.start] for chunk in chunks_of(types)],
    )


def describe_folder(folder: Path, digest: str) -> Manifest:
    """Reads every byte of a folder that was stored without a manifest, and proves it whole."""
    checksums: Checksums = {}
    with tensor_files(folder) as files:
        weights = OpenWeights(folder, files)

        def fill(name: str, start: int, data: memoryview) -> None:
            weights.fill(name, start, data)
            checksums[name, start] = checksum(data)

        hashes = hash_tensors(weights.types, fill)
        shards = {file.name: {each.name: each.type for each in file.tensors} for file in files}
        manifest = make_manifest(weights.config_name, weights.config, shards, hashes, checksums)
        check_digest(manifest.digest, digest)
    return manifest


def check_folder(folder: Path, manifest: Manifest) -> None:
    """Raises DamagedWeights unless it holds these weights. It is much faster than `verify`."""
    with tensor_files(folder) as files:
        weights, types = OpenWeights(folder, files), manifest.types
        if weights.types != types:
            raise DamagedWeights("Its files were altered: they hold other tensors.")
        hashes = {name: each.hash for name, each in manifest.tensors.items()}
        check_digest(weights_digest(weights.config, types, hashes), manifest.digest)

        def check(chunk: TensorChunk, data: memoryview) -> None:
            weights.fill(chunk.name, chunk.start, data)
            manifest.check_chunk(chunk, data)

        map_chunks(chunks_of(types), check)


def decode_manifest(data: bytes, digest: str) -> Manifest:
    manifest = _decode(data, Manifest, manifest_key(digest))
    hashes = {name: each.hash for name, each in manifest.tensors.items()}
    try:
        found = weights_digest(json.loads(manifest.config), manifest.types, hashes)
    except ValueError:
        found = ""
    in_shards = sorted(name for names in manifest.shards.values() for name in names)
    if not (
        found == manifest.digest == digest
        and in_shards == list(manifest.tensors)
        and all(each.dtype in ITEM_BYTES for each in manifest.tensors.values())
        and len(manifest.checksums) == len(chunks_of(manifest.types))
    ):
        raise DamagedWeights(f"{manifest_key(digest)} describes other weights.")
    return manifest


def decode_chain(data: bytes, digest: str) -> Chain:
    chain = _decode(data, Chain, chain_key(digest))
    if not 0 <= chain.whole_after <= len(chain.links):
        raise DamagedWeights(f"{chain_key(digest)} leads to no whole weights.")
    return chain


class _Versioned(msgspec.Struct):
    version: int


def _decode(data: bytes, kind: type[_T], key: str) -> _T:
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            raise DamagedWeights(
                f"{key} is of version {version}, and this release reads version {VERSION}."
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DamagedWeights(f"{key} is damaged: {error}.") from error
