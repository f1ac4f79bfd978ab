"""The bounds on what callers may ask for. The config's `limits` section sets them."""

from __future__ import annotations

from dataclasses import dataclass

from rollpool.common.errors import invalid

MIB = 2**20
GIB = 2**30

BASE_REVISION = "base"
DEFAULT_DEADLINE_S = 3600.0
# The only values that vLLM takes for --max-lora-rank.
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True, slots=True)
class Limits:
    max_n: int = 1024
    max_batch_requests: int = 4096
    max_batch_bytes: int = 64 * MIB
    max_result_bytes: int = 256 * MIB  # judged before generating, from n and max_tokens
    max_pending_requests: int = 200_000  # for each job, like the next two
    max_pending_prompt_bytes: int = 2 * GIB
    max_stored_result_bytes: int = 4 * GIB
    max_id_length: int = 128
    result_ttl_s: float = 600.0
    job_lease_s: float = 3600.0


def check_id(field: str, value: str, limits: Limits, *, required: bool = True) -> None:
    """Any text is a valid id, up to a length."""
    if required and not value:
        raise invalid(f"{field} is empty")
    if len(value) > limits.max_id_length:
        raise invalid(f"{field} has {len(value)} characters; the limit is {limits.max_id_length}")
