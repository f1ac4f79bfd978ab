"""What the server must know of a model, read from its folder without loading it."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from rollpool.common import routed_experts
from rollpool.common.model_config import ConfigJson
from rollpool.engine.settings import LONGEST_THAT_FITS


@dataclass(frozen=True)
class Model:
    """The defaults stand for a model with no folder, which only `sim` can serve."""

    vocab_size: int = 151_936
    # The first is the tokenizer's own. Ending on another names it as the stop reason.
    eos_ids: tuple[int, ...] = (2,)
    context_tokens: int = 40_960
    experts: int = 0
    routed_row: np.dtype[Any] | None = None  # a token's routed experts, if it has any

    @classmethod
    def read(cls, folder: Path, config: ConfigJson, tokenizer_eos: int | None) -> Self:
        """As in vLLM, the config's own EOS counts only if there is no generation config."""
        if (generation := folder / "generation_config.json").exists():
            named = _eos_ids(json.loads(generation.read_bytes()).get("eos_token_id"))
        else:
            named = _eos_ids(config.whole.get("eos_token_id"))
            named = named or _eos_ids(config.text.get("eos_token_id"))
        return cls(
            config.vocab_size or cls.vocab_size,
            tuple(dict.fromkeys(_eos_ids(tokenizer_eos) + named)),
            config.context_tokens or cls.context_tokens,
            config.experts,
            routed_experts.row_type(config),
        )

    def check_experts(self) -> np.dtype[Any]:
        if self.routed_row is None:
            raise ValueError(f"{routed_experts.FLAG} only supports MoE models.")
        return self.routed_row

    def with_context(self, tokens: int | None, kv_tokens: int) -> Self:
        if tokens == LONGEST_THAT_FITS:
            tokens = min(self.context_tokens, kv_tokens)
        return replace(self, context_tokens=tokens or self.context_tokens)


class _Tokenizer(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []


def read_tokenizer_eos(folder: Path) -> int | None:
    """For `sim`, which has no transformers. None if the folder's files do not tell."""
    try:
        eos = json.loads((folder / "tokenizer_config.json").read_bytes()).get("eos_token")
        tokenizer = msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_Tokenizer)
    except FileNotFoundError:
        return None
    text = eos.get("content") if isinstance(eos, dict) else eos
    return next((token["id"] for token in tokenizer.added_tokens if token["content"] == text), None)


def _eos_ids(ids: Any) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
