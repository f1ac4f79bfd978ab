"""Gives engines only folders that load right: vLLM answers 200 to several that do not."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from rollpool.common.model_config import ConfigJson
from rollpool.common.weights import stored
from rollpool.common.weights.tensor_file import Tensor, TensorFile, TensorType, encode_header

HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
COPY_BLOCK_BYTES = 16 * 2**20
ERRORS = (OSError, ValueError, stored.DamagedWeights)


def find_model(model: str, revision: str) -> Path | None:
    """A model's own folder, or its folder in this node's Hub cache."""
    if os.path.isdir(model):  # noqa: PTH112 - unlike Path.is_dir this never raises
        return Path(model).absolute()
    from huggingface_hub import try_to_load_from_cache  # slow to import, and rarely needed

    try:
        config = try_to_load_from_cache(model, stored.MODEL_CONFIG, revision=revision or None)
    except ValueError:  # not a Hub name
        return None
    return Path(config).parent if isinstance(config, str) else None


def find_base(model: str, revision: str) -> Path | None:
    """The same, if all its safetensors files are there."""
    folder = find_model(model, revision)
    try:
        whole = folder and all((folder / name).is_file() for name in stored.shard_names(folder))
    except ERRORS:
        return None
    return folder if whole else None


def with_explicit_head(base: Path, scratch: Path) -> Path:
    """`base`, or a view of it in `scratch` if it leaves out an output head that is tied.

    On a CPU, vLLM keeps the previous head when it reloads a folder that has none. The store keeps
    revisions with their head for the same reason.
    """
    view = scratch / "base"
    if view.exists():
        return view
    with stored.tensor_files(base) as files:
        embeddings = [(f, t) for f in files for t in f.tensors if t.name.endswith(EMBEDDINGS)]
        if not embeddings or _has_head(files):
            return base
        file, embedding = embeddings[0]
        draft = _new_view(scratch / "base.draft", [base / stored.MODEL_CONFIG])
        index = _link_shards(draft, base, files)
        index |= _copy_tensors(
            draft / "tied-head.safetensors", file, {_head_of(embedding): embedding}
        )
    _write_index(draft, index)
    return draft.rename(view)


def as_model(model: str, revision: str, weights: str, scratch: Path) -> Path:
    """A folder to start an engine on: the base model with a stored revision's tensors.

    A head that the base ties is left out, because some of vLLM's classes have no place for one.
    """
    base = find_model(model, revision)
    if base is None:
        return Path(weights)
    if find_base(model, revision):
        with stored.tensor_files(base) as files:
            tied = not _has_head(files)
    else:  # the engine keeps the base's weights elsewhere, or in another format
        tied = ConfigJson.read(base).tied
    others = [path for path in base.iterdir() if not path.name.endswith(WEIGHT_SUFFIXES)]
    view = _new_view(scratch / "model", others)
    with stored.tensor_files(Path(weights)) as files:
        headed = [file for file in files if tied and _has_head([file])]
        index = _link_shards(view, Path(weights), [file for file in files if file not in headed])
        for file in headed:
            if rest := {t.name: t for t in file.tensors if not t.name.endswith(HEAD)}:
                index |= _copy_tensors(view / file.name, file, rest)
    _write_index(view, index)
    return view


def adapts_fused_experts(adapter: str) -> bool:
    config = json.loads(Path(adapter, stored.ADAPTER_CONFIG).read_bytes())
    return bool(config.get("target_parameters"))


def empty_adapter(scratch: Path) -> Path:
    """An adapter that changes nothing, in any model.

    vLLM wants at least one pair of matrices, and does not look for a module whose name has
    "base_layer" in it.
    """
    folder = scratch / "empty-adapter"
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (folder / stored.ADAPTER_CONFIG).write_text(json.dumps(config))
    tensors = {
        f"base_model.model.unused_base_layer.q_proj.lora_{side}.weight": TensorType("F32", (1, 1))
        for side in "AB"
    }
    (folder / stored.ADAPTER_WEIGHTS).write_bytes(encode_header(tensors) + bytes(8))
    return folder


def _has_head(files: Iterable[TensorFile]) -> bool:
    return any(tensor.name.endswith(HEAD) for file in files for tensor in file.tensors)


def _head_of(embedding: Tensor) -> str:
    """A wrapper that holds a whole language model has the head inside that."""
    wrapper, found, _ = embedding.name.rpartition(".model.")
    return f"{wrapper}.{HEAD}" if found else HEAD


def _new_view(folder: Path, paths: Iterable[Path]) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path in paths:
        (folder / path.name).symlink_to(path.resolve())
    return folder


def _link_shards(view: Path, source: Path, files: list[TensorFile]) -> dict[str, str]:
    for file in files:
        (view / file.name).symlink_to((source / file.name).resolve())
    return {tensor.name: file.name for file in files for tensor in file.tensors}


def _copy_tensors(path: Path, source: TensorFile, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    buffer = memoryview(bytearray(COPY_BLOCK_BYTES))
    with path.open("wb") as file:
        file.write(encode_header({name: tensor.type for name, tensor in tensors.items()}))
        for tensor in tensors.values():
            for start in range(0, tensor.type.size_bytes, COPY_BLOCK_BYTES):
                block = buffer[: tensor.type.size_bytes - start]
                source.read_into(block, tensor.offset + start)
                file.write(block)
    return dict.fromkeys(tensors, path.name)


def _write_index(view: Path, index: Mapping[str, str]) -> None:
    (view / stored.MODEL_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))
