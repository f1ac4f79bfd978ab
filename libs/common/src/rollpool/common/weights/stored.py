"""Reads a folder of the weights store, or a base model's, and proves that a stored one is whole."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rollpool.common.weights.hashing import hash_tensors, weights_digest
from rollpool.common.weights.tensor_file import DamagedWeights as DamagedWeights
from rollpool.common.weights.tensor_file import TensorFile, read_tensor_file

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_CONFIG = "config.json"
MODEL_WEIGHTS = "model.safetensors"
MODEL_INDEX = "model.safetensors.index.json"
# The file at the top of a store, which holds the version of its format.
STORE_MARK = "FORMAT"
BUCKET_SCHEME = "s3://"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class OpenWeights:
    """A stored folder's config and tensors, however they are sharded."""

    def __init__(self, folder: Path, files: list[TensorFile]) -> None:
        self.files = files
        self.config_name = ADAPTER_CONFIG if _is_adapter(folder) else MODEL_CONFIG
        self.config = _read_json(folder / self.config_name)
        self._places = {tensor.name: (file, tensor) for file in files for tensor in file.tensors}
        self.types = {name: tensor.type for name, (_, tensor) in self._places.items()}
        if index := _read_index(folder):
            held = sorted((tensor.name, file.name) for file in files for tensor in file.tensors)
            if held != sorted(index.items()):
                raise DamagedWeights(f"{MODEL_INDEX} does not list what the shards hold.")

    def fill(self, name: str, start: int, buffer: memoryview) -> None:
        file, tensor = self._places[name]
        file.read_into(buffer, tensor.offset + start)


@contextmanager
def open_weights(folder: Path) -> Iterator[OpenWeights]:
    """Raises DamagedWeights if it cannot be opened. What the block raises is left as it is."""
    with ExitStack() as stack:
        with _blaming(folder):
            weights = OpenWeights(folder, _open_files(folder, stack))
        yield weights


def verify(folder: Path, digest: str) -> None:
    """Reads every byte of a stored folder, and raises DamagedWeights unless they give `digest`."""
    with tensor_files(folder) as files:
        weights = OpenWeights(folder, files)
        hashes = hash_tensors(weights.types, weights.fill)
        check_digest(weights_digest(weights.config, weights.types, hashes), digest)


def check_digest(found: str, digest: str) -> None:
    if found != digest:
        raise DamagedWeights(
            f"Its files were altered: they give the digest {found[:12]}, not {digest[:12]}."
        )


@contextmanager
def tensor_files(folder: Path) -> Iterator[list[TensorFile]]:
    """Opens the safetensors files of an adapter or a model.

    A failure to read, here or in the block, raises DamagedWeights with the folder's name.
    """
    with ExitStack() as stack, _blaming(folder):
        yield _open_files(folder, stack)


def _open_files(folder: Path, stack: ExitStack) -> list[TensorFile]:
    names = [ADAPTER_WEIGHTS] if _is_adapter(folder) else shard_names(folder)
    opened = {name: stack.enter_context((folder / name).open("rb")) for name in names}
    return [read_tensor_file(name, file.fileno()) for name, file in opened.items()]


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedWeights(f"{error.filename} is missing.") from error
    except (OSError, DamagedWeights) as error:
        raise DamagedWeights(f"{folder} is damaged: {error}") from error


def shard_names(folder: Path) -> list[str]:
    """The safetensors files that a model's folder should hold."""
    return sorted(set(_read_index(folder).values())) or [MODEL_WEIGHTS]


def _is_adapter(folder: Path) -> bool:
    has_adapter = (folder / ADAPTER_CONFIG).exists() or (folder / ADAPTER_WEIGHTS).exists()
    return has_adapter and not (folder / MODEL_CONFIG).exists()


def _read_index(folder: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode((folder / MODEL_INDEX).read_bytes(), type=_Index).weight_map
    except FileNotFoundError:
        return {}
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DamagedWeights(f"{MODEL_INDEX} is not valid: {error}.") from error


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedWeights(f"{path.name} is not valid JSON: {error}.") from error
