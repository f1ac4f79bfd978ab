"""Shares a replica's device memory between weights, adapters and sequences.

The sizes are estimates from the model's config, which is all there is before a download.
"""

from __future__ import annotations

from dataclasses import dataclass

from rollpool.common.model_config import ConfigJson

GIB = 2**30
VALUE_BYTES = 2  # engines serve in 16 bits, even weights that were saved in 32
# What vLLM takes of a device by default.
OWN_SHARE = 0.92
# A colocated engine leaves room for what the trainer keeps on the device while it samples.
COLOCATED_SHARE = 0.4
# Activations, CUDA graphs and logits, on each device.
OVERHEAD_BYTES = 3 * GIB
# A colocated engine's share grows until it has at least this much on each device for sequences.
LEAST_CACHE_BYTES = 4 * GIB
# vLLM's default of one adapter in a batch would make jobs take turns.
MAX_BATCH_ADAPTERS = 8
MAX_HOST_ADAPTERS = 32
# Of the memory that the weights leave.
ADAPTERS_SHARE = 0.2
HOST_ADAPTERS_BYTES = 16 * GIB
# A batch is allowed as many sequences as fit at this length.
SHORT_SEQUENCE_TOKENS = 512
LEAST_SEQUENCES = 16
# What a recurrent layer keeps for each sequence, where the config does not tell.
RECURRENT_STATE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    token_bytes: int  # of KV cache
    sequence_bytes: int  # of recurrent state
    rank_bytes: int  # of one adapter slot, for each unit of rank


@dataclass(frozen=True)
class MemoryPlan:
    memory_share: float = OWN_SHARE
    batch_adapters: int = MAX_BATCH_ADAPTERS
    host_adapters: int = MAX_HOST_ADAPTERS
    sequences: int = 0  # 0 leaves it to the engine
    cache_tokens: int | None = None  # 0 if the weights alone do not fit; None if it is not known


def footprint(config: ConfigJson) -> Footprint | None:
    """None if the config leaves out a size."""
    layers, hidden = config.count("num_hidden_layers"), config.count("hidden_size")
    heads, experts = config.count("num_attention_heads"), config.experts
    inner = (experts and config.count("moe_intermediate_size")) or config.count("intermediate_size")
    if not (layers and hidden and heads and inner):
        return None
    head = config.count("head_dim") or hidden // heads
    queries, keys = heads * head, (config.count("num_key_value_heads") or heads) * head
    copies = max(experts, 1)
    values = layers * (2 * hidden * (queries + keys) + 3 * copies * hidden * inner)
    values += config.vocab_size * hidden * (1 if config.tied else 2)
    value_bytes = {"": VALUE_BYTES, "fp8": 1}.get(config.quantization, 0.6)

    state, attending = 0, layers
    if config.hybrid_attention:
        sizes = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
        state = 4 * config.count(sizes[0]) * config.count(sizes[1]) * config.count(sizes[2])
        state = state or RECURRENT_STATE_BYTES
        attending = list(config.text.get("layer_types") or ()).count("full_attention") or layers
    latent = config.count("kv_lora_rank")
    cached = latent + config.count("qk_rope_head_dim") if latent else 2 * keys
    adapted = 4 * hidden + 2 * (queries + keys) + 3 * copies * (hidden + inner)
    return Footprint(
        weights_bytes=int(values * value_bytes),
        token_bytes=attending * cached * VALUE_BYTES,
        sequence_bytes=layers * state,
        rank_bytes=layers * adapted * VALUE_BYTES,
    )


def plan(
    model: Footprint | None, devices_bytes: list[int], *, rank: int, colocated: bool
) -> MemoryPlan:
    """`rank` is that of an adapter slot; 0 in a full pool. A device's memory is 0 if unknown."""
    share = COLOCATED_SHARE if colocated else OWN_SHARE
    count, device_bytes = len(devices_bytes), min(devices_bytes, default=0)
    if model is None or not device_bytes:
        return MemoryPlan(share)
    taken_bytes = model.weights_bytes + count * OVERHEAD_BYTES
    needed_share = (taken_bytes / count + LEAST_CACHE_BYTES) / device_bytes
    share = round(min(max(share, needed_share), OWN_SHARE), 2)
    spare_bytes = max(share * count * device_bytes - taken_bytes, 0)

    slot_bytes = rank * model.rank_bytes
    batch = _fit(ADAPTERS_SHARE * spare_bytes, slot_bytes, 1, MAX_BATCH_ADAPTERS)
    host = _fit(HOST_ADAPTERS_BYTES, slot_bytes, batch, MAX_HOST_ADAPTERS)
    cache_bytes = max(spare_bytes - batch * slot_bytes, 0)
    short_bytes = model.sequence_bytes + SHORT_SEQUENCE_TOKENS * model.token_bytes
    most = 1024 if device_bytes >= 70 * GIB else 256  # vLLM's own defaults
    sequences = _fit(cache_bytes, short_bytes, LEAST_SEQUENCES, most)
    cache_tokens = int(cache_bytes // model.token_bytes)
    return MemoryPlan(share, batch, host, sequences if sequences < most else 0, cache_tokens)


def _fit(room_bytes: float, each_bytes: int, least: int, most: int) -> int:
    return max(least, min(int(room_bytes // each_bytes), most)) if each_bytes else most
