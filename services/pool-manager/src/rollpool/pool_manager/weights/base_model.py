"""A base model is a local folder or one Hub commit, and no wait for the Hub is unbounded.

Resolving reads config.json. The rest is fetched when a publish needs it: tensor names and shapes,
and the shards with tensors that a checkpoint leaves out.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import grpc
import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

from rollpool.common.errors import RollpoolError
from rollpool.common.model_config import ConfigJson
from rollpool.common.routed_experts import row_bytes
from rollpool.common.threads import start_thread
from rollpool.common.weights.folder import Folder, Guard
from rollpool.common.weights.stored import MODEL_CONFIG, MODEL_INDEX, MODEL_WEIGHTS, shard_names
from rollpool.common.weights.tensor_file import TensorFile, TensorType
from rollpool.pool_manager.weights.tensor_names import HEAD, common_name, find_embedding

# A trainer is waiting in CreateJob, and config.json is one small file.
CONFIG_TIMEOUT_S = 10.0
# One small request for each shard.
HEADERS_TIMEOUT_S = 60.0
# For whole shards, even all of a large model's. The download goes on, so a retry gains from it.
DOWNLOAD_TIMEOUT_S = 3600.0
MAX_CACHED_MODELS = 16

_T = TypeVar("_T")


@dataclass(frozen=True)
class BaseModel:
    name: str
    commit: str  # "" for a folder
    vocab_size: int
    max_context: int  # 0 if the config has none
    tied: bool  # the output head is the input embedding
    routed_expert_bytes: int = 0  # for each token; 0 if it has no experts


@dataclass(frozen=True)
class Layout:
    """What a checkpoint is compared with."""

    config: Mapping[str, Any]
    tensors: Mapping[str, TensorType]
    shards: Mapping[str, str]  # the file of each tensor


def resolve_base_model(name: str, commit: str = "") -> BaseModel:
    """Pins `name` to `commit`, or to the Hub's newest (offline, the newest that is cached)."""
    try:
        is_folder = not commit and os.path.isdir(name)  # noqa: PTH112 - never raises
        path = Path(name) if is_folder else _fetch_config(name, commit)
        with Folder(path) as folder:
            config = folder.read_json(MODEL_CONFIG)
    except Exception as error:  # the Hub client's errors have no common base
        raise _not_found(name, _first_line(error)) from error

    model = ConfigJson(config)
    commit = "" if is_folder else path.name
    base = BaseModel(
        name, commit, model.vocab_size, model.context_tokens, model.tied, row_bytes(model)
    )
    return base if base.vocab_size else replace(base, vocab_size=_count_tokens(base, model))


def read_layout(base: BaseModel) -> Layout:
    with _blaming(base):
        return _hub_layout(base.name, base.commit) if base.commit else _layout(Path(base.name))


def settle_tie(base: BaseModel, layout: Layout) -> BaseModel:
    """A wrapper's config may leave the key out for either answer. A head in its files tells."""
    model = ConfigJson(layout.config)
    if "text_config" in model.whole and "tie_word_embeddings" not in model.text:
        return replace(base, tied=f"{HEAD}.weight" not in map(common_name, layout.tensors))
    return base


def read_small_file(base: BaseModel, name: str) -> Mapping[str, Any]:
    """A JSON file of the base model; empty if it has none."""
    with _blaming(base):
        path = _hub_file(base.name, base.commit, name) if base.commit else Path(base.name)
        if path is None:
            return {}
        with Folder(path) as folder:
            return folder.read_json(name) if folder.has(name) else {}


def fetch_small_files(base: BaseModel, names: Collection[str]) -> Path:
    """The cache's folder of a Hub model, with those of these files that the model has."""
    with _blaming(base):
        found = [_hub_file(base.name, base.commit, name) for name in names]
        return next(filter(None, found), None) or _fetch_config(base.name, base.commit)


@contextmanager
def open_tensors(
    base: BaseModel, layout: Layout, names: Collection[str], allowed: Guard | None
) -> Iterator[list[TensorFile]]:
    """The base model's files that hold these tensors. Of a Hub model only those are downloaded."""
    shards = sorted({layout.shards[name] for name in names})
    with ExitStack() as stack:
        files = []
        if shards:
            with _blaming(base):
                path = Path(base.name)
                if base.commit:
                    path = _within(
                        DOWNLOAD_TIMEOUT_S, lambda: _download(base.name, base.commit, shards)
                    )
                folder = stack.enter_context(Folder(path, None if base.commit else allowed))
                files = [folder.tensor_file(shard) for shard in shards]
        yield files


@contextmanager
def _blaming(base: BaseModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lasting = isinstance(error, RollpoolError)
        raise RollpoolError(
            grpc.StatusCode.FAILED_PRECONDITION if lasting else grpc.StatusCode.UNAVAILABLE,
            "BASE_MODEL_UNREADABLE",
            f"The files of the base model {base.name!r} cannot be read: {_first_line(error)}",
        ) from error


def _count_tokens(base: BaseModel, model: ConfigJson) -> int:
    """Gemma-3's configs leave vocab_size to transformers' default, but the embedding tells it."""
    cause = f"its {MODEL_CONFIG} has no vocab_size"
    try:
        tensors = read_layout(base).tensors
    except RollpoolError as error:
        raise _not_found(base.name, f"{cause}. {error.message}") from error
    if (embedding := find_embedding(tensors, model)) and tensors[embedding].shape:
        return tensors[embedding].shape[0]
    raise _not_found(base.name, f"{cause}, and it has no embedding of tokens.")


def _layout(path: Path) -> Layout:
    with Folder(path) as folder:
        files = {
            file.name: {each.name: each.type for each in file.tensors}
            for file in folder.model_files()
        }
        return _gather(folder.read_json(MODEL_CONFIG), files)


def _gather(config: Mapping[str, Any], files: Mapping[str, Mapping[str, TensorType]]) -> Layout:
    tensors = {name: each for held in files.values() for name, each in held.items()}
    return Layout(config, tensors, {name: file for file, held in files.items() for name in held})


@functools.lru_cache(4 * MAX_CACHED_MODELS)
def _hub_file(name: str, commit: str, file: str) -> Path | None:
    """The cache's folder for the commit, once it has the file."""
    try:
        return _within(HEADERS_TIMEOUT_S, lambda: _download(name, commit, [file]))
    except LocalEntryNotFoundError as error:
        # A mirror's plain 404 comes as this too. A Hub that was not reached may have the file.
        cause = error.__cause__
        absent = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
        if not (absent or huggingface_hub.constants.HF_HUB_OFFLINE):
            raise
    except EntryNotFoundError:
        pass
    return None


@functools.lru_cache(MAX_CACHED_MODELS)
def _hub_layout(name: str, commit: str) -> Layout:
    snapshot = _fetch_config(name, commit)
    with suppress(RollpoolError):  # the weights are not in the cache, or not all of them
        return _layout(snapshot)
    with suppress(Exception), Folder(snapshot) as folder:  # a mirror may refuse range requests
        files = _within(HEADERS_TIMEOUT_S, lambda: _fetch_headers(name, commit))
        return _gather(folder.read_json(MODEL_CONFIG), files)
    _within(DOWNLOAD_TIMEOUT_S, lambda: _download_weights(name, commit))
    return _layout(snapshot)


def _fetch_config(name: str, commit: str) -> Path:
    """Returns the cache's folder for the commit, which is named after it."""
    fetch = functools.partial(
        huggingface_hub.hf_hub_download, name, MODEL_CONFIG, revision=commit or None
    )
    try:
        return Path(_within(CONFIG_TIMEOUT_S, fetch)).parent
    except TimeoutError:
        cached = huggingface_hub.try_to_load_from_cache(name, MODEL_CONFIG, revision=commit or None)
        if not isinstance(cached, str):
            raise
        return Path(cached).parent


def _fetch_headers(name: str, commit: str) -> dict[str, dict[str, TensorType]]:
    files = huggingface_hub.HfApi().get_safetensors_metadata(name, revision=commit).files_metadata
    return {
        file: {key: TensorType(each.dtype, tuple(each.shape)) for key, each in held.tensors.items()}
        for file, held in files.items()
    }


def _download_weights(name: str, commit: str) -> None:
    shards = [MODEL_WEIGHTS]
    with suppress(EntryNotFoundError):
        shards = shard_names(_download(name, commit, [MODEL_INDEX]))
    _download(name, commit, shards)


def _download(name: str, commit: str, files: Collection[str]) -> Path:
    """Returns the cache's folder for the commit."""
    paths = [huggingface_hub.hf_hub_download(name, file, revision=commit) for file in files]
    return Path(paths[0]).parent


def _within(timeout_s: float, call: Callable[[], _T]) -> _T:
    """The Hub client retries, and the environment overrides its timeouts, so it gets a thread."""
    future = start_thread(call)
    if not wait([future], timeout_s).done:
        raise TimeoutError(f"the Hub did not answer within {timeout_s:g} s.")
    return future.result()


def _first_line(error: Exception) -> str:
    return (getattr(error, "message", None) or str(error)).strip().partition("\n")[0]


def _not_found(name: str, cause: str) -> RollpoolError:
    return RollpoolError(
        grpc.StatusCode.NOT_FOUND,
        "MODEL_NOT_FOUND",
        f"The base model {name!r} is neither a model folder on the pool-manager's machine nor a "
        f"Hub model that it can read (a private or gated one needs HF_TOKEN there): {cause}",
    )
