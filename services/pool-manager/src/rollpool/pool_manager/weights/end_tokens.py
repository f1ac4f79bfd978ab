"""A checkpoint passes only if engines stop at every token that it calls its EOS.

Engines take those from the base model alone: its tokenizer's `eos_token`, and `eos_token_id` in its
generation_config.json or, without that file, its config.json.
"""

from collections.abc import Callable, Mapping
from typing import Any

from rollpool.common.model_config import ConfigJson
from rollpool.common.weights.folder import GENERATION_CONFIG, TOKENIZER_CONFIG
from rollpool.common.weights.refusal import broken
from rollpool.common.weights.stored import MODEL_CONFIG

TOKENIZER = "tokenizer.json"

# Gives a JSON file of a model by its name, and an empty mapping if it has none.
Read = Callable[[str], Mapping[str, Any]]


def check_end_tokens(checkpoint: Read, base: Read, base_config: Mapping[str, Any]) -> None:
    """It reads a file only when those before leave a doubt, since tokenizers are large."""
    in_config = _config_ids(base_config)

    def unheeded(ids: set[int]) -> set[int]:
        if ids:
            generation = base(GENERATION_CONFIG)
            ids = ids - (_ids(generation) if generation else in_config)
        return ids and ids - {_token_id(_eos_token(base), base)}

    # Saving repeats the base's config.json, and where that names no EOS it writes a default.
    if in_config and (ids := unheeded(_config_ids(checkpoint(MODEL_CONFIG)) - in_config)):
        raise _runs_past(f"the token {min(ids)}", MODEL_CONFIG)
    if ids := unheeded(_ids(checkpoint(GENERATION_CONFIG))):
        raise _runs_past(f"the token {min(ids)}", GENERATION_CONFIG)
    token = _eos_token(checkpoint)
    if token and (usual := _eos_token(base)) and token != usual:
        token_id = _token_id(token, base)
        if token_id is None or unheeded({token_id}):
            raise _runs_past(repr(token), TOKENIZER_CONFIG)


def _config_ids(config: Mapping[str, Any]) -> set[int]:
    return _ids(config) | _ids(ConfigJson(config).text)


def _ids(config: Mapping[str, Any]) -> set[int]:
    ids = config.get("eos_token_id")
    return {each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int}


def _eos_token(read: Read) -> str:
    token = read(TOKENIZER_CONFIG).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _token_id(token: str, base: Read) -> int | None:
    listed = base(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
    ids = {each["content"]: int(key) for key, each in listed.items()}
    if token and token not in ids:
        ids = {each["content"]: each["id"] for each in base(TOKENIZER).get("added_tokens", ())}
    return ids.get(token)


def _runs_past(token: str, file: str) -> Exception:
    return broken(
        f"The checkpoint's {file} names {token} as EOS, but engines stop only at the base model's, "
        f"so samples would run past it. Create the job on a copy of the base model whose "
        f"{GENERATION_CONFIG} lists it in eos_token_id, or take it out of the checkpoint's files "
        "and sample with stop_token_ids."
    )
