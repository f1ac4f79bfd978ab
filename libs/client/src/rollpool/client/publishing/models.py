"""Gives of a live model what its `save_pretrained` would write, or of its active adapter."""

from __future__ import annotations

import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rollpool.client.publishing.tensors import adapter_name, named_tensors, plain_name
from rollpool.common.errors import invalid
from rollpool.common.model_config import ConfigJson
from rollpool.common.weights.folder import GENERATION_CONFIG
from rollpool.common.weights.refusal import broken, listed, resized
from rollpool.common.weights.stored import ADAPTER_CONFIG, MODEL_CONFIG

_LAYER = re.compile(r".*?\.\d+\.")

# Gives a tensor whole, from the part of it that this rank holds.
Gather = Callable[[Any], Any]


class Checkpoint(NamedTuple):
    files: dict[str, bytes]
    tensors: Iterator[tuple[str, Any]]
    vocab_size: int = 0  # of the model that an adapter is on, if that is known
    wider_patterns: tuple[str, ...] = ()  # of the tensors that stay float32 in any model's type

    def check(self, tuning: str, vocab_size: int) -> None:
        if ADAPTER_CONFIG in self.files and tuning == "full":
            raise broken(
                "These weights are an adapter, but the job's tuning is full. Merge it into the "
                "model first (merge_and_unload), or create the job with tuning='lora'."
            )
        if ADAPTER_CONFIG not in self.files and tuning == "lora":
            raise broken(
                "The job's tuning is lora, but these weights are no adapter. Publish the PEFT "
                "model, give adapter_config= with an adapter's tensors, or use tuning='full'."
            )
        if self.vocab_size and vocab_size and self.vocab_size != vocab_size:
            raise broken(resized("embed_tokens.weight", self.vocab_size, vocab_size))


def is_model(weights: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(weights, torch.nn.Module)


def unwrap(model: Any) -> Any:
    """The model inside DDP and `torch.compile`."""
    nn = sys.modules["torch"].nn
    parallel = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    inner = dict(model.named_children()).get("module" if parallel else "_orig_mod")
    return model if inner is None else unwrap(inner)


def read_tensors(tensors: Iterable[Any], adapter_config: Any, gather: Gather) -> Checkpoint:
    named = ((plain_name(name), gather(each)) for name, each in named_tensors(tensors))
    if adapter_config is None:
        return Checkpoint({}, named)
    renamed = ((adapter_name(name), each) for name, each in named)
    return Checkpoint({ADAPTER_CONFIG: _adapter_json(adapter_config)}, renamed)


def read_model(model: Any, gather: Gather) -> Checkpoint:
    model = unwrap(model)
    _check_sharding(model)
    tensor = sys.modules["torch"].Tensor
    entries = model.state_dict(keep_vars=True).items()
    state = {plain_name(name): each for name, each in entries if isinstance(each, tensor)}
    files = {}
    for name, attribute in (MODEL_CONFIG, "config"), (GENERATION_CONFIG, "generation_config"):
        if to_json := getattr(getattr(model, attribute, None), "to_json_string", None):
            files[name] = to_json().encode()
    if (active := _active_adapter(model)) is None:
        saved = _as_saved(model, _untied(state), gather)
        return Checkpoint(files, saved, wider_patterns=_always_float32(model))
    _check_frozen(state, model.peft_config)
    own = re.compile(rf"\.lora_\w+\.{re.escape(active)}(\.|$)")
    tensors = {name: each for name, each in state.items() if own.search(name)}
    vocab_size = ConfigJson(json.loads(files.get(MODEL_CONFIG, "{}"))).count("vocab_size")
    return read_tensors(tensors, model.peft_config[active], gather)._replace(vocab_size=vocab_size)


def _check_sharding(model: Any) -> None:
    if any(hasattr(each, "ds_id") for each in model.parameters()):
        kind = "DeepSpeed's ZeRO-3"
    elif any(hasattr(each, "_fsdp_wrapped_module") for each in model.modules()):
        kind = "FSDP1"
    else:
        return
    raise invalid(f"the model is sharded by {kind}; use FSDP2, or pass its gathered tensors")


def _active_adapter(model: Any) -> str | None:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    if tuners is None or not getattr(model, "peft_config", None):
        return None
    layers = [each for each in model.modules() if isinstance(each, tuners.BaseTunerLayer)]
    if not layers:  # prompt tuning, or an adapter that has been merged and unloaded
        return model.active_adapter if hasattr(model, "get_base_model") else None
    active = {name for each in layers if not each.disable_adapters for name in each.active_adapters}
    if len(active) != 1:
        raise invalid(
            f"the model's active adapters are {sorted(active)}, and engines serve exactly one; "
            "choose it with set_adapter, outside disable_adapter"
        )
    return str(active.pop())


def _check_frozen(state: Mapping[str, Any], adapters: Iterable[str]) -> None:
    names = set(adapters)
    trained = [name for name, each in state.items() if each.requires_grad]
    if outside := [name for name in trained if names.isdisjoint(name.split("."))]:
        raise broken(
            f"The model trains {listed(outside)} beside its adapter, and engines would keep the "
            "base model's. Freeze them, or publish the merged model to a job with tuning='full'."
        )


def _always_float32(model: Any) -> tuple[str, ...]:
    """transformers holds these in float32, such as a router's bias, even if its files did not."""
    globs = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return tuple(each.replace("*", ".*") for each in globs)


def _untied(state: dict[str, Any]) -> dict[str, Any]:
    """Leaves out a head that is the embedding under another name."""
    first = {id(each): name for name, each in reversed(state.items())}
    return {
        name: each
        for name, each in state.items()
        if first[id(each)] == name or not name.endswith("lm_head.weight")
    }


def _as_saved(model: Any, state: dict[str, Any], gather: Gather) -> Iterator[tuple[str, Any]]:
    """transformers renames, joins or cuts some tensors as it loads them, and undoes that to save.

    A model that needs it is gathered a layer at a time, since one saved tensor may take several.
    """
    loading = sys.modules.get("transformers.core_model_loading")
    if loading and hasattr(model, "save_pretrained"):
        empty = sys.modules["torch"].empty
        shapes = {name: empty(each.shape, device="meta") for name, each in state.items()}
        saved = loading.revert_weight_conversion(model, shapes)
        if any(saved.get(name) is not each for name, each in shapes.items()):
            for _, names in itertools.groupby(state, _layer_of):
                layer = {name: gather(state[name].detach()) for name in names}
                yield from loading.revert_weight_conversion(model, layer).items()
            return
    for name, each in state.items():
        yield name, gather(each)


def _layer_of(name: str) -> str:
    match = _LAYER.match(name)
    return match[0] if match else name


def _adapter_json(config: Any) -> bytes:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    try:
        return json.dumps({**settings}, default=sorted).encode()  # PEFT keeps targets in a set
    except (TypeError, ValueError) as error:
        raise invalid(
            f"adapter_config must be a PEFT config, or a mapping of JSON values ({error})"
        ) from error
