"""`rollpool doctor` fails with the cause and the way out, before any engine starts."""

import os
from dataclasses import replace

import pytest
from click.testing import CliRunner

from rollpool.cli import findings
from rollpool.cli.main import rollpool
from rollpool.common.model_config import ConfigJson
from tests.agent.rig import assignment
from tests.agent.test_sizing import CPU, DENSE_8B, DENSE_32B, H100, MOE_30B, config, launcher
from tests.support import vllm
from tests.support.models import micro_model

VLLM = findings.Installation("0.32.0", "13.0", ["Qwen3ForCausalLM"], has_headers=True)
SOUND = findings.Machine(VLLM, 13, 2**40, has_compiler=True, has_redis=True, fetches_redis=False)
DENSE_70B = config(80, 8192, 64, 8, intermediate_size=28672)


def failures(model=DENSE_8B, machine=SOUND, slots=H100, **fields):
    engine, wanted = launcher(slots), assignment("m", **fields)
    found = [
        *findings.of_machine(engine, machine),
        *findings.of_tuning("full", wanted, ConfigJson(model), engine, machine),
    ]
    return " ".join(each.text for each in found if each.verdict == "fail")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"model": DENSE_70B}, "raise gpus_per_replica"),
        ({"model": DENSE_32B, "max_context": 100_000}, "lower max_context"),
        ({"devices": [0, 1, 2]}, "this machine has 2"),
        ({"model": DENSE_8B | {"num_attention_heads": 9}, "devices": [0, 1]}, "must divide"),
        ({"machine": replace(SOUND, driver_cuda=12)}, "update the driver"),
        ({"machine": replace(SOUND, has_compiler=False)}, "install a C compiler"),
        ({"machine": replace(SOUND, memory_bytes=2**33), "colocated": True}, "a sleeping engine"),
        ({"slots": CPU}, "vLLM sees no GPU"),
        ({"model": MOE_30B, "slots": CPU, "lora": True}, "adapters of a model with experts"),
    ],
)
def test_what_would_fail_is_named(case, words):
    assert words in failures(**case)


def test_a_model_that_fits_has_no_failure():
    assert failures() == failures(DENSE_70B, devices=[0, 1]) == ""


def test_a_long_context_is_no_failure_where_sliding_windows_may_let_it_fit():
    sliding = DENSE_32B | {"sliding_window": 1024}
    assert failures(sliding, max_context=100_000) == ""
    assert failures(sliding | {"use_sliding_window": False}, max_context=100_000)


def doctor(*arguments, **env):
    env = {"CUDA_VISIBLE_DEVICES": "", **env}
    return CliRunner().invoke(rollpool, ["doctor", *map(str, arguments)], env=env)


def test_the_command_shows_the_engines_flags_and_exits_by_the_verdict():
    fine = doctor(micro_model(), "--engine", "local", "--max-lora-rank", 20)
    assert fine.exit_code == 0, fine.output
    assert "LlamaForCausalLM" in fine.output and "--max-lora-rank 32" in fine.output
    long = doctor(micro_model(), "--engine", "local", "--max-context", 10**6)
    assert long.exit_code == 1 and "above the model's 65,536" in long.output
    assert doctor(micro_model(), "--engine", "local", "--max-lora-rank", 513).exit_code == 2


@pytest.mark.vllm
def test_a_real_vllm_is_inspected_in_its_own_environment():
    result = doctor(micro_model(), PATH=f"{vllm.executable().parent}{os.pathsep}{os.defpath}")
    assert result.exit_code == 0, result.output
    assert "vLLM 0.32.0" in result.output and "no class for it" not in result.output
