"""The type to which a trainer may round its weights, because engines would do the same."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from rollpool.common.model_config import ConfigJson
from rollpool.common.weights.tensor_file import ITEM_BYTES
from rollpool.pool_manager.weights import tensor_names as names
from rollpool.pool_manager.weights.base_model import Layout

# As configs and vLLM's --dtype name them.
_NAMED = {"bfloat16": "BF16", "float16": "F16", "half": "F16", "float32": "F32", "float": "F32"}
_DTYPE_FLAG = re.compile(r"--dtype[= ](\w+)")


def served_type(layout: Layout, engine_args: Iterable[str], reported: Collection[str]) -> str:
    """`reported` is what nodes say of their engines; "" leaves it to the flags or the model."""
    model = ConfigJson(layout.config)
    sizes = Counter[str]()
    for tensor in layout.tensors.values():
        sizes[tensor.dtype] += tensor.size_bytes
    commonest = max(sizes, key=sizes.__getitem__, default="")
    if model.quantization or commonest not in _NAMED.values():
        return ""
    keys = ("dtype", "torch_dtype")
    configured = (str(config.get(key)) for config in (model.whole, model.text) for key in keys)
    usual = {commonest, *(_NAMED[each] for each in configured if each in _NAMED)}
    flagged = {
        _NAMED[each] for each in _DTYPE_FLAG.findall(" ".join(engine_args)) if each in _NAMED
    }
    types = flagged | set(reported)
    if not types or ("" in types and not flagged):
        types |= usual
    types.discard("")
    return types.pop() if len(types) == 1 else "F32"  # which holds each of the others exactly


def wider_tensors(layout: Layout, dtype: str) -> list[str]:
    """Those few that a model keeps more exact than the rest, such as a router's bias."""
    floats = {name: each for name, each in layout.tensors.items() if each.is_float}
    largest = max(floats.values(), key=lambda each: each.size_bytes, default=None)
    if not dtype or not largest:
        return []
    width = max(ITEM_BYTES[dtype], ITEM_BYTES[largest.dtype])
    wider = (name for name, each in floats.items() if ITEM_BYTES[each.dtype] > width)
    return sorted(names.common_name(name).removeprefix("model.") for name in wider)
