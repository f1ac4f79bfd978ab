"""An adapter passes only if every engine computes with it what its trainer did.

It is stored in PEFT's layout, under the base model's names. The stored config is rebuilt from what
was checked, so an engine that goes by the config and one that goes by the tensors agree.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from rollpool.common.model_config import ConfigJson
from rollpool.common.weights.refusal import broken, listed, resized
from rollpool.common.weights.stored import ADAPTER_WEIGHTS
from rollpool.common.weights.tensor_file import TensorType
from rollpool.pool_manager.weights import tensor_names as names
from rollpool.pool_manager.weights.adapter_layers import (
    Layer,
    adaptable_layers,
    check_served,
    has_vocabulary,
)
from rollpool.pool_manager.weights.adapter_settings import MERGE_WAY, AdapterSettings
from rollpool.pool_manager.weights.base_model import BaseModel, Layout
from rollpool.pool_manager.weights.experts import DOWN, GATE_UP
from rollpool.pool_manager.weights.plan import Origin, Planned, StagingPlan

PREFIX = "base_model.model."
_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_COPY = re.compile(r"base_model\.model\.(.+?)(?:\.base_layer)?\.weight")
_SINGLE_EXPERT = re.compile(r"(.+\.experts\.)\d+\.([^.]+)")

Pair = dict[str, Planned]  # its "A" and "B" matrices


@dataclass(frozen=True)
class _Adapted:
    layer: Layer
    name: str  # as stored
    pair: Pair
    rank: int
    alpha: float


def plan_adapter(
    config: Mapping[str, Any],
    tensors: Mapping[str, TensorType],
    base: BaseModel,
    layout: Layout,
    max_rank: int,
) -> StagingPlan:
    settings, model = AdapterSettings(config), ConfigJson(layout.config)
    _check_rank("The adapter's rank", settings.rank, max_rank)
    pairs, copies = _read_names(tensors, settings)
    originals = _originals(copies, base, layout)
    # A text prompt never reaches a tower, so the adapter computes the same without that part.
    published = names.by_common_name(pairs)
    published = {key: name for key, name in published.items() if not names.is_spare(key, model)}
    if not published:
        raise broken(f"The adapter is only for {listed(pairs)}, which text prompts never reach.")

    layers = adaptable_layers(layout, base.tied, settings.transposed)
    if unknown := [name for common, name in published.items() if common not in layers]:
        raise broken(
            f"The adapter is for modules that match no layer of the base model: {listed(unknown)}."
            + names.prefix_hint(unknown, layers)
        )
    adapted = {}
    for common, name in published.items():
        check_served(name, model)
        adapted[common] = _adapt(name, pairs[name], layers[common], settings, max_rank)
    _check_single_experts(adapted, layers)
    _check_complete(settings, adapted, layers)
    modules = [*adapted.values(), *_idle_halves(adapted, layers, settings)]
    planned = {_tensor_name(each, side): each.pair[side] for each in modules for side in "AB"}
    warnings = tuple(settings.base_warnings(base.name))
    return StagingPlan(
        _stored_config(settings, modules), planned, warnings=warnings, copies=originals
    )


def _read_names(
    tensors: Mapping[str, TensorType], settings: AdapterSettings
) -> tuple[dict[str, Pair], dict[str, TensorType]]:
    """Each module's matrices, and the whole embeddings or heads that PEFT saved beside them."""
    if not tensors:
        raise broken(f"{ADAPTER_WEIGHTS} holds no tensors. Gather a sharded model before saving.")
    pairs: dict[str, Pair] = {}
    copies = {}
    for name, tensor in tensors.items():
        if match := _MATRIX.fullmatch(name):
            if not tensor.is_float:
                raise broken(
                    f"Tensor {name!r} has the type {tensor.dtype}; it must be a float type."
                )
            pair = pairs.setdefault(_parameter(match[1], settings), {})
            if pair.setdefault(match[2] or match[3], new := Planned.whole(name, tensor)) != new:
                raise broken(f"Tensor {name!r} is in the adapter under another name too.")
        elif (match := _COPY.fullmatch(name)) and has_vocabulary(match[1]) and tensor.shape[1:]:
            copies[name] = tensor
        else:
            raise broken(
                f"Tensor {name!r} is not named like base_model.model.<module>.lora_A.weight (or "
                "lora_B). Save the adapter with PEFT's save_pretrained."
            )
    return pairs, copies


def _parameter(module: str, settings: AdapterSettings) -> str:
    """PEFT wraps fused experts once for each parameter, and saves the wrappers' names."""
    if module.endswith(".experts.base_layer"):
        return f"{module.removesuffix('.base_layer')}.{GATE_UP}"
    if not module.endswith(".experts"):
        return module
    targets = [
        each for each in (GATE_UP, DOWN) if _is_in(f"{module}.{each}", settings.target_parameters)
    ]
    return f"{module}.{GATE_UP if targets == [GATE_UP] else DOWN}"


def _originals(copies: Mapping[str, TensorType], base: BaseModel, layout: Layout) -> dict[str, str]:
    """The base model's tensor that engines use in place of each copy."""
    if not copies:
        return {}
    in_base = names.by_common_name(layout.tensors)
    if base.tied and (embedding := names.find_embedding(layout.tensors, ConfigJson(layout.config))):
        in_base[names.common_name(names.head_name(embedding))] = embedding
    originals = {}
    for name, tensor in copies.items():
        original = in_base.get(
            names.common_name(name.removeprefix(PREFIX).replace(".base_layer", ""))
        )
        if not original or layout.tensors[original].shape[1:] != tensor.shape[1:]:
            raise broken(f"Tensor {name!r} is a copy of no embedding or head of the base model.")
        if (rows := layout.tensors[original].shape[0]) != tensor.shape[0]:
            raise broken(resized(name, tensor.shape[0], rows))
        originals[name] = original
    return originals


def _adapt(
    name: str, pair: Pair, layer: Layer, settings: AdapterSettings, max_rank: int
) -> _Adapted:
    for side in "AB":
        if side not in pair:
            raise broken(f"The adapter has no lora_{side} for {name!r}, only the other half.")
    # A router is a bare parameter, which patterns know by its full name.
    is_bare = _is_in(f"{name}.weight", settings.target_parameters)
    rank, alpha = settings.rank_and_alpha(f"{name}.weight" if is_bare else name)
    # PEFT gives the fused gate and up the ranks of both, and engines leave room for that.
    fused = 2 if layer.experts and name.endswith(GATE_UP) else 1
    _check_rank(f"The rank of {name!r}", rank, max_rank, fused)
    found = {side: each.type.shape for side, each in pair.items()}
    shape = layer.shape or ((*found["B"], 0)[0], (0, *found["A"])[-1])
    for side, expected in _shapes(shape, rank, layer.experts).items():
        if found[side] != expected:
            raise broken(
                f"lora_{side} of {name!r} has the shape {list(found[side])}; rank {rank} "
                f"on this base model needs {list(expected)}."
            )
    return _Adapted(layer, names.stored_name(name, layer.name), pair, rank, alpha)


def _shapes(shape: tuple[int, int], rank: int, experts: int) -> dict[str, tuple[int, int]]:
    outputs, inputs = shape
    width = rank * (experts or 1)
    return {"A": (width, inputs), "B": (outputs, width)}


def _check_rank(what: str, rank: int, max_rank: int, fused: int = 1) -> None:
    if rank > fused * max_rank:
        times = "twice " if fused > 1 else ""
        raise broken(f"{what} is {rank}, over {times}the job's max_lora_rank of {max_rank}.")


def _check_single_experts(adapted: Mapping[str, _Adapted], layers: Collection[str]) -> None:
    """vLLM stacks a layer's experts, so they must all be there and alike."""
    ranks: dict[str, dict[str, int]] = defaultdict(dict)  # by layer, then by projection
    for name, each in adapted.items():
        match = _SINGLE_EXPERT.fullmatch(name)
        if match and ranks[match[1]].setdefault(match[2], each.rank) != each.rank:
            raise broken(
                f"The rank of {name!r} is not that of its layer's other experts, which vLLM cannot "
                f"serve. Train them with one rank, {MERGE_WAY}"
            )
    singles = filter(None, map(_SINGLE_EXPERT.fullmatch, layers))
    if missing := [match[0] for match in singles if match[1] in ranks and match[0] not in adapted]:
        raise broken(
            f"vLLM adapts all projections of all experts of a layer or none, and the adapter lacks "
            f"{listed(missing)}. Train those too, {MERGE_WAY}"
        )
    if ranks and any(each.layer.experts for each in adapted.values()):
        raise broken("The adapter has both fused and single experts. Save it with one of the two.")


def _check_complete(
    settings: AdapterSettings, adapted: Collection[str], layers: Mapping[str, Layer]
) -> None:
    """Catches a save that lost layers, where the config says plainly which there should be."""
    if settings.narrowed:
        return
    modules = tuple(map(names.common_name, settings.target_modules))
    parameters = tuple(map(names.common_name, settings.target_parameters))
    # transformers fuses the experts of a mixture as it loads them, so modules do not reach those.
    wanted = [
        name
        for name, layer in layers.items()
        if not _SINGLE_EXPERT.fullmatch(name)
        and _is_in(name, parameters if layer.experts else modules)
    ]
    if missing := [name for name in wanted if name not in adapted]:
        raise broken(f"The adapter has no tensors for its target modules {listed(missing)}.")


def _idle_halves(
    adapted: Mapping[str, _Adapted], layers: Mapping[str, Layer], settings: AdapterSettings
) -> list[_Adapted]:
    """vLLM needs both parameters of fused experts adapted, so one that is not gets zeros."""
    blocks = {name.rpartition(".")[0] for name, each in adapted.items() if each.layer.experts}
    idle = {f"{block}.{kind}" for block in blocks for kind in (GATE_UP, DOWN)} - adapted.keys()
    halves = []
    for layer in (layers[name] for name in sorted(idle)):
        shapes = _shapes(layer.shape or (0, 0), settings.rank, layer.experts)
        pair = {
            side: Planned.whole("", TensorType("BF16", shape), Origin.ZEROS)
            for side, shape in shapes.items()
        }
        halves.append(_Adapted(layer, layer.name, pair, settings.rank, settings.alpha))
    return halves


def _tensor_name(module: _Adapted, side: str) -> str:
    name = module.name
    if module.layer.is_embedding:
        return f"{PREFIX}{name}.lora_embedding_{side}"
    if module.layer.experts:
        block, _, kind = name.rpartition(".")
        name = f"{block}.base_layer" if kind == GATE_UP else block
    return f"{PREFIX}{name}.lora_{side}.weight"


def _stored_config(settings: AdapterSettings, modules: Collection[_Adapted]) -> dict[str, Any]:
    special = {
        "target_parameters": sorted(each.name for each in modules if each.layer.experts),
        "rank_pattern": _pattern({each.name: each.rank for each in modules}, settings.rank),
        "alpha_pattern": _pattern({each.name: each.alpha for each in modules}, settings.alpha),
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "use_rslora": settings.rslora,
        "fan_in_fan_out": settings.transposed,
        "bias": "none",
        "target_modules": sorted(each.name for each in modules if not each.layer.experts),
    } | {key: value for key, value in special.items() if value}


def _pattern(values: Mapping[str, float], usual: float) -> dict[str, float]:
    """One key for each unusual value, which spells out the stored names that have it."""
    named = defaultdict(list)
    for name, value in sorted(values.items()):
        if value != usual:
            named[value].append(re.escape(name))
    return {"|".join(each): value for value, each in named.items()}


def _is_in(name: str, targets: Collection[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))
