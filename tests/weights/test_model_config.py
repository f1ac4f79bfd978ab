import pytest

from rollpool.common.model_config import ConfigJson

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 8}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "llama"}, ("llama", 0, False, False)),
        ({"num_local_experts": 4, "layer_types": ["sliding_attention"]}, ("", 4, False, False)),
        ({"n_routed_experts": 64, "num_experts": None}, ("", 64, False, False)),
        ({"model_type": "gemma3_text", "vision_config": None}, ("gemma3", 0, False, False)),
        ({"text_config": HYBRID, "vision_config": {"depth": 1}}, ("", 8, True, True)),
    ],
)
def test_a_models_kind_is_read_through_its_wrapper(config, expected):
    model = ConfigJson(config)
    assert (model.model_type, model.experts, model.hybrid_attention, model.has_towers) == expected
