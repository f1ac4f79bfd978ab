"""The layers of a base model on which vLLM computes an adapter as PEFT does."""

from dataclasses import dataclass

from rollpool.common.model_config import ConfigJson
from rollpool.common.weights.refusal import broken
from rollpool.pool_manager.weights import tensor_names as names
from rollpool.pool_manager.weights.adapter_settings import MERGE_WAY
from rollpool.pool_manager.weights.base_model import Layout
from rollpool.pool_manager.weights.experts import DOWN, GATE_UP

# Models whose class in vLLM lists `embedding_modules`. One without them fails such an adapter.
ADAPTABLE_VOCABULARY = ("llama", "mixtral", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe")
UNSERVED_MODULES = {
    "kv_b_proj": "vLLM folds that layer into its attention as it starts, without any adapter",
    "conv1d": "vLLM adapts no convolutions",
}
# A quantized layer keeps its matrix under another name.
MATRIX_SUFFIXES = (".weight", ".qweight", ".weight_packed")


@dataclass(frozen=True)
class Layer:
    name: str  # as in the base model's files
    shape: tuple[int, int] | None  # outputs and inputs; unknown where quantization packs them
    experts: int = 0  # how many matrices of that shape are fused in it
    is_embedding: bool = False


def adaptable_layers(base: Layout, tied: bool, transposed: bool) -> dict[str, Layer]:
    """By common name. Experts are also listed fused, as transformers holds them."""
    model = ConfigJson(base.config)
    layers, blocks = {}, set()
    for name, tensor in base.tensors.items():
        if names.is_spare(names.common_name(name), model):
            continue
        if name.endswith(MATRIX_SUFFIXES) and len(tensor.shape) >= 2:
            module, (rows, columns) = name.rpartition(".")[0], tensor.shape[:2]
            embeds = names.is_embedding(name)
            shape = (columns, rows) if transposed or embeds else (rows, columns)
            layers[module] = Layer(module, shape if tensor.is_float else None, is_embedding=embeds)
        if ".experts." in name:
            blocks.add(name.partition(".experts.")[0] + ".experts")
    for block in blocks:
        layers |= _fused_experts(block, model)
    if tied and (embedding := names.find_embedding(base.tensors, model)):
        head, (rows, columns) = names.head_name(embedding), base.tensors[embedding].shape
        module = head.removesuffix(".weight")
        layers[module] = Layer(module, (rows, columns))
    return {names.common_name(name): layer for name, layer in layers.items()}


def has_vocabulary(module: str) -> bool:
    return module.rpartition(".")[2] == names.HEAD or names.is_embedding(f"{module}.weight")


def check_served(module: str, model: ConfigJson) -> None:
    kind = module.rpartition(".")[2]
    reason = UNSERVED_MODULES.get(kind)
    if has_vocabulary(module) and model.model_type not in ADAPTABLE_VOCABULARY:
        reason = f"embeddings and heads are served only for {', '.join(ADAPTABLE_VOCABULARY)}"
    if reason:
        raise broken(
            f"The adapter is for {module!r}, but {reason}. Train with exclude_modules=[{kind!r}], "
            + MERGE_WAY
        )


def _fused_experts(block: str, model: ConfigJson) -> dict[str, Layer]:
    hidden = model.count("hidden_size")
    inner = model.count("moe_intermediate_size", "intermediate_size")
    shapes = {f"{block}.{GATE_UP}": (2 * inner, hidden), f"{block}.{DOWN}": (hidden, inner)}
    return {name: Layer(name, shape, model.experts or 1) for name, shape in shapes.items()}
