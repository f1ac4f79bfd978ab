"""The one place that reads a model's config.json, whichever version of transformers wrote it.

transformers may leave out a setting that has its architecture's default, so a count is 0 where the
config does not tell.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOWER_KEYS = ("vision_config", "audio_config")
# Kinds of layer that keep a state of fixed size for each sequence, in place of a KV cache.
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv", "hybrid")
_RECURRENT_KEYS = ("linear_conv_kernel_dim", "linear_attn_config", "mamba_d_state", "conv_kernel")

# Settings that change the output and no tensor's shape.
COMPARED_SETTINGS = (
    "model_type",
    "hidden_act",
    "hidden_activation",
    "num_attention_heads",
    "rms_norm_eps",
    "rope_theta",
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)


class ConfigJson:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.whole = config
        # A wrapper, such as a model with vision, keeps its language model's settings a level down.
        nested = config.get("text_config")
        self.text: Mapping[str, Any] = {**config, **nested} if isinstance(nested, dict) else config

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Raises OSError or ValueError if the folder has no valid config.json."""
        config = json.loads((folder / "config.json").read_bytes())
        if not isinstance(config, dict):
            raise ValueError(f"{folder / 'config.json'} must hold a JSON object.")
        return cls(config)

    def count(self, *keys: str) -> int:
        """The first of these settings of the language model that is a positive integer, or 0."""
        return _first_positive(self.text, *keys)

    @property
    def model_type(self) -> str:
        """The language model's kind, the same with its wrapper and without."""
        return str(self.text.get("model_type") or "").removesuffix("_text")

    @property
    def vocab_size(self) -> int:
        return self.count("vocab_size")

    @property
    def context_tokens(self) -> int:
        context = self.count(*_CONTEXT_KEYS)
        rope = self.text.get("rope_scaling") or self.text.get("rope_parameters")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
            original = _first_positive(rope, "original_max_position_embeddings") or context
            return max(context, int(original * float(rope.get("factor") or 1)))
        return context

    @property
    def tied(self) -> bool:
        """Whether the output head is the input embedding. A silent config counts as tied."""
        return bool(self.text.get("tie_word_embeddings", True))

    @property
    def experts(self) -> int:
        """The routed experts in each layer that has any; 0 for a dense model."""
        return self.count(*_EXPERT_KEYS)

    @property
    def hybrid_attention(self) -> bool:
        """Whether some layers are recurrent. Sliding windows do not count."""
        layers = self.text.get("layer_types") or self.text.get("layers_block_type") or ()
        recurrent = isinstance(layers, list) and any(kind in _RECURRENT_LAYERS for kind in layers)
        return recurrent or any(self.text.get(key) for key in _RECURRENT_KEYS)

    @property
    def has_towers(self) -> bool:
        """Whether the model has encoders for images or sound, which text prompts never reach."""
        return any(self.whole.get(key) for key in _TOWER_KEYS)

    @property
    def quantization(self) -> str:
        """How the saved weights are quantized, such as "fp8" or "awq"; "" if they are not."""
        settings = self.text.get("quantization_config")
        return str(settings.get("quant_method", "unknown")) if isinstance(settings, dict) else ""


def _first_positive(config: Mapping[str, Any], *keys: str) -> int:
    return next(
        (config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), 0
    )
