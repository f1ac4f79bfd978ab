"""What `rollpool doctor` makes of a model and a machine. Every failure names a way out."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rollpool.agent.core import sizing
from rollpool.agent.core.sizing import GIB
from rollpool.agent.devices import has_gpu
from rollpool.agent.vllm.launch import Launcher
from rollpool.common.model_config import ConfigJson
from rollpool.internal.v1.control_pb2 import Assignment

TESTED_VLLM = "0.32"


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "fail"]
    topic: str
    text: str


@dataclass(frozen=True)
class Installation:
    version: str
    cuda: str  # what its torch was built for; "" for a CPU build
    architectures: list[str]
    has_headers: bool


@dataclass(frozen=True)
class Machine:
    vllm: Installation | None  # None for another engine, or if it cannot be inspected
    driver_cuda: int  # the newest major version of CUDA that the driver runs; 0 with no driver
    memory_bytes: int
    has_compiler: bool
    has_redis: bool
    fetches_redis: bool


def of_model(config: ConfigJson, machine: Machine) -> Iterator[Finding]:
    names = [str(name) for name in config.whole.get("architectures") or ()]
    size = sizing.footprint(config)
    traits = {
        ", ".join(names): names,
        f"about {size.weights_bytes / GIB:.1f} GiB" if size else "": size,
        f"a context of {config.context_tokens:,}": config.context_tokens,
        f"{config.experts} experts": config.experts,
        "recurrent layers": config.hybrid_attention,
        "towers that text prompts do not use": config.has_towers,
        "a tied head": config.tied,
        f"quantized ({config.quantization})": config.quantization,
    }
    yield Finding("ok", "model", ", ".join(text for text, true in traits.items() if true))
    if machine.vllm and not set(names) & set(machine.vllm.architectures):
        text = "vLLM has no class for it and will try transformers': check it with job.verify"
        yield Finding("warn", "model", text)


def of_machine(launcher: Launcher, machine: Machine) -> Iterator[Finding]:
    products = Counter(slot.device.product for slot in launcher.slots)
    yield Finding("ok", "devices", ", ".join(f"{n} x {name}" for name, n in products.items()))
    on_gpu = has_gpu(launcher.slots)
    if machine.vllm:
        yield from _of_vllm(machine.vllm, machine, on_gpu)
    elif launcher.kind == "vllm":
        yield Finding("warn", "engine", f"cannot find the environment of {launcher.command[0]}")
    elif on_gpu:
        yield Finding("warn", "engine", "local, which is slow: pip install 'rollpool[vllm]'")
    else:
        yield Finding("ok", "engine", "local")
    if machine.has_redis or machine.fetches_redis:
        yield Finding("ok", "redis", "on PATH" if machine.has_redis else "`up` will fetch one")
    else:
        yield Finding("warn", "redis", "`up` needs redis-server, py-rattler or --redis-url")


def _of_vllm(vllm: Installation, machine: Machine, on_gpu: bool) -> Iterator[Finding]:
    if vllm.version.startswith(f"{TESTED_VLLM}."):
        yield Finding("ok", "engine", f"vLLM {vllm.version}")
    else:
        yield Finding("warn", "engine", f"vLLM {vllm.version}; only {TESTED_VLLM} is tested")
    if not vllm.cuda:
        if on_gpu:
            yield Finding("warn", "engine", "this vLLM is built for CPUs, and will use no GPU")
        return
    if not on_gpu:
        yield Finding("fail", "driver", "vLLM sees no GPU: check nvidia-smi, or use --engine local")
    elif 0 < machine.driver_cuda < int(vllm.cuda.partition(".")[0]):
        text = f"it runs CUDA {machine.driver_cuda}, and vLLM needs {vllm.cuda}: update the driver"
        yield Finding("fail", "driver", text)
    if not (machine.has_compiler and vllm.has_headers):
        text = "vLLM compiles kernels as it starts: install a C compiler and Python's headers"
        yield Finding("fail", "engine", text)


def of_tuning(
    name: str, assignment: Assignment, config: ConfigJson, launcher: Launcher, machine: Machine
) -> Iterator[Finding]:
    count, heads = len(assignment.devices), config.count("num_attention_heads")
    plan, size = launcher.plan(assignment, config), sizing.footprint(config)
    more = "raise gpus_per_replica"
    # Layers with a sliding window keep less than the estimate, so more may fit.
    slides = config.count("sliding_window") and config.text.get("use_sliding_window", True)
    cramped = 0 < (plan.cache_tokens or 0) < assignment.max_context
    if count > len(launcher.slots):
        fault = f"a replica takes {count} devices, and this machine has {len(launcher.slots)}"
    elif launcher.kind == "vllm" and heads % count:
        fault = f"gpus_per_replica must divide the model's {heads} attention heads"
    elif assignment.max_context > config.context_tokens > 0:
        fault = f"max_context is above the model's {config.context_tokens:,}"
    elif plan.cache_tokens == 0:
        fault = f"the model leaves no room for sequences on {count} of these devices: {more}"
    elif cramped and not slides:
        fault = f"only about {plan.cache_tokens:,} tokens fit: lower max_context, or {more}"
    else:
        fault = launcher.refusal_of(assignment, config)
    if fault:
        yield Finding("fail", name, fault)
        return

    argv = launcher.argv(assignment, 0, config)
    yield Finding("ok", name, shlex.join(argv[len(launcher.command) : argv.index("--host")]))
    if plan.cache_tokens:
        yield Finding("ok", name, f"about {plan.cache_tokens:,} tokens of KV cache on each replica")
    if cramped:
        yield Finding("warn", name, f"max_context fits only if its sliding windows let it: {more}")
    on_cpu = not has_gpu(launcher.slots)
    if size and (on_cpu or assignment.colocated) and size.weights_bytes > machine.memory_bytes:
        where = "an engine on CPUs" if on_cpu else "a sleeping engine"
        text = f"{where} keeps its weights in {machine.memory_bytes / GIB:.0f} GiB of main memory"
        yield Finding("fail", name, f"{text}, and they do not fit: use a larger machine")
    if name == "full" and config.quantization:
        text = "publishes must be quantized as the base is: train on the unquantized model instead"
        yield Finding("warn", name, text)
    if name == "full" and config.experts and launcher.kind == "vllm":
        text = "if vLLM cannot prove that it reloads experts, it restarts for each revision"
        yield Finding("warn", name, text)
