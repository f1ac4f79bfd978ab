"""RoPE scaling and sliding windows are compared by meaning, not by spelling."""

import copy
import json

import pytest

from rollpool.pool_manager.weights.positions import differences

YARN = {"type": "yarn", "factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 8.0}
QWEN = {"rope_theta": 1e6, "sliding_window": 32768, "use_sliding_window": False}
LONG = {"type": "su", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    ("base", "saved", "key"),
    [
        (QWEN, QWEN | {"rope_scaling": None, "sliding_window": None}, None),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"rope_type": "yarn"}}, None),
        ({"rope_parameters": LINEAR | {"rope_theta": 1e4}}, {"rope_scaling": LINEAR}, None),
        (QWEN, QWEN | {"rope_scaling": YARN}, "rope_type"),
        (QWEN | {"rope_scaling": YARN}, {"rope_parameters": {"rope_theta": 1e6}}, "rope_type"),
        ({"rope_scaling": YARN}, {"rope_parameters": YARN | {"factor": 2}}, "factor"),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast"),
        (QWEN, {"text_config": {"rope_parameters": {"full_attention": LINEAR}}}, "rope_type"),
        (QWEN, QWEN | {"use_sliding_window": True}, "sliding_window"),
        ({"sliding_window": 4096}, {"sliding_window": None}, "sliding_window"),
        ({"sliding_window": 4096}, {"sliding_window": 8}, "sliding_window"),
    ],
)
def test_only_a_real_difference_counts(base, saved, key):
    first = next(differences(saved, base), None)
    assert (first and first[0].split()[-1]) == key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "base"),
    [
        ("qwen2", QWEN),
        ("qwen2", {"sliding_window": 32768}),
        ("qwen2_moe", QWEN),
        ("qwen3", QWEN | {"rope_scaling": YARN}),
        ("qwen2_vl", QWEN | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}),
        ("llama", {"rope_scaling": None}),
        ("mistral", {}),
        ("gpt_oss", {}),
        ("mistral", {"sliding_window": None}),
        ("gemma3_text", {"rope_scaling": LINEAR, "sliding_window": 1024}),
        ("gemma3", {"text_config": {"rope_scaling": LINEAR, "sliding_window": 1024}}),
        ("olmo3", {"rope_scaling": YARN}),
        ("phi3", {"rope_scaling": LONG | {"original_max_position_embeddings": 4096}}),
    ],
)
def test_what_transformers_saves_unchanged_is_no_difference(kind, base):
    transformers = pytest.importorskip("transformers")
    loaded = transformers.AutoConfig.for_model(kind, **copy.deepcopy(base))
    assert not list(differences(json.loads(loaded.to_json_string()), base | {"model_type": kind}))
