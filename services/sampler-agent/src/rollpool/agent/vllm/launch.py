"""Turns an assignment into an engine's command line. A user's text never becomes a flag."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from rollpool.agent.core import sizing
from rollpool.agent.devices import Slot, has_gpu
from rollpool.agent.vllm.folders import find_model
from rollpool.common import routed_experts
from rollpool.common.errors import invalid
from rollpool.common.limits import LORA_RANKS
from rollpool.common.model_config import ConfigJson
from rollpool.common.weights.stored import MODEL_CONFIG
from rollpool.internal.v1.control_pb2 import Assignment
from rollpool.v1 import resources_pb2 as resources

KV_FLAG = "--kv-transfer-config"
CONSTRAINTS_FLAG = "--structured-outputs-config"
DEFAULT_LORA_RANK = 16
# Downloading and compiling a very large model.
START_TIMEOUT_S = 3600
MAX_WARM_UP_TOKENS = 8192
# The most that a score may ask for.
MAX_LOGPROBS = 128

# With one of these, the number of sequences that we estimate is wrong, or one that vLLM refuses.
_ROOM_FLAGS = {
    *("--quantization", "-q", "--kv-cache-dtype", "--kv-cache-memory-bytes", "--cpu-offload-gb"),
    *("--gpu-memory-utilization", "--max-num-batched-tokens"),
}
_DTYPES = {"float32": "F32", "float": "F32", "bfloat16": "BF16", "float16": "F16", "half": "F16"}
_KV_ROLES = {
    resources.REPLICA_MODE_PREFILL: "kv_producer",
    resources.REPLICA_MODE_DECODE: "kv_consumer",
}


def choose_engine(choice: str) -> tuple[str, list[str]]:
    """The kind of engine for --engine, and the words that start it."""
    if choice in ("auto", "vllm"):
        vllm = shutil.which("vllm") or shutil.which("vllm", path=str(Path(sys.executable).parent))
        if vllm:
            return "vllm", [vllm, "serve"]
        if choice == "vllm":
            raise invalid("there is no `vllm` command: pip install 'rollpool[vllm]'")
    if choice != "sim" and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise invalid(
            "no engine is installed: pip install 'rollpool[vllm]' for NVIDIA GPUs or "
            "'rollpool[local]' for any machine, or attach to a server with --engine-url"
        )
    kind = "sim" if choice == "sim" else "local"
    return kind, [sys.executable, "-P", "-m", "rollpool.engine", kind]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Launcher:
    kind: str
    command: list[str]
    slots: list[Slot]
    engine_args: Sequence[str]
    host: str  # where other nodes reach this one
    log_dir: Path | None

    @property
    def dtype(self) -> str:
        """The type that its engines compute in, as safetensors names it; "" for the model's."""
        flags = "\n".join(self.engine_args)
        given = ["auto", *re.findall(r"^--dtype[=\n](.*)", flags, re.MULTILINE)][-1]
        if given == "auto" and self.kind == "local" and not has_gpu(self.slots):
            return "F32"
        return _DTYPES.get(given, "")

    def slots_of(self, assignment: Assignment) -> list[Slot]:
        return [slot for i in assignment.devices for slot in self.slots if slot.device.index == i]

    def log_file(self, assignment: Assignment) -> Path | None:
        name = quote(assignment.replica_id, safe="")
        return self.log_dir / f"engine-{name}.log" if self.log_dir else None

    def read_config(self, assignment: Assignment, copy: Path | None = None) -> ConfigJson:
        """Empty if it cannot be had: the engine will then say why, in its own words."""
        model, commit = assignment.base_model, assignment.base_commit
        try:
            folder = copy or find_model(model, commit)
            if folder is None and self.kind != "sim":
                from huggingface_hub import hf_hub_download  # slow to import

                folder = Path(hf_hub_download(model, MODEL_CONFIG, revision=commit or None)).parent
            return ConfigJson.read(folder) if folder else ConfigJson({})
        except Exception:  # the Hub client's errors have no common base
            return ConfigJson({})

    def refusal_of(self, assignment: Assignment, config: ConfigJson) -> str:
        """Why an engine of this kind cannot be that replica here, or ""."""
        slots = self.slots_of(assignment)
        if len(slots) != len(assignment.devices):
            return f"this node does not have the devices {list(assignment.devices)}"
        lora = assignment.tuning == resources.TUNING_LORA
        if lora and config.experts and self.kind == "vllm" and not has_gpu(slots):
            return "vLLM cannot serve adapters of a model with experts on a CPU: use --engine local"
        if assignment.routed_experts and self.kind == "vllm" and not has_gpu(slots):
            return "vLLM cannot give routed_experts on a CPU: use --engine local"
        return ""

    def plan(self, assignment: Assignment, config: ConfigJson) -> sizing.MemoryPlan:
        return sizing.plan(
            sizing.footprint(config),
            [slot.device.memory_bytes for slot in self.slots_of(assignment)],
            rank=_slot_rank(assignment, config),
            colocated=assignment.colocated,
        )

    def argv(
        self, assignment: Assignment, port: int, config: ConfigJson, weights: Path | None = None
    ) -> list[str]:
        """With `weights` the engine starts on that folder, under the base model's name."""
        model = assignment.base_model
        model = f"./{model}" if model.startswith("-") else model
        raw = assignment.logprobs_mode == resources.LOGPROBS_MODE_RAW
        argv = [
            *self.command,
            str(weights or model),
            "--enable-scale-out",
            *("--generation-config", "vllm"),
            *("--logprobs-mode", "raw_logprobs" if raw else "processed_logprobs"),
            *("--max-logprobs", str(MAX_LOGPROBS)),
        ]
        if weights:
            argv.append(f"--served-model-name={model}")
        elif assignment.base_commit:
            argv.append(f"--revision={assignment.base_commit}")
        if len(assignment.devices) > 1:
            argv += ["--tensor-parallel-size", str(len(assignment.devices))]
        extra = [*self.engine_args, *assignment.engine_args]
        given = {word.replace("_", "-").partition("=")[0].partition(".")[0] for word in extra}
        argv += self._sizes(assignment, config, given)
        if self.kind == "vllm" and not has_gpu(self.slots_of(assignment)):
            argv += _whole_prefills(assignment, config, given)
        # Dispatchers check constraints with llguidance, and only it bounds its work on each token.
        if self.kind == "vllm" and CONSTRAINTS_FLAG not in given:
            argv += [CONSTRAINTS_FLAG, json.dumps({"backend": "guidance"})]
        if assignment.routed_experts:
            argv.append(routed_experts.FLAG)
        # On a CPU vLLM refuses the flag, and sleeps without it.
        if assignment.colocated and (has_gpu(self.slots_of(assignment)) or self.kind != "vllm"):
            argv.append("--enable-sleep-mode")
        if assignment.mode in _KV_ROLES and KV_FLAG not in given:
            role = _KV_ROLES[assignment.mode]
            argv += [KV_FLAG, json.dumps({"kv_connector": "NixlConnector", "kv_role": role})]
        # These come last and so win: the routes that change weights have no authentication.
        return [*argv, *extra, "--host", "127.0.0.1", "--port", str(port)]

    def _sizes(self, assignment: Assignment, config: ConfigJson, given: set[str]) -> list[str]:
        """The flags that depend on the model and the devices. `given` are the operator's."""
        plan, vllm, flags = self.plan(assignment, config), self.kind == "vllm", []
        # vLLM lets the command line win over a --config file, which may have sizes of its own.
        sized = vllm and "--config" not in given
        if assignment.max_context or sized:  # with -1 vLLM takes the longest context that fits
            flags += ["--max-model-len", str(assignment.max_context or -1)]
        if rank := _slot_rank(assignment, config):
            flags += ["--enable-lora", "--max-lora-rank", str(rank)]
            if config.experts:
                flags.append("--enable-mixed-moe-lora-format")
            # vLLM wants the two in proportion, so an operator who sets one gets neither from us.
            if not given & {"--max-loras", "--max-cpu-loras"}:
                flags += ["--max-loras", str(plan.batch_adapters)]
                flags += ["--max-cpu-loras", str(plan.host_adapters)]
        if vllm and config.has_towers:
            flags.append("--language-model-only")
        # A hybrid model does not start if it is allowed more sequences than it has states for.
        if sized and plan.sequences and (config.hybrid_attention or not given & _ROOM_FLAGS):
            flags += ["--max-num-seqs", str(plan.sequences)]
        if sized and assignment.colocated and has_gpu(self.slots_of(assignment)):
            flags += ["--gpu-memory-utilization", str(plan.memory_share)]
        return flags

    def env(self, assignment: Assignment, inherited: Mapping[str, str]) -> dict[str, str]:
        # Our own variables hold secrets, and /server_info or a log could show an engine's.
        env = {name: text for name, text in inherited.items() if not name.startswith("ROLLPOOL_")}
        env |= {"VLLM_SERVER_DEV_MODE": "1", "PYTHONUNBUFFERED": "1"}
        env.pop("VLLM_API_KEY", None)  # meant for some other server; it would lock us out
        slots = self.slots_of(assignment)
        env["CUDA_VISIBLE_DEVICES"] = ",".join(slot.cuda_id for slot in slots if slot.cuda_id)
        if any(slot.nvml_index is not None for slot in slots):
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML's order
        if not has_gpu(slots):  # on a GPU vLLM chooses better, and idle threads would spin
            env.setdefault("OMP_NUM_THREADS", str(max(1, _cpu_count() // len(self.slots))))
        if self.kind == "vllm":
            # It runs programs of its own environment, such as ninja, which may not be active.
            programs = str(Path(self.command[0]).resolve().parent)
            env["PATH"] = os.pathsep.join([programs, env.get("PATH") or os.defpath])
            env.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(START_TIMEOUT_S))
        if assignment.tuning == resources.TUNING_LORA:
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if assignment.mode in _KV_ROLES:
            env.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", self.host)
            env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        return env


def _whole_prefills(assignment: Assignment, config: ConfigJson, given: set[str]) -> list[str]:
    """On a CPU, vLLM dies when it prefills a seeded request in pieces, and all ours are seeded."""
    # Without pieces, a compiled engine warms up on a whole context.
    context = assignment.max_context or config.context_tokens
    quick = "--enforce-eager" in given or 0 < context <= MAX_WARM_UP_TOKENS
    if not quick or given & {"--config", "--max-num-batched-tokens"}:
        return []
    # A recurrent model's prefix cache works only with pieces.
    uncached = ["--no-enable-prefix-caching"] if config.hybrid_attention else []
    return ["--no-enable-chunked-prefill", *uncached]


def _slot_rank(assignment: Assignment, config: ConfigJson) -> int:
    """0 in a full pool. PEFT doubles the rank on experts whose gate and up matrices are fused."""
    if assignment.tuning != resources.TUNING_LORA:
        return 0
    wanted = (assignment.max_lora_rank or DEFAULT_LORA_RANK) * (2 if config.experts else 1)
    return next((rank for rank in LORA_RANKS if rank >= wanted), LORA_RANKS[-1])


def _cpu_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
