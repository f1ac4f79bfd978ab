"""Compares how two configs treat positions, whichever version of transformers wrote them.

Saving a model rewrites these keys and fills in defaults, so only their meaning is compared.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from rollpool.common.model_config import ConfigJson

Config = Mapping[str, Any]

# What shapes a scaled RoPE, each with the value that its absence means.
_SCALING = {
    "factor": None,
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "mscale": None,
    "mscale_all_dim": None,
    "low_freq_factor": None,
    "high_freq_factor": None,
    "short_factor": None,
    "long_factor": None,
}
_SCALED_BY_DEFAULT = ("apertus", "cwm", "gemma4", "gpt_oss", "ministral3")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def differences(config: Config, base: Config) -> Iterator[tuple[str, object, object]]:
    """Each setting that differs, with the checkpoint's value and the base model's."""
    config, base = ConfigJson(config).text, ConfigJson(base).text
    has_rope = config.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}
    ours, theirs = _scaling(config) if has_rope else {}, _scaling(base)
    for key, value in ours.items():
        if key in theirs and value != theirs[key]:
            yield f"rope_scaling's {key}", value, theirs[key]
    windows = _window(config, base), _window(base, config)
    if None not in windows and windows[0] != windows[1]:
        yield "sliding_window", windows[0] or None, windows[1] or None


def _scaling(config: Config) -> dict[str, object]:
    """It leaves out what the config does not tell."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not rope and str(config.get("model_type")).startswith(_SCALED_BY_DEFAULT):
        return {}
    if isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values()):
        rope = rope.get("full_attention")  # one for each kind of layer; only this kind is scaled
        if isinstance(rope, dict) and rope.get("rope_type") == "default":
            rope = {**rope, "rope_type": None}  # transformers writes it beside an older "type"
    if not isinstance(rope, dict):
        return {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind in ("default", "mrope"):
        return {"rope_type": "default"}
    scaling = {"rope_type": "longrope" if "long_factor" in rope else kind}  # once "su" or "yarn"
    scaling |= {
        key: absent if rope.get(key) is None else rope[key] for key, absent in _SCALING.items()
    }
    if length := config.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH):
        scaling[_ORIGINAL_LENGTH] = length
    return scaling


def _window(config: Config, other: Config) -> object:
    """0 for no window, and None where it depends on the architecture's default."""
    if not config.get("use_sliding_window", other.get("use_sliding_window", True)):
        return 0
    # With bidirectional attention, transformers halves the window at each load.
    if "sliding_window" not in config or config.get("use_bidirectional_attention") in (True, "all"):
        return None
    return config["sliding_window"] or 0
