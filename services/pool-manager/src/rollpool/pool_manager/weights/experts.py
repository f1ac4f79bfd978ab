"""Experts are saved one by one or fused, and the store holds them as the base model does.

transformers fuses a layer's experts into `gate_up_proj` of [experts, 2 x inner, hidden] and
`down_proj` of [experts, hidden, inner]. Each expert's matrices lie whole and in turn in those, the
gate before the up, so either form is made of ranges of the other's bytes.
"""

from collections.abc import Mapping

from rollpool.common.weights.tensor_file import TensorType
from rollpool.pool_manager.weights.plan import ByteRange, Planned

GATE_UP, DOWN = "gate_up_proj", "down_proj"
FUSED_FROM = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}


def regroup(given: Mapping[str, Planned], wanted: Mapping[str, TensorType]) -> dict[str, Planned]:
    """`given`, with experts in the form that `wanted` has. What does not fit stays as it is."""
    result = dict(given)
    for name, fused in given.items():
        parts = _parts(name, fused.type, len(wanted)) if name not in wanted else {}
        if parts and all(part in wanted and part not in given for part in parts):
            source = result.pop(name).pieces[0].name
            for index, (part, tensor) in enumerate(parts.items()):
                size = tensor.size_bytes
                result[part] = Planned(tensor, (ByteRange(source, index * size, size),))
    for name, tensor in wanted.items():
        parts = _parts(name, tensor, len(given)) if name not in given else {}
        found = [given[part] for part in parts if part in given]
        types = {each.type for each in found}
        if len(found) == len(parts) and len(types) == 1:
            (part_type,) = types
            if part_type.shape == next(iter(parts.values())).shape:
                pieces = tuple(result.pop(part).pieces[0] for part in parts)
                result[name] = Planned(TensorType(part_type.dtype, tensor.shape), pieces)
    return result


def _parts(name: str, fused: TensorType, max_experts: int) -> dict[str, TensorType]:
    """The matrices in a fused tensor, in the order of their bytes; none for any other tensor."""
    block, _, kind = name.rpartition(".")
    if not block.endswith(".experts") or kind not in FUSED_FROM or len(fused.shape) != 3:
        return {}
    experts, rows, columns = fused.shape
    projections = FUSED_FROM[kind]
    if experts > max_experts or rows % len(projections):
        return {}
    part = TensorType(fused.dtype, (rows // len(projections), columns))
    return {f"{block}.{i}.{each}.weight": part for i in range(experts) for each in projections}
