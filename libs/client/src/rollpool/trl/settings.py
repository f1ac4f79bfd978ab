"""Reads a `GRPOTrainer`: what affects its weights or its samples is honoured or refused by name."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import nn

from rollpool.client.options import JobOptions, SampleOptions
from rollpool.client.results import LogprobsMode
from rollpool.client.steps import reshaping
from rollpool.common.errors import invalid
from rollpool.common.model_config import COMPARED_SETTINGS

# The adapter uses private parts of the trainer, which change between minor versions.
TRL_VERSION = "1.20"

_OWN_OPTIONS = {"n", "revision", "follow_latest", "request_id"}
_OPTIONS = SampleOptions.__optional_keys__ - _OWN_OPTIONS
# transformers' names in `generation_kwargs`. vLLM's are Rollpool's own, but for its constraints.
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_TRUE_ANYWAY = {"do_sample": True, "num_beams": 1, "use_cache": True}
# The settings of TRL's own samplers, each with what takes its place.
_OTHER_SAMPLERS = {
    "use_vllm": "the importance correction works without it",
    "vllm_mode": "the job's replicas sample",
    "vllm_server_base_url": "pass address=",
    "vllm_server_host": "pass address=",
    "vllm_server_port": "pass address=",
    "vllm_server_timeout": "give generation_kwargs a deadline_s",
    "vllm_group_port": "weights travel on the pool-manager's port",
    "vllm_tensor_parallel_size": "pass gpus_per_replica=",
    "vllm_max_model_length": "pass max_context=",
    "vllm_gpu_memory_utilization": "the agent sizes its engines",
    "vllm_model_impl": "give the agent --engine-arg=--model-impl",
    "vllm_enable_sleep_mode": "the job's replicas need GPUs of their own",
    "use_transformers_continuous_batching": "the job's replicas sample",
    "cache_implementation": "the job's replicas sample",
}


def check_trainer(trainer: Any, *, strict: bool) -> None:
    """Refuses a trainer that is not supported. Without `strict`, the milder faults only warn."""

    def object_to(message: str) -> None:
        if strict:
            raise invalid(message)
        warnings.warn(message, stacklevel=3)

    trl = sys.modules.get("trl")
    if trl is None or not isinstance(trainer, trl.GRPOTrainer):
        raise invalid(f"the trainer is a {type(trainer).__name__}; it must be TRL's GRPOTrainer")
    if trl.__version__.split(".")[:2] != TRL_VERSION.split("."):
        object_to(f"TRL {trl.__version__} is not supported; pip install 'trl=={TRL_VERSION}.*'")
    check_launch(trainer.args)
    parallelism = trainer.accelerator.parallelism_config
    if getattr(parallelism, "tp_size", 1) > 1 or (getattr(trainer.model, "tp_size", 0) or 0) > 1:
        raise invalid("tp_size is over 1, and such ranks must share their samples; use FSDP2")
    if trainer.args.neftune_noise_alpha:
        object_to("neftune_noise_alpha adds noise that no sampler's model has; leave it unset")
    quantizer = getattr(trainer.model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.pre_quantized:
        object_to(
            "quantization_config changes the trainer's weights as it loads them, and not the "
            "samplers'; save the quantized model, and use that copy for both"
        )


def check_launch(args: Any) -> None:
    """Under DeepSpeed's ZeRO 1 and 2, every rank holds all the weights once a step has ended."""
    config = args.deepspeed_plugin.deepspeed_config if args.deepspeed_plugin else {}
    zero = config.get("zero_optimization") or {}
    unsupported = {
        "ZeRO stage 3": zero.get("stage") == 3,
        "zenflow": zero.get("zenflow") is not None,
        "autotp_size": (config.get("tensor_parallel") or {}).get("autotp_size", 0) > 1,
        "expert_parallel": (config.get("expert_parallel") or {}).get("enabled"),
    }
    if names := ", ".join(name for name, used in unsupported.items() if used):
        raise invalid(f"deepspeed with {names} is not supported; use plain ZeRO 1 or 2, or FSDP2")


def check_no_other_sampler(trainer: Any) -> None:
    if trainer.rollout_func is not None:
        raise invalid("the trainer has a rollout_func already, which attach would replace")
    defaults = {field.name: field.default for field in dataclasses.fields(trainer.args)}
    for name, instead in _OTHER_SAMPLERS.items():
        if getattr(trainer.args, name) != defaults[name]:
            raise invalid(f"{name} is for a sampler of TRL's own, so leave it unset: {instead}")


def job_for(trainer: Any) -> tuple[str | Path, Literal["lora", "full"], JobOptions]:
    """The base model and the tuning of a job that can take this model, and the rank it needs."""
    model = trainer.model
    name = model.config.name_or_path
    if not name:
        raise invalid("the model was loaded from no folder or Hub name; pass a job, not its id")
    base_model = Path(name) if Path(name).is_dir() else name
    if not getattr(model, "peft_config", None):
        return base_model, "full", {}
    _check_base(model.config, trainer.args.model_init_kwargs or {})
    ranks = [
        rank
        for config in model.peft_config.values()
        for rank in (
            getattr(config, "r", 1),
            *(getattr(config, "rank_pattern", None) or {}).values(),
        )
    ]
    return base_model, "lora", {"max_lora_rank": max(ranks)}


def _check_base(config: Any, loaded_with: Mapping[str, Any]) -> None:
    """An adapter carries nothing of its base, so engines run that as it is stored."""
    way = "save that model to a folder, and train from there"
    for name, usual in ("revision", "main"), ("subfolder", ""):
        if (loaded_with.get(name) or usual) != usual:
            raise invalid(f"model_init_kwargs has a {name}, which samplers would not load; {way}")
    stored = type(config).from_pretrained(config.name_or_path)
    for name in *COMPARED_SETTINGS, "rope_parameters", "sliding_window", "layer_types":
        ours, theirs = (getattr(each.get_text_config(), name, None) for each in (config, stored))
        if ours != theirs:
            raise invalid(f"the model's {name} is {ours!r}, and samplers run {theirs!r}; {way}")


def sampling(trainer: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `job.sample`. As in TRL, `generation_kwargs` win over the config's own."""
    args = trainer.args
    options = {
        "seed": args.seed,
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        # A chat template may end a turn with a token that the model does not name.
        "stop_token_ids": [token for token in trainer.eos_token_ids if token is not None],
    }
    for name, value in (args.generation_kwargs or {}).items():
        options |= _translated(name, value)
    if args.vllm_structured_outputs_regex is not None:
        options["regex"] = args.vllm_structured_outputs_regex
    if taken := sorted(name for name in _OWN_OPTIONS if overrides.get(name)):
        raise invalid(f"rollout_func cannot take {', '.join(taken)}, which the trainer decides")
    return {name: value for name, value in (options | dict(overrides)).items() if value is not None}


def _translated(name: str, value: Any) -> dict[str, Any]:
    if (value is None and name not in _OPTIONS) or _TRUE_ANYWAY.get(name, ...) == value:
        return {}
    if name == "structured_outputs" and isinstance(value, Mapping):
        if value.keys() <= _CONSTRAINTS.keys():
            return {_CONSTRAINTS[kind]: constraint for kind, constraint in value.items()}
    elif (option := _RENAMED.get(name, name)) in _OPTIONS:
        return {option: [value] if option == "stop_token_ids" and isinstance(value, int) else value}
    raise invalid(
        f"generation_kwargs has {name}={value!r}, which Rollpool cannot honour; it takes the "
        f"sampling arguments of job.sample, {', '.join(_RENAMED)}, and structured_outputs with "
        f"one of {', '.join(_CONSTRAINTS)}"
    )


def unlike_trainer(
    trainer: Any, options: Mapping[str, Any], mode: LogprobsMode | None
) -> list[str]:
    """The options with which the sampler's logprobs are not the trainer's, for the same weights."""
    names = reshaping(options, mode)
    if options.get("temperature", 1) != trainer.temperature and "temperature" not in names:
        names.append("temperature")
    return names


def check_logprobs(
    trainer: Any, options: Mapping[str, Any], mode: LogprobsMode | None, *, strict: bool
) -> None:
    """Keeps from the loss logprobs that would bias it.

    Without `strict`, it warns and turns off the setting that would read them.
    """
    unlike = ", ".join(unlike_trainer(trainer, options, mode))
    cause = f"with {unlike}, the sampler's {mode} logprobs are not those that the trainer computes"
    conflicts: dict[str, tuple[str, Any]] = {}
    if unlike and trainer.off_policy_mask_threshold is not None:
        conflicts["off_policy_mask_threshold"] = cause, None
    if trainer.vllm_importance_sampling_correction:
        if unlike:
            conflicts["vllm_importance_sampling_correction"] = cause, False
        elif trainer.loss_type == "vespo" and "token" not in trainer.vllm_importance_sampling_mode:
            cause = "loss_type='vespo' needs a vllm_importance_sampling_mode that is by token"
            conflicts["vllm_importance_sampling_correction"] = cause, False
    for name, (cause, off) in conflicts.items():
        if strict:
            raise invalid(f"{cause}; change that, or set {name}={off}")
        warnings.warn(f"{cause}, so training goes on with {name}={off}", stacklevel=2)
        setattr(trainer, name, off)


def warn_of_dropout(trainer: Any) -> None:
    drops = any(isinstance(each, nn.Dropout) and each.p for each in trainer.model.modules())
    if drops and trainer.vllm_importance_sampling_correction:
        warnings.warn(
            "the model has dropout and samplers have none, so the importance correction takes its "
            "noise for a mismatch; set disable_dropout=True",
            stacklevel=2,
        )
