"""A folder that the client sees and the pool-manager does not is read here, by the same rules."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rollpool.client.publishing.snapshot import Held
from rollpool.client.publishing.tensors import Block, Values
from rollpool.common.errors import RollpoolError, invalid
from rollpool.common.weights.folder import SETTINGS_FILES, Folder, folder_stamp
from rollpool.common.weights.refusal import broken
from rollpool.common.weights.stored import ADAPTER_CONFIG, MODEL_CONFIG, STORE_MARK
from rollpool.common.weights.tensor_file import DamagedWeights, TensorFile

# No folder has this stamp.
_NO_STAMP = "unreadable"


def is_visible(path: str) -> bool:
    try:
        os.scandir(path).close()
    except (OSError, ValueError):
        return False
    return True


def stamp(path: str) -> str:
    try:
        return folder_stamp(Path(path))
    except OSError:  # as for a link that leads nowhere, which reading the folder will name
        return _NO_STAMP


class OwnFolder:
    """Its files stay open until it is closed, so what was checked is what is read."""

    def __init__(self, path: str, tuning: str) -> None:
        with contextlib.ExitStack() as stack:
            folder = self._folder = stack.enter_context(Folder(Path(path)))
            self._tensor_files = folder.checkpoint_files(adapter=tuning == "lora")
            others = [name for name in SETTINGS_FILES if name != ADAPTER_CONFIG]
            settings = {name: folder.glance(name) for name in others}
            if tuning == "lora":
                settings[ADAPTER_CONFIG] = folder.read_json(ADAPTER_CONFIG)
            elif folder.has(MODEL_CONFIG):
                settings[MODEL_CONFIG] = folder.read_json(MODEL_CONFIG)
            self.files = {
                name: json.dumps(content).encode()
                for name, content in settings.items()
                if content or name == ADAPTER_CONFIG
            }
            self.close = stack.pop_all().close

    def values(self) -> Iterator[tuple[str, Values]]:
        for file in self._tensor_files:
            for each in file.tensors:
                yield each.name, Values(each.type, functools.partial(_copy, file, each.offset))

    def in_place(self) -> dict[str, Held]:
        return {
            name: Held(each.type, functools.partial(_read, each)) for name, each in self.values()
        }

    def check_unchanged(self) -> None:
        for file in self._tensor_files:
            now = os.fstat(file.descriptor)
            if (now.st_size, now.st_mtime_ns) != (file.stat.st_size, file.stat.st_mtime_ns):
                raise _changed(file)

    def check_movable(self, base_model: str) -> None:
        path = self._folder.path
        if path == Path(os.path.realpath(base_model)) or (path.parent / STORE_MARK).exists():
            raise invalid(
                f"{path} is the base model or a folder of a weights store; publish it without move",
                "FOLDER_IN_USE",
            )

    def remove(self) -> list[str]:
        """Removes the files that were taken, and the folder if it is then empty. Gives warnings."""
        try:
            for name in self._folder.opened:
                (self._folder.path / name).unlink(missing_ok=True)
        except OSError as error:
            return [f"The weights are published, but {error.filename} stays: {error.strerror}."]
        with contextlib.suppress(OSError):
            self._folder.path.rmdir()
        return []


def _copy(file: TensorFile, offset: int, start: int, block: Block) -> None:
    try:
        file.read_into(block.data, offset + start)
    except DamagedWeights as error:
        raise _changed(file) from error
    except OSError as error:
        raise broken(f"{file.name} cannot be read: {error.strerror}.") from error


def _read(values: Values, start: int, size: int) -> memoryview:
    values.copy(start, block := np.empty(size, np.uint8))
    return block.data


def _changed(file: TensorFile) -> RollpoolError:
    return broken(f"{file.name} changed while it was being read. Finish saving, then publish.")
