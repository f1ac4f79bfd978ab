"""The weights store as a folder: each revision whole, beside what lets a node fetch it.

`BucketStore` changes where things last, and nothing else. Which digests are in use is the caller's
knowledge: it must not remove one that is being published. Every method blocks.
"""

import errno
import functools
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import grpc
import msgspec

from rollpool.common.errors import RollpoolError
from rollpool.common.weights.bucket import Listed
from rollpool.common.weights.fetching import read_chain, read_manifest, read_object
from rollpool.common.weights.folder import Folder, Guard
from rollpool.common.weights.manifest import (
    MANIFESTS,
    WHOLES,
    Chain,
    Link,
    Manifest,
    chain_key,
    describe_folder,
    difference_key,
    manifest_key,
)
from rollpool.common.weights.stored import STORE_MARK, OpenWeights, open_weights
from rollpool.common.weights.tensor_file import DamagedWeights
from rollpool.pool_manager.weights import chains
from rollpool.pool_manager.weights.base_model import BaseModel
from rollpool.pool_manager.weights.checkpoint import Checkpoint, FolderCheckpoint
from rollpool.pool_manager.weights.differencing import DifferenceWriter, Earlier
from rollpool.pool_manager.weights.folders import Folders, read_whole
from rollpool.pool_manager.weights.objects import BLOCK_BYTES, FolderObjects, Objects, put, sync
from rollpool.pool_manager.weights.spool import Spool
from rollpool.pool_manager.weights.staging import Expected, stage_checkpoint
from rollpool.pool_manager.weights.uploaded import UploadedCheckpoint
from rollpool.pool_manager.weights.uploads import Uploads

log = logging.getLogger(__name__)

# Exists once a node has fetched from this store, and so does not mount it.
FETCHED = "FETCHED"


@dataclass(frozen=True)
class StoredWeights:
    digest: str
    path: Path  # on this machine
    size_bytes: int
    warnings: tuple[str, ...] = ()  # what looks wrong with them, although they were taken
    taken: tuple[Path, ...] = ()  # the source's files, if they are to be moved
    difference_bytes: int = 0


class History(NamedTuple):
    """The digests of a job's revisions: all that its publish may build on, or learn about."""

    newest: str = ""
    digests: Set[str] = frozenset()


NO_HISTORY = History()


class WeightsStore:
    format_version = "1"
    is_cache = False  # whether the folders under `root` are only copies

    def __init__(self, root: Path, objects: Objects | None = None) -> None:
        self.folders = Folders(root)
        self.root = self.folders.root
        self.objects = objects or FolderObjects(self.root, self.folders.unfinished)
        self.uploads = Uploads(self.root / "uploads")
        self._describing = threading.Lock()
        self._check_format()

    def add(
        self,
        source: Path | Spool,
        base: BaseModel,
        *,
        adapter: bool,
        max_lora_rank: int,
        move: bool = False,
        allowed: Guard | None = None,
        claim: Callable[[str], None] | None = None,
        history: History = NO_HISTORY,
    ) -> StoredWeights:
        """Checks a checkpoint and stores it. A refusal leaves the store and `source` unchanged.

        With `move`, the store shares the files with `source` where the file system allows, and
        the caller must go on to `finish_move` or `undo_move`. `allowed` sees the resolved path of
        the folder, and of each file before it is opened, and raises to refuse it. `claim` gets the
        digest before its folder is relied on.
        """
        expected = Expected(base, adapter, max_lora_rank, allowed)
        try:
            with ExitStack() as stack:
                # An upload's base is nearly always the newest revision, which is opened once.
                opened = functools.cache(functools.partial(self._open, stack))
                if isinstance(source, Spool):
                    own_base = source.base_digest in history.digests
                    upload = UploadedCheckpoint(
                        source, opened(source.base_digest) if own_base else None
                    )
                    difference = self._difference(stack, history.newest, opened)
                    return self._add(upload, expected, difference, claim, history)
                folder = stack.enter_context(Folder(source, allowed))
                if move:
                    self._check_movable(folder.path, base)
                # Where every node mounts the store, nothing would be gained for the time.
                fetched = self.is_cache or (self.root / FETCHED).exists()
                difference = self._difference(stack, history.newest, opened) if fetched else None
                checkpoint = FolderCheckpoint(folder, move=move)
                stored = self._add(checkpoint, expected, difference, claim, history)
                taken = tuple(folder.path / name for name in folder.opened) if move else ()
                return replace(stored, taken=taken)
        except OSError as error:
            raise self.failure(
                "The upload" if isinstance(source, Spool) else source, error
            ) from error

    def finish_move(self, stored: StoredWeights) -> None:
        """The weights are named by now, so a file that cannot be removed fails nothing."""
        for file in stored.taken:
            with suppress(OSError):
                file.unlink()
        for folder in {file.parent for file in stored.taken}:
            with suppress(OSError):
                folder.rmdir()

    def undo_move(self, stored: StoredWeights) -> None:
        """Gives the store copies of its own, since the source's files may be overwritten."""
        try:
            with self.folders.stage() as stage:
                for file in stored.path.iterdir():
                    if file.stat().st_nlink > 1:
                        copy = Path(shutil.copy(file, stage))
                        sync(copy)
                        copy.replace(file)
        except OSError as error:
            log.warning("%s still shares files with a refused checkpoint: %s", stored.path, error)

    def place(self, digest: str) -> str:
        """Where services and people are told that the weights are."""
        return f"{self.objects.location}/{digest}"

    def digests(self) -> set[str]:
        return self.folders.digests()

    def has(self, digest: str) -> bool:
        return bool(self.folders.held(digest))

    def describe(self, digest: str) -> Listed:
        path = self.root / digest
        return Listed(sum(file.stat().st_size for file in path.iterdir()), path.stat().st_mtime)

    def local(self, digest: str) -> Path:
        """The weights as a folder on this machine. Raises DamagedWeights if they are not there."""
        if not (path := self.folders.held(digest)):
            raise DamagedWeights(f"The weights store has no weights {digest[:12]}.")
        return path

    def read(self, key: str, offset: int = 0) -> Iterator[bytes]:
        """An object, for a node. Whole weights are read from their folder."""
        kind, _, digest = key.partition("/")
        if kind == MANIFESTS and self.has(digest):
            self._ensure_manifest(digest)
            if not (self.root / FETCHED).exists():
                put(self.objects, FETCHED, b"")
        if kind == WHOLES and self.has(digest):
            yield from read_whole(self.root / digest, offset)
        else:
            yield from self.objects.read(key, offset)

    def remove(self, digest: str) -> None:
        """Does nothing if the weights are already gone. What others may be made from stays."""
        self.folders.remove(digest)
        self.objects.delete(chain_key(digest))
        self.objects.delete(manifest_key(digest))

    def clear_unfinished(self) -> None:
        self.folders.clear_unfinished()

    def failure(self, what: object, error: OSError) -> RollpoolError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return RollpoolError(
            grpc.StatusCode.RESOURCE_EXHAUSTED if full else grpc.StatusCode.UNAVAILABLE,
            "WEIGHTS_STORE_FULL" if full else "WEIGHTS_STORE_FAILED",
            f"{what} could not be copied into the weights store "
            f"{self.root if full else self.objects.location}: {error}.",
        )

    def _add(
        self,
        checkpoint: Checkpoint,
        expected: Expected,
        difference: DifferenceWriter | None,
        claim: Callable[[str], None] | None,
        history: History,
    ) -> StoredWeights:
        with self.folders.stage() as stage:
            manifest, warnings = stage_checkpoint(checkpoint, stage, expected, difference)
            digest, size_bytes = manifest.digest, sum(f.stat().st_size for f in stage.iterdir())
            if claim:
                claim(digest)
            put(self.objects, manifest_key(digest), msgspec.json.encode(manifest))
            chain, difference_bytes = Chain(), 0
            if digest in history.digests:  # it may be here to be repaired, so it relies on nothing
                chain = Chain(read_chain(self.objects, digest).links)
            elif difference and difference.useful:
                chain, difference_bytes = self._link(manifest, difference), difference.size_bytes
            self._keep(stage, manifest, chain)
            # How long an upload takes must not tell that another job has the same weights.
            secret = isinstance(checkpoint, UploadedCheckpoint) and digest not in history.digests
            path = self.folders.commit(stage, manifest, secret=secret)
        return StoredWeights(digest, path, size_bytes, warnings, (), difference_bytes)

    def _link(self, manifest: Manifest, difference: DifferenceWriter) -> Chain:
        link = Link(difference.earlier_digest, difference.size_bytes)
        difference.file.seek(0)
        blocks = iter(functools.partial(difference.file.read, BLOCK_BYTES), b"")
        self.objects.write(difference_key(manifest.digest, link.digest), blocks, link.size_bytes)
        return self._follow(link, manifest)

    def _follow(self, link: Link, manifest: Manifest) -> Chain:
        chain = chains.extended(read_chain(self.objects, link.digest), link, manifest.size_bytes)
        return Chain(chain.links)

    def _keep(self, stage: Path, manifest: Manifest, chain: Chain) -> None:
        put(self.objects, chain_key(manifest.digest), msgspec.json.encode(chain))

    def _open(self, stack: ExitStack, digest: str) -> OpenWeights | None:
        try:
            return stack.enter_context(open_weights(self.local(digest)))
        except DamagedWeights as error:
            log.warning("no difference can be taken from the weights %s: %s", digest, error)
            return None

    def _difference(
        self, stack: ExitStack, digest: str, opened: Callable[[str], OpenWeights | None]
    ) -> DifferenceWriter | None:
        if not digest:
            return None
        try:
            manifest = read_manifest(self.objects, digest)
        except DamagedWeights:  # then no node has fetched them
            return None
        if not (weights := opened(digest)):
            return None
        file = stack.enter_context(tempfile.TemporaryFile(dir=self.folders.unfinished))  # noqa: SIM115
        return DifferenceWriter(Earlier(manifest, weights), file)

    def _ensure_manifest(self, digest: str) -> None:
        """Release 0.1.0 wrote none. Making one reads every byte, so it is done once."""
        with suppress(DamagedWeights):
            read_manifest(self.objects, digest)
            return
        with self._describing:
            try:
                read_manifest(self.objects, digest)
            except DamagedWeights:
                manifest = describe_folder(self.root / digest, digest)
                put(self.objects, manifest_key(digest), msgspec.json.encode(manifest))

    def _check_movable(self, folder: Path, base: BaseModel) -> None:
        # The Hub's cache names a model's folder after its commit.
        is_base = folder.name == base.commit or folder == Path(base.name).resolve()
        if is_base or folder.is_relative_to(self.root):
            raise RollpoolError(
                grpc.StatusCode.INVALID_ARGUMENT,
                "FOLDER_IN_USE",
                f"Engines load from {folder}, so it cannot be moved. Publish it without move.",
            )

    def _check_format(self) -> None:
        try:
            found = read_object(self.objects, STORE_MARK).decode(errors="replace").strip()
        except FileNotFoundError:
            put(self.objects, STORE_MARK, f"{self.format_version}\n".encode())
            return
        if found != self.format_version:
            raise RollpoolError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "WEIGHTS_STORE_FORMAT",
                f"The weights store {self.objects.location} has format {found[:20]!r}, and this "
                f"release reads {self.format_version!r} there. Upgrade Rollpool, or use another "
                "--weights-dir.",
            )
