"""What staging asks of published weights, be they a folder or an upload."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from rollpool.common.weights.folder import Folder
from rollpool.common.weights.tensor_file import TensorFile, TensorType
from rollpool.pool_manager.weights.plan import Planned, StagingPlan
from rollpool.pool_manager.weights.scan import TensorSource, check_unchanged, file_tensors

Shard = dict[str, Planned]


class Checkpoint(Protocol):
    def shards(self, *, adapter: bool) -> list[dict[str, TensorType]]:
        """Its tensors, in the groups that should share a file. This is called first."""

    def read_json(self, name: str, *, required: bool) -> Mapping[str, Any]:
        """A config that the weights depend on; empty if there is none."""

    def glance(self, name: str) -> Mapping[str, Any]:
        """A config that is only compared; empty if it cannot be read."""

    def sources(
        self, plan: StagingPlan, base_model: Mapping[str, TensorSource]
    ) -> Mapping[str, TensorSource]: ...

    def same_file(self, shard: Shard) -> TensorFile | None:
        """The published file that holds just what this shard must, if there is one."""

    def link(self, file: TensorFile, path: Path) -> bool:
        """Gives that file a second name in place of a copy, if that is safe and wanted."""

    def packed(self, planned: Planned, start: int, earlier: str) -> bytes | None:
        """A stored chunk as its difference from the weights `earlier`, if it came that way."""

    def check_unchanged(self) -> None: ...


class FolderCheckpoint:
    def __init__(self, folder: Folder, *, move: bool) -> None:
        self._folder = folder
        # A file that kept its old name too could be overwritten through it.
        self._may_link = move and os.access(folder.path, os.W_OK)
        self._files: list[TensorFile] = []

    def shards(self, *, adapter: bool) -> list[dict[str, TensorType]]:
        self._files = self._folder.checkpoint_files(adapter=adapter)
        return [{each.name: each.type for each in file.tensors} for file in self._files]

    def read_json(self, name: str, *, required: bool) -> Mapping[str, Any]:
        return self._folder.read_json(name) if required or self._folder.has(name) else {}

    def glance(self, name: str) -> Mapping[str, Any]:
        return self._folder.glance(name)

    def sources(
        self, plan: StagingPlan, base_model: Mapping[str, TensorSource]
    ) -> Mapping[str, TensorSource]:
        return file_tensors(self._files)

    def same_file(self, shard: Shard) -> TensorFile | None:
        for file in self._files:
            if len(file.tensors) == len(shard) and all(
                shard.get(each.name) == Planned.whole(each.name, each.type) for each in file.tensors
            ):
                return file
        return None

    def link(self, file: TensorFile, path: Path) -> bool:
        """Only a file that is ours, and has no other name through which it could change."""
        original = self._folder.path / file.name
        is_ours = file.stat.st_nlink == 1 and file.stat.st_uid == os.geteuid()
        if not self._may_link or not is_ours or original.is_symlink():
            return False
        with suppress(OSError):  # another file system, or one without hard links
            os.link(original, path)
            if os.path.samestat(path.lstat(), file.stat):
                return True
        path.unlink(missing_ok=True)
        return False

    def packed(self, planned: Planned, start: int, earlier: str) -> bytes | None:
        return None

    def check_unchanged(self) -> None:
        for file in self._files:
            check_unchanged(file)
