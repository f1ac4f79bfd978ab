"""The model that transformers loads, on its device, with the adapters that may be applied to it."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from rollpool.engine.adapters import ResidentAdapters
from rollpool.engine.local.lora import Lora, LoraHooks
from rollpool.engine.local.lora_files import read_lora
from rollpool.engine.local.routes import ExpertRoutes
from rollpool.engine.sequence import Adapter, Sequence
from rollpool.engine.settings import EngineSettings

# transformers' other kinds of attention leave out soft caps, or refuse sinks.
EXACT_ATTENTION = "eager"


class Network:
    def __init__(
        self, settings: EngineSettings, folder: Path, routed_row: np.dtype[Any] | None
    ) -> None:
        """`routed_row` is set if it is to note the routed experts."""
        # Those of the last forward pass: [row, token, layer, expert].
        self.routed: NDArray[Any] | None = None
        self._routed_row = routed_row
        self._settings = settings
        self._folder = folder
        self._device = torch.accelerator.current_accelerator(True) or torch.device("cpu")
        on_cpu = self._device.type == "cpu"
        self._dtype: Any = "float32" if settings.dtype == "auto" and on_cpu else settings.dtype
        self._attention = EXACT_ATTENTION
        self.adapters = ResidentAdapters(settings.resident_adapters, self._read_adapter)
        self.load(folder)

    def load(self, folder: Path) -> None:
        """Changes nothing unless the checkpoint is whole."""
        has_config = (folder / "config.json").exists()
        config = AutoConfig.from_pretrained(folder if has_config else self._folder)
        causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        loader: Any = AutoModelForCausalLM if causal else AutoModelForImageTextToText
        module, report = loader.from_pretrained(
            folder,
            config=config,
            dtype=self._dtype,
            attn_implementation=self._attention,
            use_safetensors=True,
            output_loading_info=True,
        )
        if missing := report["missing_keys"]:
            raise ValueError(f"the checkpoint lacks {', '.join(sorted(missing))}")
        for parameter in module.parameters():  # off the files' memory maps: they may change
            parameter.data = parameter.data.to(self._device, copy=True)
        self._module = module.to(self._device).eval()
        self._dtype = module.dtype  # later checkpoints are cast to the first one's type
        self._hooks = LoraHooks(self._module)
        self._routes = None if self._routed_row is None else ExpertRoutes(module, self._routed_row)

    def use_attention(self, name: str) -> None:
        self._attention = name
        self._module.set_attn_implementation(name)

    def lora(self, sequence: Sequence) -> Lora | None:
        return self.adapters.get(sequence.adapter) if sequence.adapter else None

    def forward(
        self,
        tokens: list[list[int]],
        positions: Tensor,
        loras: list[Lora | None],
        keep: int,
        **cache: Any,
    ) -> tuple[Tensor, Any]:
        """Each row's last `keep` logits, in float32 on the CPU, and transformers' cache if used."""
        self._hooks.use(loras)
        output = self._module(
            input_ids=torch.tensor(tokens, device=self._device),
            position_ids=positions.to(self._device),
            logits_to_keep=keep,
            **cache,
        )
        if self._routes:
            self.routed = self._routes.take(len(tokens))
        return output.logits[:, -keep:].float().cpu(), output.get("past_key_values")

    def checksums(self) -> dict[str, str]:
        return {
            name: hashlib.sha256(weight.data.cpu().flatten().view(torch.uint8).numpy()).hexdigest()
            for name, weight in self._module.named_parameters()
        }

    def zero(self) -> None:
        for weight in self._module.parameters():
            weight.data.zero_()

    def sleep(self) -> None:
        self._module.to("cpu")
        if self._device.type != "cpu":
            getattr(torch, self._device.type).empty_cache()

    def wake(self) -> None:
        self._module.to(self._device)

    def _read_adapter(self, adapter: Adapter) -> Lora:
        lora = read_lora(adapter, self._hooks.modules, self._settings)
        return lora.to(self._device, self._dtype)
