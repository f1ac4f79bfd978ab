"""Makes a step's tokens, the fast way if it suits the model. It changes no sequence.

One thread calls it, and nothing else touches the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollpool.engine.local import sampling
from rollpool.engine.local.batched import Batched, try_batching
from rollpool.engine.local.network import Network
from rollpool.engine.local.plain import Plain
from rollpool.engine.protocol import Drawn, Ranked
from rollpool.engine.sequence import Sequence
from rollpool.engine.settings import EngineSettings


class Decoder(Protocol):
    """Holds the state of running sequences, and gives the logits of their next tokens."""

    # If the network notes them, the routed experts of the tokens that each sequence was just fed.
    routed: dict[Sequence, NDArray[Any]]

    def advance(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        """Feeds its last token to each of these that it holds, and forgets all others."""

    def start(self, sequence: Sequence) -> tuple[Tensor, int]:
        """Prefills a sequence and holds it. Also gives how many of its tokens were cached."""

    def score(self, sequence: Sequence) -> Iterator[Tensor]:
        """The logits behind each prompt token after the first."""

    def clear_cache(self) -> None: ...


@dataclass
class Outcome:
    drawn: Drawn
    # Set by a prefill only.
    cached_tokens: int | None = None
    prompt_logprobs: list[list[Ranked]] | None = None
    routed: NDArray[Any] | None = None


class Runner:
    def __init__(
        self, settings: EngineSettings, folder: Path, routed_row: np.dtype[Any] | None
    ) -> None:
        self._processed = settings.logprobs_mode == "processed_logprobs"
        self.network = Network(settings, folder, routed_row)
        plain = Plain(self.network)
        # One token shows what the model keeps for a sequence.
        with torch.inference_mode():
            _, cache = plain.forward([0], 0, None, None, 1)
            if not (layers := getattr(cache, "layers", None)):
                raise ValueError("the local engine runs only models that use transformers' cache")
            self.batches = try_batching(self.network, layers)
        attending = [layer for layer in layers if getattr(layer, "keys", None) is not None]
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in attending)
        self.kv_tokens = max(1, settings.kv_cache_memory_bytes // max(1, token_bytes))
        self._decoder: Decoder = Batched(self.network, self.kv_tokens) if self.batches else plain

    def reload(self, folder: Path) -> None:
        self.network.load(folder)
        self.clear_cache()

    def clear_cache(self) -> None:
        self._decoder.clear_cache()

    def sleep(self) -> None:
        """Sequences that are kept are computed again after waking."""
        self.step([])
        self.clear_cache()
        self.network.sleep()

    def step(self, sequences: list[Sequence]) -> dict[Sequence, Outcome]:
        """Gives every sequence its next token, after a prefill for those that are new."""
        with torch.inference_mode():
            held = self._decoder.advance(sequences)
            outcomes = {
                sequence: Outcome(sampling.draw(sequence, held[sequence], self._processed))
                if sequence in held
                else self._start(sequence)
                for sequence in sequences
            }
        while self._decoder.routed:
            sequence, routed = self._decoder.routed.popitem()
            outcomes[sequence].routed = routed
        return outcomes

    def _start(self, sequence: Sequence) -> Outcome:
        scores, count = None, sequence.params.prompt_logprobs
        if count is not None and not sequence.tokens:
            rows = zip(sequence.prompt[1:], self._decoder.score(sequence), strict=True)
            scores = [sampling.rank(token, row.log_softmax(0), count) for token, row in rows]
        logits, cached = self._decoder.start(sequence)
        return Outcome(sampling.draw(sequence, logits, self._processed), cached, scores)
