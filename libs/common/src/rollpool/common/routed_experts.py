"""The trace of which experts each token was routed to, as arrays and as packed bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollpool.common.model_config import ConfigJson
from rollpool.v1.sampling_pb2 import RoutedExperts

FLAG = "--enable-return-routed-experts"

_CHOSEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")


def row_type(config: ConfigJson) -> np.dtype[Any] | None:
    """One token's ids, by layer and expert. None if the config does not tell of any experts."""
    shape = config.count("num_hidden_layers"), config.count(*_CHOSEN_KEYS)
    if not (config.experts and all(shape)):
        return None
    return np.dtype(("<u1" if config.experts <= 256 else "<u2", shape))


def row_bytes(config: ConfigJson) -> int:
    row = row_type(config)
    return 0 if row is None else row.itemsize


def pack(rows: NDArray[Any], start: int) -> RoutedExperts:
    _, layers, chosen = rows.shape
    return RoutedExperts(
        expert_ids=rows.tobytes(),
        start=start,
        layers=layers,
        experts_per_token=chosen,
        id_bytes=rows.itemsize,
    )


def unpack(trace: RoutedExperts) -> NDArray[np.unsignedinteger[Any]]:
    """A writable copy."""
    ids = np.frombuffer(bytearray(trace.expert_ids), f"<u{trace.id_bytes}")
    return ids.reshape(-1, trace.layers, trace.experts_per_token)


def end_of(trace: RoutedExperts) -> int:
    """The position after its last token."""
    size = trace.layers * trace.experts_per_token * trace.id_bytes
    return trace.start + len(trace.expert_ids) // size
