"""Schedules for a real model on the event loop, and leaves the model's work to one thread."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import llguidance.hf
import numpy as np
import transformers
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from rollpool.common.model_config import ConfigJson
from rollpool.engine.batch import Batch
from rollpool.engine.guide import Guides
from rollpool.engine.local.runner import Runner
from rollpool.engine.model import Model
from rollpool.engine.sequence import Adapter, Sequence
from rollpool.engine.settings import EngineSettings

log = logging.getLogger("rollpool.engine")

T = TypeVar("T")

# Top-level files only: repositories also hold exports for other runtimes.
TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
HUB_FILES = [*TOKENIZER_FILES, "*.safetensors"]
# A step stops admitting after this many prompt tokens, so that it ends and reports soon.
MAX_STEP_PREFILL_TOKENS = 2048


class LocalBackend:
    def __init__(self, settings: EngineSettings) -> None:
        transformers.logging.disable_progress_bar()
        if settings.tensor_parallel_size > 1:
            raise ValueError("the local engine uses one device: --tensor-parallel-size must be 1")
        self._settings = settings
        self._folder = _find(settings.model, settings.revision, HUB_FILES)
        tokenizer = self._folder
        if settings.tokenizer:
            revision = settings.tokenizer_revision or settings.revision
            tokenizer = _find(settings.tokenizer, revision, TOKENIZER_FILES)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
        # Through transformers, since config.json leaves out what has its default.
        config = ConfigJson(transformers.AutoConfig.from_pretrained(self._folder).to_dict())
        model = Model.read(self._folder, config, self._tokenizer.eos_token_id)
        if (settings.max_model_len or 0) > model.context_tokens:
            raise ValueError(
                f"--max-model-len {settings.max_model_len} is greater than the model's "
                f"max_position_embeddings, {model.context_tokens}"
            )
        self.guides = Guides(self._read_tokenizer)
        routed_row = model.check_experts() if settings.enable_return_routed_experts else None
        self._thread = ThreadPoolExecutor(1, "model")
        self._runner = self._thread.submit(Runner, settings, self._folder, routed_row).result()
        if not self._runner.batches:
            log.info("This model's attention cannot be batched, so sequences run one at a time.")
        self.model = model.with_context(settings.max_model_len, self._runner.kv_tokens)
        self.batch = Batch(settings.max_num_seqs, settings.max_loras, self._runner.kv_tokens)

    def add(self, sequence: Sequence) -> None:
        self.batch.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.batch.remove(sequence)

    async def step(self, admit: bool) -> list[Sequence]:
        self._schedule(admit)
        sequences = list(self.batch.running)
        outcomes = await self._in_thread(lambda: self._runner.step(sequences))
        counters = self.batch.counters
        # The others were aborted meanwhile.
        grown = [sequence for sequence in outcomes if not sequence.done]
        for sequence in grown:
            outcome = outcomes[sequence]
            if outcome.cached_tokens is not None and not sequence.tokens:
                sequence.cached_tokens = outcome.cached_tokens
                sequence.prompt_logprobs = outcome.prompt_logprobs
                counters.looked_up_tokens += len(sequence.prompt)
                counters.cached_tokens += outcome.cached_tokens
            if outcome.routed is not None:  # after a preemption, the earlier rows stay
                sequence.routed.extend(outcome.routed[len(sequence.routed) - sequence.size :])
            sequence.extend([outcome.drawn.token_id], [outcome.drawn], self.decode)
            counters.generated_tokens += 1
            if sequence.done:
                self.batch.remove(sequence)
        return grown

    def decode(self, tokens: list[int], skip_special: bool) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special))

    def routed_experts(self, sequence: Sequence) -> NDArray[Any]:
        return np.stack(sequence.routed)

    def clear_cache(self) -> None:
        self._runner.clear_cache()

    async def reload(self, path: str) -> None:
        folder = self._folder if path == self._settings.model else Path(path)
        if not folder.is_dir():
            raise FileNotFoundError(f"Cannot find any model weights with `{path}`")
        await self._in_thread(lambda: self._runner.reload(folder))

    async def checksums(self) -> dict[str, str]:
        return await self._in_thread(self._runner.network.checksums)

    async def zero_weights(self) -> None:
        await self._in_thread(self._runner.network.zero)

    async def load_adapter(self, adapter: Adapter) -> None:
        await self._in_thread(lambda: self._runner.network.adapters.get(adapter))

    async def sleep(self, level: int) -> None:
        await self._in_thread(self._runner.sleep)

    async def wake(self) -> None:
        await self._in_thread(self._runner.network.wake)

    def _read_tokenizer(self) -> llguidance.LLTokenizer:
        tokenizer: Any = self._tokenizer
        return llguidance.hf.from_tokenizer(tokenizer, max(self.model.vocab_size, len(tokenizer)))

    def _schedule(self, admit: bool) -> None:
        """Every row of the KV store is as long as the longest, and all must fit in its memory."""
        batch = self.batch

        def padded_tokens(*more: Sequence) -> int:
            sizes = [sequence.size for sequence in (*batch.running, *more)]
            return len(sizes) * max(sizes)

        while len(batch.running) > 1 and padded_tokens() > batch.kv_tokens:
            batch.preempt()
            admit = False
        if admit:
            prefilled = 0
            for sequence in batch.admit(lambda new: padded_tokens(new) <= batch.kv_tokens):
                prefilled += sequence.size
                if prefilled >= MAX_STEP_PREFILL_TOKENS:
                    break

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))


def _find(name: str, revision: str | None, files: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(
        snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns=["*/*"])
    )
