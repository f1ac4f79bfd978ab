"""A full checkpoint passes only if it replaces every weight that sampling uses, shape for shape.

An engine keeps the architecture that it started with and takes only tensors from a checkpoint, so
the stored config, names and layout are the base model's.
"""

from collections.abc import Mapping
from typing import Any

from rollpool.common.model_config import COMPARED_SETTINGS, ConfigJson
from rollpool.common.weights.refusal import broken, listed, resized
from rollpool.common.weights.stored import MODEL_CONFIG
from rollpool.common.weights.tensor_file import ITEM_BYTES, TensorType
from rollpool.pool_manager.weights import tensor_names as names
from rollpool.pool_manager.weights.base_model import Layout
from rollpool.pool_manager.weights.experts import regroup
from rollpool.pool_manager.weights.plan import Origin, Planned, StagingPlan, Tie
from rollpool.pool_manager.weights.positions import differences

SCALE_SUFFIXES = ("_scale", "_scale_inv")
UNQUANTIZED_WAY = (
    "Create the job on the unquantized (bf16) base model and publish bf16 weights without scales. "
    "To sample in FP8, give the agent --engine-arg=--quantization=fp8_per_tensor."
)


def plan_full_model(
    config: Mapping[str, Any], tensors: Mapping[str, TensorType], base: Layout, tied: bool
) -> StagingPlan:
    model = ConfigJson(base.config)
    _check_settings(ConfigJson(config), model)
    _check_scales(tensors)
    in_base = names.by_common_name(name for name in base.tensors if not names.is_buffer(name))
    published = names.by_common_name(name for name in tensors if not names.is_buffer(name))
    expected = {common: base.tensors[name] for common, name in in_base.items()}
    given = {common: Planned.whole(name, tensors[name]) for common, name in published.items()}
    given = regroup(given, expected)

    tied_pair = None
    if tied and (name := names.find_embedding(base.tensors, model)):
        embedding, head = tied_pair = (
            names.common_name(name),
            names.common_name(names.head_name(name)),
        )
        in_base[head], expected[head] = names.head_name(name), expected[embedding]
        # vLLM on a CPU keeps its old output head unless the checkpoint spells the new one out.
        if matrix := given.get(embedding) or given.get(head):
            given = dict.fromkeys(tied_pair, matrix) | given
    for common in expected.keys() - given.keys():
        if names.is_spare(common, model):
            given[common] = Planned.whole(in_base[common], expected[common], Origin.BASE_MODEL)

    if fault := _mismatch({common: each.type for common, each in given.items()}, expected):
        if model.quantization:
            fault = (
                f"The base model is quantized ({model.quantization}), and the checkpoint is not in "
                f"its form. {UNQUANTIZED_WAY} {fault}"
            )
        raise broken(fault)

    stored = {
        key: names.stored_name(published.get(key, name), name) for key, name in in_base.items()
    }
    planned = {stored[common]: given[common] for common in sorted(given)}
    planned |= {
        key: Planned.whole(key, each) for key, each in tensors.items() if names.is_buffer(key)
    }
    if not tied_pair:
        return StagingPlan(base.config, planned)
    return StagingPlan(_untied(base.config), planned, Tie(*(stored[each] for each in tied_pair)))


def _mismatch(given: Mapping[str, TensorType], expected: Mapping[str, TensorType]) -> str:
    if unknown := given.keys() - expected.keys():
        hint = names.prefix_hint(unknown, expected)
        return f"The checkpoint has tensors that the base model lacks: {listed(unknown)}.{hint}"
    if missing := expected.keys() - given.keys():
        return f"The checkpoint lacks tensors of the base model: {listed(missing)}."
    for name, tensor in given.items():
        wanted = expected[name]
        if tensor.shape != wanted.shape:
            has_vocabulary = names.is_embedding(name) or name == f"{names.HEAD}.weight"
            if has_vocabulary and wanted.shape[1:] and tensor.shape[1:] == wanted.shape[1:]:
                return resized(name, tensor.shape[0], wanted.shape[0])
            return (
                f"Tensor {name!r} has the shape {list(tensor.shape)}; "
                f"the base model has {list(wanted.shape)}."
            )
        if tensor.dtype != wanted.dtype and not (tensor.is_float and wanted.is_float):
            return (
                f"Tensor {name!r} has the type {tensor.dtype}; the base model has {wanted.dtype}."
            )
    return ""


def _check_scales(tensors: Mapping[str, TensorType]) -> None:
    """An engine would round such a weight to FP8, and multiply it by a scale that is not its."""
    for name, tensor in tensors.items():
        if tensor.is_float and ITEM_BYTES[tensor.dtype] > 1 and len(tensor.shape) > 1:
            for scale in (name + suffix for suffix in SCALE_SUFFIXES):
                if scale in tensors:
                    raise broken(
                        f"Tensor {name!r} is {tensor.dtype}, but its FP8 scale {scale!r} is left "
                        f"over. {UNQUANTIZED_WAY}"
                    )


def _check_settings(config: ConfigJson, base: ConfigJson) -> None:
    for key in COMPARED_SETTINGS:
        ours, theirs = _setting(config, key), _setting(base, key)
        if None not in (ours, theirs) and ours != theirs:
            raise _differs(key, ours, theirs)
    if difference := next(differences(config.whole, base.whole), None):
        raise _differs(*difference)


def _differs(key: str, ours: object, theirs: object) -> Exception:
    return broken(
        f"{MODEL_CONFIG} has {key} = {ours!r}, but engines run the base model's {theirs!r}."
    )


def _setting(config: ConfigJson, key: str) -> object:
    if key == "model_type":
        return config.model_type or None
    rope = config.text.get("rope_parameters")  # where transformers 5 keeps rope_theta
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else None
    return config.text.get(key, rope.get(key) if isinstance(rope, dict) else None)


def _untied(config: Mapping[str, Any]) -> dict[str, Any]:
    untied = {**config, "tie_word_embeddings": False}
    if isinstance(config.get("text_config"), dict):
        untied["text_config"] = _untied(config["text_config"])
    return untied
