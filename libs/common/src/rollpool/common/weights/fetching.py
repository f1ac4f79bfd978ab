"""Makes a folder that an engine can load from the store's objects, by the way that moves least.

Every chunk is compared with the manifest before it is written, so a fetch that returns has the
published weights, whatever the store or an earlier copy held. Everything here blocks.

DamagedWeights means that the store lacks the weights or holds them wrong. ConnectionError means
that it is away. Any other OSError is the local disk's.
"""

from __future__ import annotations

import io
import logging
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, Protocol

from rollpool.common.weights.difference_file import DifferenceFile
from rollpool.common.weights.hashing import CHUNK_BYTES, TensorChunk, chunks_of, map_chunks
from rollpool.common.weights.manifest import (
    Chain,
    Manifest,
    chain_key,
    decode_chain,
    decode_manifest,
    manifest_key,
    whole_key,
)
from rollpool.common.weights.stored import open_weights
from rollpool.common.weights.tensor_file import DamagedWeights, encode_header, write_at

log = logging.getLogger(__name__)

# A transfer that has begun is worth this long a wait, which covers a restart or a failover.
PATIENCE_S = 30.0
RETRY_EVERY_S = 0.5

# Gives the folder of a digest, if there is one at hand.
Held = Callable[[str], Path | None]


class Source(Protocol):
    def read(self, key: str, offset: int = 0) -> Iterator[bytes]:
        """Raises FileNotFoundError if there is no such object, and ConnectionError at a break."""


class Fetched(NamedTuple):
    fetched_bytes: int
    differences: int  # how many were applied
    whole: bool  # whether whole weights were fetched for them to start from


def read_object(source: Source, key: str) -> bytes:
    return b"".join(source.read(key))


def read_manifest(source: Source, digest: str) -> Manifest:
    try:
        return decode_manifest(read_object(source, manifest_key(digest)), digest)
    except FileNotFoundError as error:
        raise DamagedWeights(f"The weights store has no weights {digest[:12]}.") from error


def read_chain(source: Source, digest: str) -> Chain:
    """Weights without a chain that can be read are looked for whole."""
    try:
        return decode_chain(read_object(source, chain_key(digest)), digest)
    except (FileNotFoundError, DamagedWeights):
        return Chain()


def fetch(source: Source, manifest: Manifest, folder: Path, held: Held) -> Fetched:
    """Fills `folder`, which must exist and be empty. It is not synced, nor emptied on failure."""
    chain = read_chain(source, manifest.digest)
    digests, keys = chain.digests(manifest.digest), chain.difference_keys(manifest.digest)
    # Each way is a count of differences, and the folder that they start from if one is at hand.
    near = ((count, path) for count, each in enumerate(digests) if count and (path := held(each)))
    ways = [next(near, None), (chain.whole_after, None), (0, None)]
    counted, faults = _Resuming(source), []
    for count, start in dict.fromkeys(filter(None, ways)):
        try:
            with ExitStack() as stack:
                steps = [_download(counted, key, folder, stack) for key in reversed(keys[:count])]
                finish = _writer(manifest, steps, folder, stack)
                if start:
                    _from_folder(start, manifest, finish)
                else:
                    _from_whole(counted, whole_key(digests[count]), manifest, finish)
        except DamagedWeights as fault:
            log.info("a way to the weights %s failed: %s", manifest.digest[:12], fault)
            faults.append(fault)
        else:
            return Fetched(counted.read_bytes, count, whole=not start)
    # The way that the chain names is the one that should have worked.
    cause = faults[-2 if chain.whole_after else -1]
    raise DamagedWeights(f"The stored weights {manifest.digest[:12]} are damaged. {cause}")


class _Resuming:
    """Reads on from where a transfer broke, and counts the bytes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.read_bytes = 0

    def read(self, key: str) -> Generator[bytes, None, None]:
        offset, broke_at = 0, None
        while True:
            try:
                for block in self._source.read(key, offset):
                    offset, broke_at = offset + len(block), None
                    self.read_bytes += len(block)
                    yield block
                return
            except FileNotFoundError as error:
                raise DamagedWeights(f"{key} is missing from the weights store.") from error
            except ConnectionError:
                broke_at = broke_at or time.monotonic()
                if time.monotonic() - broke_at >= PATIENCE_S:
                    raise
                time.sleep(RETRY_EVERY_S)


_Finish = Callable[[TensorChunk, memoryview], None]


def _download(source: _Resuming, key: str, folder: Path, stack: ExitStack) -> DifferenceFile:
    file = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    file.writelines(source.read(key))
    file.flush()
    return DifferenceFile(key, file)


def _writer(
    manifest: Manifest, steps: Sequence[DifferenceFile], folder: Path, stack: ExitStack
) -> _Finish:
    """Lays the files out, and gives what takes a chunk from the start of the way to its place."""
    for name, text in manifest.small_files.items():
        (folder / name).write_text(text)
    types, places = manifest.types, {}
    for shard, names in manifest.shards.items():
        descriptor = stack.enter_context(io.FileIO(folder / shard, "w")).fileno()
        header = encode_header({name: types[name] for name in names})
        write_at(descriptor, header, 0)
        offset = len(header)
        for name in names:
            places[name] = descriptor, offset
            offset += types[name].size_bytes

    def finish(chunk: TensorChunk, data: memoryview) -> None:
        for step in steps:
            step.apply(chunk, data)
        manifest.check_chunk(chunk, data)
        descriptor, offset = places[chunk.name]
        write_at(descriptor, data, offset + chunk.start)

    return finish


def _from_folder(start: Path, manifest: Manifest, finish: _Finish) -> None:
    with open_weights(start) as earlier:
        if earlier.types != manifest.types:
            raise DamagedWeights(f"{start} holds other tensors.")

        def work(chunk: TensorChunk, data: memoryview) -> None:
            earlier.fill(chunk.name, chunk.start, data)
            finish(chunk, data)

        map_chunks(chunks_of(manifest.types), work)


def _from_whole(source: _Resuming, key: str, manifest: Manifest, finish: _Finish) -> None:
    buffer, block = memoryview(bytearray(CHUNK_BYTES)), memoryview(b"")
    with closing(source.read(key)) as blocks:
        for chunk in chunks_of(manifest.types):
            done = 0
            while done < chunk.size_bytes:
                if not block:
                    if (following := next(blocks, None)) is None:
                        raise DamagedWeights(f"{key} is cut short.")
                    block = memoryview(following)
                count = min(len(block), chunk.size_bytes - done)
                buffer[done : done + count], block = block[:count], block[count:]
                done += count
            finish(chunk, buffer[:done])
