"""The one place that knows how Hugging Face checkpoints name their tensors.

One tensor has several names: its makers' on the Hub, the one in the class that has the towers, and
the one in the text class. They are compared by their common name, which is the text class's.
"""

import re
from collections.abc import Collection, Iterable

from rollpool.common.model_config import ConfigJson
from rollpool.common.weights.refusal import broken

HEAD = "lm_head"
EMBEDDING_MODULES = ("embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embeddings")
# Constants that older releases of transformers saved, and that engines compute for themselves.
BUFFER_SUFFIXES = (".rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")
# Encoders of images and sound with their projections, and heads for speculative decoding.
SPARE_MODULES = (
    "visual",
    "vision_tower",
    "vision_model",
    "audio_tower",
    "multi_modal_projector",
    "embed_vision",
    "embed_audio",
    "mtp",
)
# Each is applied in turn, to the start of a name.
COMMON_PREFIXES = (
    ("model.language_model.", "model."),
    ("language_model.", ""),
    *((f"model.{module}.", f"{module}.") for module in SPARE_MODULES),
    ("vision_tower.vision_model.", "vision_tower."),
)

_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def common_name(name: str) -> str:
    name = _plain(name)
    for prefix, common in COMMON_PREFIXES:
        if name.startswith(prefix):
            name = common + name.removeprefix(prefix)
    return name


def by_common_name(names: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (other := found.setdefault(common_name(name), name)) != name:
            raise broken(f"{other!r} and {name!r} are two names for one tensor. Save it once.")
    return found


def stored_name(published: str, in_base: str) -> str:
    """The base model's name, which engines know. They know both forms of a GPT-2 name."""
    return published if _plain(published) == _plain(in_base) else in_base


def is_spare(common: str, config: ConfigJson) -> bool:
    """Whether sampling from text never computes with it, so that a trainer may leave it out."""
    # DeepSeek and GLM keep their speculative head as a layer after the last.
    layer, layers = _LAYER.match(common), config.count("num_hidden_layers")
    return common.partition(".")[0] in SPARE_MODULES or bool(layer and 0 < layers <= int(layer[1]))


def is_buffer(name: str) -> bool:
    return name.endswith(BUFFER_SUFFIXES)


def is_embedding(name: str) -> bool:
    return f".{name}".endswith(tuple(f".{module}.weight" for module in EMBEDDING_MODULES))


def find_embedding(names: Iterable[str], config: ConfigJson) -> str | None:
    """The name of the language model's input embedding."""
    embeddings = sorted(filter(is_embedding, names))
    return next((name for name in embeddings if not is_spare(common_name(name), config)), None)


def head_name(embedding: str) -> str:
    """The name of the output head that belongs with this embedding."""
    outer, nested, _ = embedding.partition(".model.")
    return f"{outer}.{HEAD}.weight" if nested else f"{HEAD}.weight"


def prefix_hint(unknown: Collection[str], known: Collection[str]) -> str:
    """Names the part that a wrapper (DDP, FSDP, torch.compile) added, if that is the cause."""
    parts = min(unknown).split(".")[:32]
    for length in range(1, len(parts)):
        for start in range(len(parts) - length):
            if common_name(".".join(parts[:start] + parts[start + length :])) in known:
                extra = ".".join(parts[start : start + length])
                return f" It would match without '{extra}.': unwrap the model before saving."
    return ""


def _plain(name: str) -> str:
    """GPT-2 and BLOOM are published without the prefix that transformers saves them with."""
    return name.removeprefix("transformer.")
