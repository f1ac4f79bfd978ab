"""PEFT's LoRA adapters side by side: each row of a batch gets its own, or none.

They are hooks on the model's layers and not a part of it, so they outlive a change of its weights.
"""

import functools
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor
from torch.nn.functional import linear

from rollpool.engine.adapters import read_config

# A, and B with its scale, for each layer's name.
Lora = dict[str, tuple[Tensor, Tensor]]

TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


class LoraHooks:
    def __init__(self, network: Any) -> None:
        # Taken now, since a sleeping model is on another device.
        self._kind = network.device, network.dtype
        self._layers = {
            name: layer
            for name, layer in network.named_modules()
            if isinstance(layer, torch.nn.Linear)
        }
        # Each adapter in the next forward pass, with its rows; None is all of them.
        self._active: list[tuple[Lora, Tensor | None]] = []
        for name, layer in self._layers.items():
            layer.register_forward_hook(functools.partial(self._add, name))

    def read(self, folder: Path, max_rank: int) -> Lora:
        config = read_config(folder, max_rank)
        halves: dict[str, dict[str, Tensor]] = {}
        for name, tensor in load((folder / "adapter_model.safetensors").read_bytes()).items():
            match = TENSOR_NAME.fullmatch(name)
            if not match or match[1] not in self._layers:
                raise ValueError(f"{name} is not a LoRA matrix of a linear layer of this model")
            halves.setdefault(match[1], {})[match[2]] = tensor
        lora = {}
        for name, half in halves.items():
            weight, a, b = self._layers[name].weight, half["A"], half["B"]
            if (b.shape[0], a.shape[1]) != weight.shape or a.shape[0] != b.shape[1]:
                raise ValueError(f"the LoRA matrices of {name} do not fit its shape")
            scaled = b.float() * _scale(config, name, len(a))
            lora[name] = a.to(*self._kind), scaled.to(*self._kind)
        return lora

    def use(self, loras: list[Lora | None]) -> None:
        """Sets the adapter of each row."""
        self._active = []
        for lora in {id(lora): lora for lora in loras if lora}.values():
            rows = [row for row, other in enumerate(loras) if other is lora]
            self._active.append((lora, None if len(rows) == len(loras) else torch.tensor(rows)))

    def _add(self, name: str, layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        for lora, rows in self._active:
            if name in lora:
                a, b = lora[name]
                if rows is None:
                    output += linear(linear(inputs[0], a), b)
                else:
                    output[rows] += linear(linear(inputs[0][rows], a), b)


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha: float = next(matching, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
