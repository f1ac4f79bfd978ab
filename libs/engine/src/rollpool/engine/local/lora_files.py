"""Reads an adapter in PEFT's layout, as vLLM reads it. A tensor that has no place is an error."""

import math
import re
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from rollpool.engine.adapters import read_config
from rollpool.engine.local.lora import Delta, Lora, bare_name, is_linear
from rollpool.engine.sequence import Adapter
from rollpool.engine.settings import EngineSettings

_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# PEFT saves the base's own embedding or head beside an adapter on it.
_BASE_COPIES = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
# transformers 4 had a module for each expert, where transformers 5 has one for all.
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj")


def read_lora(adapter: Adapter, modules: dict[str, Any], settings: EngineSettings) -> Lora:
    config = read_config(adapter.path, settings.max_lora_rank)
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in load((adapter.path / "adapter_model.safetensors").read_bytes()).items():
        if match := _MATRIX.fullmatch(name):
            pairs.setdefault(match[1], {})[match[2] or match[3]] = tensor.float()
        elif not name.endswith(_BASE_COPIES):
            raise ValueError(f"{name} is not a LoRA matrix")
    lora = Lora()
    for target, pair in sorted(pairs.items()):
        if len(pair) < 2:
            raise ValueError(f"{target} has only one of its two LoRA matrices")
        declared = adapter.fused_experts and settings.enable_mixed_moe_lora_format
        if target.removesuffix(".base_layer").endswith(".experts") and not declared:
            raise ValueError(
                f"{target} has fused 3D MoE weights. Start the engine with "
                "--enable-mixed-moe-lora-format, and set is_3d_lora_weight in the request."
            )
        try:
            name, delta = _place(target, pair["A"], pair["B"], config, modules)
            shape = getattr(modules[name], delta.parameter)[delta.part].shape
            fits = (delta.left.to("meta") @ delta.right.to("meta")).shape == shape
        except (KeyError, AttributeError, IndexError) as error:
            raise ValueError(f"this model has no {target}") from error
        except RuntimeError:  # torch could not even multiply them
            fits = False
        if not fits:
            raise ValueError(f"the LoRA matrices of {target} do not fit its shape")
        if is_linear(modules[name]):
            lora.added[name] = delta
        else:
            lora.merged.setdefault(name, []).append(delta)
    return lora


def _place(
    target: str, a: Tensor, b: Tensor, config: dict[str, Any], modules: dict[str, Any]
) -> tuple[str, Delta]:
    """The bare name of the module that the matrices change, and how."""
    name = bare_name(target)
    if (experts := name.removesuffix(".base_layer")).endswith(".experts"):
        # PEFT wraps the module once for each parameter, the first innermost.
        parameter = "down_proj" if name == experts else "gate_up_proj"
        count = len(getattr(modules[experts], parameter))
        a, b = a.reshape(count, -1, a.shape[-1]), b.reshape(len(b), -1, count).permute(2, 0, 1)
        b = b * _scale(config, f"{target.removesuffix('.base_layer')}.{parameter}", a.shape[1])
        transposed = getattr(modules[experts], "is_transposed", False)
        return experts, Delta(a.mT, b.mT, parameter) if transposed else Delta(b, a, parameter)
    b = b * _scale(config, target, len(a))
    if name not in modules and (match := _ONE_EXPERT.fullmatch(name)):
        experts, index, role = match[1], int(match[2]), match[3]
        if role == "down":
            return experts, Delta(b, a, "down_proj", (index,))
        half = modules[experts].gate_up_proj.shape[1] // 2
        rows = slice(half) if role == "gate" else slice(half, None)
        return experts, Delta(b, a, "gate_up_proj", (index, rows))
    return name, Delta(a.T, b.T) if isinstance(modules[name], torch.nn.Embedding) else Delta(b, a)


def _scale(config: dict[str, Any], target: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", target))
    alpha: float = next(matching, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
