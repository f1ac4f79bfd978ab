"""Honours or refuses, by name, each of verl's settings that bears on the weights or on sampling.

It reads plain dictionaries, and needs no verl.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollpool.client.options import CredentialOptions, JobOptions
from rollpool.client.steps import checked_tolerance
from rollpool.common.errors import invalid

# The plug-in uses verl's private registry and the insides of its workers.
VERSION = "0.9.1"
# Samplers are given up this long after the run ends or dies. A later run publishes all it needs.
LEASE_S = 600.0

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
OWN = f"{ROLLOUT}.engine_kwargs.rollpool"

_FOR_AGENTS = "the engines are Rollpool's, so give their flags to its agents with --engine-arg"
_SYNC_ONLY = "only verl's synchronous V1 trainer is supported"
_NOT_SENT = "verl's agent loops do not send it"
_NOT_QUANTIZED = "the trainer would give quantized weights to engines that do not expect them"
_LOGPROBS = {"processed_logprobs": "processed", "raw_logprobs": "raw"}

# A setting, the values that it may have, and why no other. One that is left out or null passes.
LIMITED: dict[str, tuple[tuple[Any, ...], str]] = {
    "trainer.use_v1": ((True,), _SYNC_ONLY),
    "trainer.v1.trainer_mode": (("sync",), _SYNC_ONLY),
    "trainer.v1.sampler.sync_refill_failed_groups": ((False,), "a lasting error would never end"),
    "skip.rollout_tq.enable": ((False,), "it replays the samples of other weights"),
    f"{ACTOR}.strategy": (("fsdp", "fsdp2"), "only FSDP's weights are read"),
    f"{ACTOR}.qat.enable": ((False,), _NOT_QUANTIZED),
    f"{ACTOR}.fsdp_config.qat.enable": ((False,), _NOT_QUANTIZED),
    f"{MODEL}.lora.rank": ((0,), f"it is Megatron's, and FSDP reads {MODEL}.lora_rank"),
    f"{MODEL}.lora.adapter_path": ((), f"it is Megatron's; FSDP reads {MODEL}.lora_adapter_path"),
    f"{MODEL}.mtp.enable": ((False,), "multi-token prediction is not served"),
    f"{ROLLOUT}.mode": (("async",), "verl has no other"),
    f"{ROLLOUT}.calculate_log_probs": ((True,), "verl needs them to log the gap at each step"),
    f"{ROLLOUT}.logprobs_mode": (tuple(_LOGPROBS), "Rollpool gives no logits"),
    f"{ROLLOUT}.do_sample": ((True,), f"{_NOT_SENT}, so set the temperature to 0"),
    f"{ROLLOUT}.repetition_penalty": ((1,), _NOT_SENT),
    f"{ROLLOUT}.over_sample_rate": ((0,), "no sample is dropped for being slow"),
    f"{ROLLOUT}.full_determinism": ((False,), "an engine's rounding depends on its batch"),
    f"{ROLLOUT}.enable_rollout_routing_replay": ((False,), "FSDP does not replay experts"),
    f"{ROLLOUT}.dtype": (("bfloat16",), _FOR_AGENTS),
    f"{ROLLOUT}.quantization": ((), _FOR_AGENTS),
    f"{ROLLOUT}.quantization_config_file": ((), _FOR_AGENTS),
    f"{ROLLOUT}.layer_name_map": (({},), "tensors are published under the model's own names"),
    f"{ROLLOUT}.disaggregation.enabled": ((False,), f"set {OWN}.prefill_replicas instead"),
    f"{ROLLOUT}.router_config_path": ((), "Rollpool routes the requests"),
    f"{ROLLOUT}.agent.custom_async_server.path": ((), "Rollpool is the server"),
    f"{ROLLOUT}.checkpoint_engine.backend": (("naive",), "Rollpool carries the weights"),
    f"{ROLLOUT}.checkpoint_manager_class": ((), "Rollpool carries the weights"),
    f"{ROLLOUT}.prometheus.enable": ((False,), "Rollpool's services have their own metrics"),
}

# These size and tune the engines that verl would have started. Each is given with its default.
ENGINE_TUNING: dict[str, Any] = {
    "nnodes": 0,
    "tensor_model_parallel_size": 2,
    "data_parallel_size": 1,
    "expert_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "gpu_memory_utilization": 0.5,
    "standalone_gpu_memory_utilization": None,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "scheduling_policy": "fcfs",
    "enforce_eager": False,
    "cudagraph_capture_sizes": None,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "enable_sleep_mode": True,
    "free_cache_engine": True,
    "multi_stage_wake_up": False,
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "disable_log_stats": True,
    "limit_images": None,
}

# The other models that verl may serve. A teacher's engine defaults to the actor's.
_OWN_ENGINE = "is 'rollpool', which serves only the actor; name one of verl's own engines"
# Overrides of the model's config that leave what it computes in evaluation as it is.
_HARMLESS_OVERRIDES = ("attn_implementation", "use_cache", "_token_id", "dropout", "_pdrop")

# The options of `create_job` that a user may give. verl's own settings decide `logprobs`,
# `max_context` and `routed_experts`, and `colocate` is out because verl takes no hold.
_JOB_OPTIONS = JobOptions.__optional_keys__ - {
    "logprobs",
    "max_context",
    "routed_experts",
    "colocate",
}
_PUBLISH_OPTIONS = frozenset({"cache_dir", "cache_memory_bytes", "dtype"})
_OWN_OPTIONS = _JOB_OPTIONS | _PUBLISH_OPTIONS
_OWN_OPTIONS |= {"address", "job_id", "base_model", "tolerance", "deadline_s"}

# What an agent loop may send that has the same name and meaning in vLLM and in `sample`.
_SAME_PARAMS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids"}
    | {"presence_penalty", "frequency_penalty", "repetition_penalty"}
    | {"min_tokens", "stop", "stop_token_ids", "ignore_eos"}
)
# The last three shape only text, and verl takes tokens.
_READ_PARAMS = frozenset(
    {"max_tokens", "max_new_tokens", "logprobs"}
    | {"detokenize", "skip_special_tokens", "include_stop_str_in_output"}
)


@dataclass(frozen=True, slots=True)
class VerlSettings:
    address: str | list[str] | None
    job: dict[str, Any]  # the arguments of `create_job`
    publishing: dict[str, Any]  # options of `publish`
    tolerance: float
    deadline_s: float | None
    seed: int
    ignore_eos: bool
    prompt_length: int
    response_length: int
    without_effect: list[str]  # the engine tuning that the user has changed

    def sample_options(
        self, params: Mapping[str, Any], prompt_tokens: int, eos_token_id: int | None
    ) -> dict[str, Any]:
        """The options of `sample` for an agent loop's parameters, with verl's token budget."""
        params = {name: value for name, value in params.items() if value is not None}
        if unknown := sorted(params.keys() - _SAME_PARAMS - _READ_PARAMS):
            raise invalid(f"Rollpool cannot honour the sampling parameters {unknown}")
        room = self.job["max_context"] - prompt_tokens
        if room < 1:
            raise invalid(
                f"a prompt of {prompt_tokens} tokens fills the context of "
                f"{self.job['max_context']}; raise {ROLLOUT}.max_model_len"
            )
        left = min(self.response_length, self.prompt_length + self.response_length - prompt_tokens)
        wanted = params.get("max_tokens", params.get("max_new_tokens", left))
        options = {"ignore_eos": self.ignore_eos, "deadline_s": self.deadline_s}
        options |= {name: params[name] for name in params.keys() & _SAME_PARAMS}
        stops = list(params.get("stop_token_ids", ()))
        # The trainer's tokenizer may be another than the one beside the base model.
        if eos_token_id is not None and eos_token_id not in stops and not options["ignore_eos"]:
            stops.append(eos_token_id)
        return options | {"max_tokens": max(1, min(wanted, room)), "stop_token_ids": stops}


def read_settings(config: Mapping[str, Any], version: str) -> VerlSettings:
    """`config` is all of verl's, resolved. One error names every setting that is refused."""
    if version != VERSION:
        raise invalid(f"rollout.name=rollpool supports verl {VERSION}, and this is verl {version}")
    if refusals := list(_refusals(config)):
        raise invalid("rollout.name=rollpool refuses these settings:\n  " + "\n  ".join(refusals))
    model, rollout, trainer = _at(config, MODEL), _at(config, ROLLOUT), config["trainer"]
    own = {name: value for name, value in (_at(config, OWN) or {}).items() if value is not None}
    rank = 0 if _at(model, "lora.merge") else model["lora_rank"]
    lengths = rollout["prompt_length"], rollout["response_length"]
    job = {
        "job_id": str(own.get("job_id", f"{trainer['project_name']}-{trainer['experiment_name']}")),
        "base_model": own.get("base_model", model["path"]),
        "tuning": "lora" if rank else "full",
        "max_lora_rank": rank or None,
        "max_context": rollout["max_model_len"] or sum(lengths),
        "logprobs": _LOGPROBS.get(rollout["logprobs_mode"], "raw"),  # vLLM's meaning of null
        "lease_s": LEASE_S,
    }
    return VerlSettings(
        address=own.get("address"),
        job=job | {name: own[name] for name in own.keys() & _JOB_OPTIONS},
        publishing={name: own[name] for name in own.keys() & _PUBLISH_OPTIONS},
        tolerance=checked_tolerance(own.get("tolerance")),
        deadline_s=own.get("deadline_s"),
        seed=rollout["seed"],
        ignore_eos=rollout["ignore_eos"],
        prompt_length=lengths[0],
        response_length=lengths[1],
        without_effect=[
            name for name, default in ENGINE_TUNING.items() if rollout.get(name, default) != default
        ],
    )


def _refusals(config: Mapping[str, Any]) -> Iterator[str]:
    for name, (allowed, why) in LIMITED.items():
        if (value := _at(config, name)) is not None and value not in allowed:
            remedy = " or ".join(map(repr, allowed)) or "null"
            yield f"{name} is {value!r} and must be {remedy}: {why}"
    yield from _model_refusals(_at(config, MODEL))
    yield from _engine_refusals(_at(config, f"{ROLLOUT}.engine_kwargs") or {})
    address = str(_at(config, f"{OWN}.address") or "localhost")
    if _at(config, "trainer.nnodes") > 1 and address.startswith(("localhost", "127.", "[::1]")):
        yield f"{OWN}.address must be one that every node reaches, since trainer.nnodes is over 1"
    others = ["reward.reward_model.rollout"] if _at(config, "reward.reward_model.enable") else []
    if _at(config, "distillation.enabled"):
        teachers = _at(config, "distillation.teacher_models")
        # Beside others, the entry that verl's config always has is a template with no model.
        named = [name for name in teachers if teachers[name].get("model_path")]
        others += [f"distillation.teacher_models.{name}.inference" for name in named]
    for name in others:
        if _at(config, f"{name}.name") == "rollpool":
            yield f"{name}.name {_OWN_ENGINE}"


def _model_refusals(model: Mapping[str, Any]) -> Iterator[str]:
    why = "engines read the base model's config.json, so change that file and use its folder"
    if model.get("hf_config_path") not in (None, model["path"]):
        yield f"{MODEL}.hf_config_path is set: {why}"
    for name in model.get("override_config") or ():
        if not name.endswith(_HARMLESS_OVERRIDES):
            yield f"{MODEL}.override_config.{name} is set: {why}"
    if model.get("lora_adapter_path") and not model["lora_rank"]:
        yield f"{MODEL}.lora_adapter_path is set, and verl loads it only if lora_rank is set too"


def _engine_refusals(engines: Mapping[str, Any]) -> Iterator[str]:
    for engine, flags in engines.items():
        if not isinstance(flags, Mapping | None):
            yield f"{ROLLOUT}.engine_kwargs.{engine} is no mapping; write {OWN}.address=HOST:PORT"
            continue
        for name in (name for name, value in (flags or {}).items() if value is not None):
            if engine != "rollpool":
                yield f"{ROLLOUT}.engine_kwargs.{engine}.{name} is set: {_FOR_AGENTS}"
            elif name in CredentialOptions.__optional_keys__:
                yield f"{OWN}.{name} is set: verl logs its config, so use $ROLLPOOL_{name.upper()}"
            elif name not in _OWN_OPTIONS:
                yield f"{OWN}.{name} is not one of {', '.join(sorted(_OWN_OPTIONS))}"


def _at(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config
