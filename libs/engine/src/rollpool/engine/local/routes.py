"""Notes the experts that each layer's router chooses, from what transformers hands its experts."""

import functools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from rollpool.common.routed_experts import FLAG

_EXPERTS = re.compile(r"layers\.(\d+)\.(?:\w+\.)?experts$")


class ExpertRoutes:
    def __init__(self, module: nn.Module, row: np.dtype[Any]) -> None:
        self._row = row
        self._chosen: dict[int, Tensor] = {}  # by layer
        for name, experts in module.named_modules():
            if found := _EXPERTS.search(name):
                experts.register_forward_pre_hook(functools.partial(self._note, int(found[1])))

    def take(self, rows: int) -> NDArray[Any]:
        """Those of the last forward pass: [row, token, layer, expert]. A dense layer has zeros."""
        chosen, self._chosen = self._chosen, {}
        if not chosen:
            raise ValueError(f"{FLAG}: the local engine cannot see this model's router")
        width = self._row.shape[1]
        routed = np.zeros((rows, next(iter(chosen.values())).numel() // width // rows), self._row)
        for layer, ids in chosen.items():
            routed[:, :, layer] = ids.reshape(rows, -1, width).cpu().numpy()
        return routed

    def _note(self, layer: int, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        for ids in arguments[1:2]:
            if not ids.is_floating_point():
                self._chosen[layer] = ids
