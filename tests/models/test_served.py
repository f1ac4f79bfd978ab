"""Through a real stack, each family samples from the very weights that were published.

A case runs on real vLLM wherever its CPU build can, and else on `local`.
"""

import contextlib

import numpy as np
import pytest

from rollpool.common.model_config import ConfigJson
from tests.models import families
from tests.support.stack import start_stack

pytestmark = pytest.mark.timeout(1800)

# Longer than the CPU back end's cache block, and than a sliding window.
PROMPT = [1, *(4 + (7 * i) % 500 for i in range(150))]
WAIT_S = 900
# Median gaps in logprob. In bf16 a router may choose another expert for the odd token.
SAME = {"float32": 1e-3, "bfloat16": 0.05}
DIFFERENT = 0.2

WITH_EXPERTS = {"qwen3-moe", "qwen3.5-moe", "gpt-oss", "glm-4.5", "deepseek-v3"}
# vLLM's CPU build reloads experts wrongly, and its Gemma-2 has no place for an explicit head.
RESTARTED = {*WITH_EXPERTS, "gemma-2"}
ON_LOCAL = {(name, "lora") for name in WITH_EXPERTS}
IN_CI = {
    ("llama-3", "lora"),
    ("gemma-3-vision", "full"),
    ("qwen3-moe", "full"),
    ("qwen3-moe", "lora"),
}

FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EVERY_LAYER = {"whole": True, "target_modules": "all-linear", "exclude_modules": ["kv_b_proj"]}
PATTERNS = {"rank_pattern": {"o_proj": 8}, "alpha_pattern": {r"0\..*proj": 3}, "use_rslora": True}
VOCABULARY = [{"target_modules": ["q_proj", "lm_head"]}, {"target_modules": ["embed_tokens"]}]
ON_EXPERTS = [
    {"target_modules": ["q_proj"], "target_parameters": each}
    for each in (FUSED, FUSED[:1], FUSED[1:])
]
# Every family is given the usual seven modules, every linear layer, and patterns. Some get more.
MORE_ADAPTERS = {
    "llama-3": VOCABULARY,
    "qwen3": VOCABULARY,
    "qwen3.5": VOCABULARY,
    "qwen3-moe": VOCABULARY + ON_EXPERTS,
    "qwen3.5-moe": ON_EXPERTS,
    "gpt-oss": ON_EXPERTS,
}


def cases(tuning):
    for name in families.FAMILIES:
        marks = [pytest.mark.slow if (name, tuning) in ON_LOCAL else pytest.mark.vllm]
        marks += [] if (name, tuning) in IN_CI else [pytest.mark.matrix]
        yield pytest.param(name, marks=marks)


@contextlib.contextmanager
def serving(name, tuning, folder):
    """A job on the family's base model, and the gap within which its samples are right."""
    model = families.base(name)
    config, engine = ConfigJson.read(model), "local" if (name, tuning) in ON_LOCAL else "vllm"
    # vLLM's CPU kernels for experts and for linear attention take no float32.
    narrow = engine == "vllm" and (config.experts or config.hybrid_attention)
    dtype = "bfloat16" if narrow else "float32"
    with start_stack(folder, engine=engine, engine_args=["--dtype", dtype], devices=1) as stack:
        job = stack.client().create_job("job", base_model=model, tuning=tuning, max_context=256)
        job.wait_ready(timeout=WAIT_S)
        yield job, SAME[dtype]


def gaps(job, revision, *models):
    """The median gap in logprob between the revision's samples and each model."""
    options = {"n": 2, "max_tokens": 24, "ignore_eos": True, "seed": 0}
    sequences = job.sample(PROMPT, revision=revision, **options).result(WAIT_S).sequences
    assert [span.revision for each in sequences for span in each.spans] == [revision] * 2
    return [
        np.median(
            [
                abs(each.logprobs - families.logprobs(model, PROMPT, each.token_ids.tolist()))
                for each in sequences
            ]
        )
        for model in models
    ]


@pytest.mark.parametrize("name", list(cases("full")))
def test_full_weights_are_served_as_trained(name, tmp_path):
    with serving(name, "full", tmp_path) as (job, same):
        previous = families.trained(name, 0)
        assert gaps(job, "base", previous)[0] < same
        for step, saving in enumerate([{}, {"whole": True, "state_dict": True}], 1):
            job.publish(f"step-{step}", families.checkpoint(name, step, **saving))
            model = families.trained(name, step)
            right, stale = gaps(job, f"step-{step}", model, previous)
            print(f"{name} step-{step}: gap {right:.1e}, and {stale:.2f} to the weights before")
            assert right < same and stale > DIFFERENT
            previous = model
        reason = job.pool().replicas[0].restart_reason
        print(f"{name} restarts: {reason or 'no'}")
        assert bool(reason) == (name in RESTARTED)


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, and ours, on saving an embedding
@pytest.mark.parametrize("name", list(cases("lora")))
def test_adapters_are_served_as_trained(name, tmp_path):
    with serving(name, "lora", tmp_path) as (job, same):
        previous, found = families.trained(name, 0), []
        for step, lora in enumerate([{}, EVERY_LAYER, PATTERNS, *MORE_ADAPTERS.get(name, ())], 1):
            job.publish(f"step-{step}", families.adapter(name, step, **lora))
            model = families.trained(name, step, adapter=True, **lora)
            right, stale = gaps(job, f"step-{step}", model, previous)
            print(f"{name} {lora}: gap {right:.1e}, and {stale:.2f} to the weights before")
            found.append((lora, right, stale))
            previous = model
        assert [each for each in found if not (each[1] < same and each[2] > DIFFERENT)] == []
