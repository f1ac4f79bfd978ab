"""Gives engines only folders that load right: vLLM answers 200 to several that do not."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
COPY_BLOCK_BYTES = 16 * 2**20


def missing_file(path: str, *, adapter: bool) -> str:
    """A file of a stored folder that this node does not see yet, or ""."""
    folder = Path(path)
    names = ["adapter_config.json", "adapter_model.safetensors"]
    if not adapter:
        names = ["config.json", *_shard_names(folder)]
    # Unlike Path.is_file this never raises.
    absent = (name for name in names if not os.path.isfile(folder / name))  # noqa: PTH113
    return next((str(folder / name) for name in absent), "")


def find_base(model: str, revision: str) -> Path | None:
    """The base model's safetensors on this node, in its own folder or in the Hub's cache."""
    folder = Path(model)
    if not os.path.isdir(model):  # noqa: PTH112
        from huggingface_hub import try_to_load_from_cache  # slow to import, and rarely needed

        try:
            config = try_to_load_from_cache(model, "config.json", revision=revision or None)
        except ValueError:  # not a Hub name
            return None
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
    return None if missing_file(str(folder), adapter=False) else folder.absolute()


def with_explicit_head(base: Path, scratch: Path) -> Path:
    """`base`, or a view of it in `scratch` if it leaves out an output head that is tied.

    On a CPU, vLLM keeps the previous head when it reloads a folder that has none.
    """
    view = scratch / "base"
    if view.exists():
        return view
    shards = [base / name for name in _shard_names(base)]
    tensors = {
        name: (shard, start, entry)
        for shard in shards
        for start, header in [_header(shard)]
        for name, entry in header.items()
    }
    embedding = next((name for name in tensors if name.endswith(EMBEDDINGS)), None)
    if embedding is None or any(name.endswith(HEAD) for name in tensors):
        return base

    draft = scratch / "base.draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    for file in (base / "config.json", *shards):
        (draft / file.name).symlink_to(file.resolve())
    head_file = "tied-head.safetensors"
    _write_head(draft / head_file, *tensors[embedding])
    names = {name: shard.name for name, (shard, _, _) in tensors.items()}
    (draft / INDEX).write_text(json.dumps({"weight_map": names | {HEAD: head_file}}))
    return draft.rename(view)


def empty_adapter(scratch: Path) -> Path:
    """An adapter that changes nothing, in any model.

    vLLM wants at least one pair of matrices, and does not look for a module whose name has
    "base_layer" in it.
    """
    folder = scratch / "empty-adapter"
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        f"base_model.model.unused_base_layer.q_proj.lora_{side}.weight": {
            "dtype": "F32",
            "shape": [1, 1],
            "data_offsets": offsets,
        }
        for side, offsets in (("A", [0, 4]), ("B", [4, 8]))
    }
    (folder / "adapter_model.safetensors").write_bytes(_encode_header(tensors) + bytes(8))
    return folder


def _encode_header(tensors: dict[str, Any]) -> bytes:
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def _shard_names(folder: Path) -> list[str]:
    try:
        return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (OSError, ValueError, LookupError, TypeError):
        return ["model.safetensors"]


def _header(shard: Path) -> tuple[int, dict[str, Any]]:
    """Where a safetensors file's data starts, and its tensors."""
    with shard.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(size, shard.stat().st_size)))
    header.pop("__metadata__", None)
    return 8 + size, header


def _write_head(target: Path, shard: Path, data_start: int, embedding: dict[str, Any]) -> None:
    begin, end = embedding["data_offsets"]
    with shard.open("rb") as source, target.open("wb") as file:
        file.write(_encode_header({HEAD: embedding | {"data_offsets": [0, end - begin]}}))
        source.seek(data_start + begin)
        for offset in range(begin, end, COPY_BLOCK_BYTES):
            file.write(source.read(min(COPY_BLOCK_BYTES, end - offset)))
