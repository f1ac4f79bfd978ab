"""An engine's flags suit the model and the devices. The sizes are those of the public configs."""

import itertools
import os

import pytest

from rollpool.agent.core.sizing import GIB, footprint
from rollpool.agent.devices import Slot
from rollpool.agent.vllm.launch import Launcher
from rollpool.common.model_config import ConfigJson
from rollpool.v1.resources_pb2 import Device
from tests.agent.rig import assignment


def config(layers, hidden, heads, kv_heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads, "vocab_size": 151936, "tie_word_embeddings": False}
    return sizes | {"head_dim": 128} | more


DENSE_8B = config(36, 4096, 32, 8, intermediate_size=12288)
DENSE_32B = config(64, 5120, 64, 8, intermediate_size=25600)
MOE_30B = config(48, 2048, 32, 4, num_experts=128, moe_intermediate_size=768)
HYBRID_27B = {
    "vision_config": {"depth": 27},
    "text_config": config(
        *(64, 5120, 24, 4),
        head_dim=256,
        intermediate_size=17408,
        layer_types=[*["linear_attention"] * 3, "full_attention"] * 16,
        linear_num_value_heads=48,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
}
H100 = [Slot(Device(index=i, product="H100", memory_bytes=80 * GIB), str(i), i) for i in range(2)]
CPU = [Slot(Device(index=0, product="cpu"))]


def launcher(slots=H100, *engine_args):
    return Launcher("vllm", ["/env/bin/vllm", "serve"], slots, engine_args, "n1", None)


def flags(model, *engine_args, **fields):
    argv = launcher(H100, *engine_args).argv(assignment("m", **fields), 1, ConfigJson(model))
    return dict(itertools.pairwise(argv))


@pytest.mark.parametrize(("model", "billions"), [(DENSE_8B, 8.2), (MOE_30B, 30.5)])
def test_the_weights_are_estimated_within_two_percent(model, billions):
    assert footprint(ConfigJson(model)).weights_bytes == pytest.approx(2e9 * billions, rel=0.02)


def test_a_dense_model_that_fits_well_keeps_eight_adapter_slots():
    given = flags(DENSE_8B, lora=True)
    assert [
        given[f"--max-{each}"] for each in ("loras", "cpu-loras", "lora-rank", "model-len")
    ] == [*("8", "32", "16", "-1")]
    assert "--gpu-memory-utilization" not in given


def test_experts_get_twice_the_rank_and_as_many_slots_as_fit():
    assert 8 * 16 * footprint(ConfigJson(MOE_30B)).rank_bytes == pytest.approx(12 * GIB, rel=0.1)
    one, two = (flags(MOE_30B, lora=True, devices=devices) for devices in ([0], [0, 1]))
    assert (one["--max-lora-rank"], one["--max-loras"], two["--max-loras"]) == ("32", "1", "5")
    assert "--enable-mixed-moe-lora-format" in one


def test_a_hybrid_model_gets_no_more_sequences_than_it_has_states_for():
    given = flags(HYBRID_27B)
    state_bytes = 64 * 48 * 128 * 128 * 4
    assert 16 < int(given["--max-num-seqs"]) < (0.92 * 80 * GIB - 2 * 25e9) / state_bytes
    assert "--language-model-only" in given


def test_a_colocated_engine_takes_a_share_that_holds_its_weights_unless_the_operator_chose():
    share = "--gpu-memory-utilization"
    assert flags(DENSE_8B, colocated=True)[share] == flags({}, colocated=True)[share] == "0.4"
    assert flags(DENSE_32B, colocated=True)[share] == "0.85"
    assert flags(DENSE_8B, share, "0.6", colocated=True)[share] == "0.6"


def test_an_estimate_gives_way_to_the_operators_own_sizes():
    assert int(flags(DENSE_32B)["--max-num-seqs"]) < 100
    for given in (["--quantization", "fp8_per_tensor"], ["--max_num_batched_tokens=32"]):
        assert "--max-num-seqs" not in flags(DENSE_32B, *given)
    assert "--max-num-seqs" in flags(HYBRID_27B, "--quantization", "fp8_per_tensor")
    sizes = {"--max-model-len", "--max-num-seqs", "--gpu-memory-utilization"}
    assert sizes <= flags(DENSE_32B, colocated=True).keys()
    assert not sizes & flags(DENSE_32B, "--config", "theirs.yaml", colocated=True).keys()


def test_threads_are_limited_on_cpu_slots_only_and_vllm_finds_its_own_programs():
    on_gpu, on_cpu = (launcher(s).env(assignment("m"), {"PATH": "/bin"}) for s in (H100, CPU))
    assert "OMP_NUM_THREADS" not in on_gpu and int(on_cpu["OMP_NUM_THREADS"]) >= 1
    assert on_gpu["PATH"].split(os.pathsep) == ["/env/bin", "/bin"]


def test_prefill_is_not_chunked_on_a_cpu_where_that_kills_vllm():
    def argv(slots, *engine_args):
        return launcher(slots, *engine_args).argv(assignment("m"), 1, ConfigJson(HYBRID_27B))

    whole = {"--no-enable-chunked-prefill", "--no-enable-prefix-caching"}
    assert whole <= set(argv(CPU, "--enforce-eager"))
    assert not whole & {*argv(H100, "--enforce-eager"), *argv(CPU)}


def test_adapters_on_experts_are_refused_where_they_would_kill_vllm():
    wanted, model = assignment("m", lora=True), ConfigJson(MOE_30B)
    assert "--engine local" in launcher(CPU).refusal_of(wanted, model)
    assert not launcher(H100).refusal_of(wanted, model)
