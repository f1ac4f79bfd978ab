"""The flags of `vllm serve` mean here what they mean there, and an unknown one is an error."""

import argparse
import json
import os
import re
from dataclasses import dataclass, field, fields
from typing import Any

from rollpool.engine.sim_costs import Costs, Lengths

# They tune kernels, GPU memory, towers and logs that neither back end has.
IGNORED_SWITCHES = (
    "--enforce-eager",
    "--enable-prefix-caching",
    "--enable-chunked-prefill",
    "--disable-uvicorn-access-log",
    "--disable-log-stats",
    "--language-model-only",
    "--no-enable-log-requests",
)
IGNORED_OPTIONS = (
    "--gpu-memory-utilization",
    "--max-num-batched-tokens",
    "--uvicorn-log-level",
)
# The `--max-model-len` that asks for the longest context that fits in the KV.
LONGEST_THAT_FITS = -1


@dataclass(frozen=True)
class EngineSettings:
    backend: str
    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: list[str] = field(default_factory=list)
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    dtype: str = "auto"
    seed: int = 0
    max_model_len: int | None = None
    max_num_seqs: int = 256
    kv_cache_memory_bytes: int = 2 << 30
    logprobs_mode: str = "raw_logprobs"
    max_logprobs: int = 20
    generation_config: str = "auto"
    tensor_parallel_size: int = 1
    kv_transfer_config: dict[str, Any] | None = None
    enable_scale_out: bool = False
    enable_sleep_mode: bool = False
    enable_prompt_tokens_details: bool = False
    enable_return_routed_experts: bool = False
    enable_lora: bool = False
    enable_mixed_moe_lora_format: bool = False
    max_lora_rank: int = 16
    max_loras: int = 1
    max_cpu_loras: int | None = None
    dev_mode: bool = False
    runtime_lora: bool = False
    sim_costs: Costs = field(default_factory=Costs)
    sim_lengths: Lengths = field(default_factory=Lengths)
    sim_faults: str = "{}"

    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]

    @property
    def resident_adapters(self) -> int:
        return self.max_cpu_loras or self.max_loras


def parse(argv: list[str] | None = None) -> EngineSettings:
    parser = _parser()
    given = vars(parser.parse_args(argv))
    settings = EngineSettings(
        **_pick(EngineSettings, given, ""),
        dev_mode=_is_set("VLLM_SERVER_DEV_MODE"),
        runtime_lora=_is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        sim_costs=Costs(**_pick(Costs, given, "sim_")),
        sim_lengths=Lengths(**_pick(Lengths, given, "sim_length_")),
    )
    if settings.resident_adapters < settings.max_loras:
        parser.error("--max-cpu-loras must be at least --max-loras")
    if settings.sim_costs.speed <= 0:
        parser.error("--sim-speed must be above 0")
    if settings.sim_costs.block_tokens <= 0:
        parser.error("--sim-block-tokens must be above 0")
    return settings


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m rollpool.engine",
        description="Serves a model with vLLM's HTTP protocol and the flags of `vllm serve`.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("backend", choices=["local", "sim"])
    add("model")
    add("--served-model-name", nargs="+")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"])
    add("--logprobs-mode", choices=["raw_logprobs", "processed_logprobs"])
    add("--kv-transfer-config", type=json.loads)
    # Constraints always run on llguidance here, so no other value can be honoured.
    only = {"backend": "guidance"}
    add("--structured-outputs-config", type=json.loads, choices=[only], metavar="JSON")
    add("--structured-outputs-config.backend", choices=[only["backend"]], metavar="guidance")
    for name in ("host", "revision", "tokenizer", "tokenizer-revision", "generation-config"):
        add(f"--{name}")
    for name in ("port", "seed", "max-logprobs"):
        add(f"--{name}", type=int)
    add("--max-model-len", type=context)
    for name in ("num-seqs", "lora-rank", "loras", "cpu-loras"):
        add(f"--max-{name}", type=size)
    add("--kv-cache-memory-bytes", type=size)
    add("--tensor-parallel-size", "-tp", type=size)
    for name in (
        "scale-out",
        "sleep-mode",
        "prompt-tokens-details",
        "return-routed-experts",
        "lora",
        "mixed-moe-lora-format",
    ):
        add(f"--enable-{name}", action="store_true")
    for name in IGNORED_SWITCHES:
        add(name, action="store_true", help="ignored")
    for name in IGNORED_OPTIONS:
        add(name, help="ignored")

    add = parser.add_argument_group("sim").add_argument
    add("--sim-faults", metavar="JSON", help="what POST /sim/faults takes")
    for prefix, kind in (("--sim-", Costs), ("--sim-length-", Lengths)):
        for item in fields(kind):
            name = prefix + item.name.replace("_", "-")
            if isinstance(item.default, bool):
                add(name, action="store_true")
            else:
                add(name, type=type(item.default), metavar="N", help=f"default {item.default}")
    return parser


def size(text: str) -> int:
    """A positive count, with vLLM's suffixes: k, m and g are decimal, K, M and G binary."""
    match = re.fullmatch(r"([1-9]\d*)([kmgKMG]?)", text)
    if not match:
        raise ValueError(text)
    number, suffix = match.groups()
    power = "kmg".index(suffix.lower()) + 1 if suffix else 0
    return int(int(number) * (1024 if suffix.isupper() else 1000) ** power)


def context(text: str) -> int:
    return LONGEST_THAT_FITS if text in ("-1", "auto") else size(text)


def _pick(kind: type, given: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {f.name: given[prefix + f.name] for f in fields(kind) if prefix + f.name in given}


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")
