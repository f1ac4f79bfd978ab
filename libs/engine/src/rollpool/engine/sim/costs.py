"""The constants of the simulated engine. Each is also a `--sim-*` flag.

The defaults are estimates for an 8B model on an H100, with token counts divided by 8.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    step_s: float = 6e-3
    sequence_s: float = 27e-6
    kv_token_s: float = 400e-9
    prefill_token_s: float = 30e-6
    # Every step's time is divided by this.
    speed: float = 1.0
    # Steps take no time.
    instant: bool = False
    # What the running sequences may hold together, prompts included.
    kv_tokens: int = 1_048_576
    # What the prefix cache keeps, beside that.
    cache_tokens: int = 1_048_576

    def of_step(self, running: int, held_tokens: int, prefilled_tokens: int) -> float:
        if self.instant:
            return 0.0
        return (
            self.step_s
            + self.sequence_s * running
            + self.kv_token_s * held_tokens
            + self.prefill_token_s * prefilled_tokens
        ) / self.speed


@dataclass(frozen=True)
class Lengths:
    """A sample has `median * exp(G + S)` tokens: G is normal by prompt, and S by sample."""

    median: float = 250.0
    group_sigma: float = 0.8
    sample_sigma: float = 0.3
    min: int = 8
    max: int = 2048
