"""Drives a back end: one step or one change of weights at a time, and none while paused."""

import asyncio
import random
from typing import Any, Protocol

from numpy.typing import NDArray

from rollpool.engine.batch import Batch
from rollpool.engine.guide import Guides
from rollpool.engine.model import Model
from rollpool.engine.protocol import EngineError, GenerateRequest
from rollpool.engine.sequence import Adapter, Sequence
from rollpool.engine.settings import EngineSettings


class Backend(Protocol):
    model: Model
    batch: Batch
    guides: Guides

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    async def step(self, admit: bool) -> list[Sequence]:
        """Gives the sequences that grew or ended. An exception kills the engine."""

    def decode(self, tokens: list[int], skip_special: bool) -> str: ...

    def routed_experts(self, sequence: Sequence) -> NDArray[Any]:
        """Token by layer by expert, for its prompt and all that it has made but the last."""

    def clear_cache(self) -> None: ...

    async def reload(self, path: str) -> None: ...

    async def checksums(self) -> dict[str, str]:
        """A SHA-256 in hex for each parameter's name."""

    async def zero_weights(self) -> None: ...

    async def load_adapter(self, adapter: Adapter) -> None: ...

    async def sleep(self, level: int) -> None: ...

    async def wake(self) -> None: ...


class ServedCall:
    """The sequences of one HTTP request. `news` is set when it has something to send."""

    def __init__(self, id: str, interval: int | None) -> None:
        self.id = id
        # Tokens in a chunk after the first, or None if only the end matters.
        self.interval = interval
        # How many tokens of each sequence have been sent.
        self.sent: dict[Sequence, int] = {}
        self.news = asyncio.Event()

    def next_chunk_end(self, sequence: Sequence) -> int:
        sent = self.sent[sequence]
        return sent + self.interval if sent and self.interval else 1


class Engine:
    def __init__(self, settings: EngineSettings, backend: Backend) -> None:
        self.settings = settings
        self.backend = backend
        self.version = "default"
        self.adapters: dict[str, Adapter] = {}
        # vLLM's pause mode, while paused or asleep.
        self.paused: str | None = None
        self.asleep = False
        self.dead = False
        # Every sequence that has not ended.
        self._calls: dict[Sequence, ServedCall] = {}
        self._weights_path = settings.model
        self._seeds = random.Random(settings.seed)
        self._device = asyncio.Lock()
        self._work = asyncio.Event()
        self._drained = asyncio.Event()

    async def run(self) -> None:
        """Steps until the back end fails, and then fails every call."""
        batch = self.backend.batch
        try:
            while True:
                if not batch.running:
                    self._drained.set()
                if not self._has_work():
                    self._work.clear()
                    await self._work.wait()
                    continue
                async with self._device:
                    if self._has_work():
                        self._deliver(await self.backend.step(admit=not self.paused))
        finally:
            self.dead = True
            self._drained.set()
            for call in self._calls.values():
                call.news.set()

    def check_alive(self) -> None:
        if self.dead:
            raise EngineError(500, "EngineCore encountered an issue. See the engine's log.")

    def find_adapter(self, model: str | None) -> Adapter | None:
        if model and model not in self.adapters and model not in self.settings.names:
            names = ", ".join(self.settings.names)
            message = f"The model `{model}` does not exist. Valid aliases: {names}."
            raise EngineError(404, message, "model")
        return self.adapters.get(model or "")

    async def start(
        self, call: ServedCall, request: GenerateRequest, adapter: Adapter | None
    ) -> None:
        """Queues the request's sequences. The caller must `abort` the call when it leaves."""
        self._check(request)
        params, guide = request.sampling_params, None
        if params.structured_outputs:
            guide = await asyncio.to_thread(self.backend.guides.compile, params.structured_outputs)
        self.check_alive()
        seed = self._seeds.getrandbits(63) if params.seed in (None, -1) else params.seed or 0
        for index in range(params.n):
            sequence = Sequence(
                self.backend.model,
                request.token_ids,
                params,
                seed + index,
                adapter=adapter,
                cache_salt=request.cache_salt,
                kv_transfer_params=request.kv_transfer_params,
                guide=guide.copy() if guide else None,
            )
            self.backend.add(sequence)
            call.sent[sequence] = 0
            self._calls[sequence] = call
        self._work.set()

    def abort(self, call: ServedCall) -> None:
        for sequence in call.sent:
            if self._calls.pop(sequence, None):
                sequence.finish("abort")
                self.backend.remove(sequence)
                call.news.set()
                self._work.set()

    def calls(self) -> set[ServedCall]:
        return set(self._calls.values())

    async def pause(self, mode: str, clear_cache: bool) -> None:
        self.paused = mode
        if mode == "abort":
            for call in self.calls():
                self.abort(call)
        if mode == "wait" and self.backend.batch.running:
            self._drained.clear()
            self._work.set()
            await self._drained.wait()
        async with self._device:
            if clear_cache and mode != "keep":
                self.backend.clear_cache()

    def resume(self) -> None:
        self.paused = None
        self._work.set()

    async def reset_cache(self) -> bool:
        async with self._device:
            if idle := not self.backend.batch.running:
                self.backend.clear_cache()
            return idle

    async def sleep(self, level: int, mode: str) -> None:
        await self.pause(mode, clear_cache=level > 0)
        if level > 0 and not self.asleep:
            async with self._device:
                self.asleep = True
                await self.backend.sleep(level)

    async def wake(self) -> None:
        async with self._device:
            if self.asleep:
                await self.backend.wake()
                self.asleep = False

    async def reload(self, path: str | None) -> None:
        """With no path, reads the last one again, as vLLM does even if that one failed."""
        async with self._device:
            self._weights_path = path or self._weights_path
            try:
                await self.backend.reload(self._weights_path)
            except Exception as error:
                raise EngineError(500, f"Call to collective_rpc method failed: {error}") from error

    async def checksums(self) -> dict[str, str]:
        """Named as vLLM names them, by each worker's ranks."""
        async with self._device:
            checksums = await self.backend.checksums()
        return {
            f"dp0:pp0:pcp0:tp{rank}:{name}": checksum
            for rank in range(self.settings.tensor_parallel_size)
            for name, checksum in checksums.items()
        }

    async def zero_weights(self) -> None:
        async with self._device:
            await self.backend.zero_weights()

    async def load_adapter(self, adapter: Adapter) -> None:
        async with self._device:
            try:
                await self.backend.load_adapter(adapter)
            except FileNotFoundError as error:
                message = f"Loading lora {adapter.name} failed: No adapter found for <path>"
                raise EngineError(404, message) from error
            except Exception as error:
                raise EngineError(500, f"Call to add_lora method failed: {error}") from error
        self.adapters[adapter.name] = adapter

    def _has_work(self) -> bool:
        batch = self.backend.batch
        if self.asleep or self.paused == "keep":
            return False
        return bool(batch.running or (batch.waiting and not self.paused))

    def _deliver(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.label(self.version)
            call = self._calls[sequence]
            if sequence.done:
                del self._calls[sequence]
                call.news.set()
            elif call.interval and len(sequence.tokens) >= call.next_chunk_end(sequence):
                call.news.set()

    def _check(self, request: GenerateRequest) -> None:
        model, params, limit = self.backend.model, request.sampling_params, self.settings
        if len(request.token_ids) >= model.context_tokens:
            raise EngineError(
                400,
                f"The decoder prompt (length {len(request.token_ids)}) plus the number of "
                "requested output tokens (at least 1) is longer than the maximum model length "
                f"of {model.context_tokens}.",
            )
        if (highest := max(request.token_ids)) >= model.vocab_size:
            raise EngineError(400, f"Token id {highest} is out of vocabulary")
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            ids = getattr(params, name)
            if ids and (odd := [id for id in ids if not 0 <= id < model.vocab_size]):
                message = f"token_id(s) {odd} in {name} contain out-of-vocab token ids."
                raise EngineError(400, message, name)
        if params.routed_experts_prompt_start > len(request.token_ids):
            message = "routed_experts_prompt_start must be between 0 and the prompt length."
            raise EngineError(400, message, "routed_experts_prompt_start")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > limit.max_logprobs >= 0:
                message = f"Requested {name} of {count}, which is greater than max allowed: "
                raise EngineError(400, f"{message}{limit.max_logprobs}", name)
        if params.n > limit.max_num_seqs:
            message = f"n must be at most the server's max_num_seqs ({limit.max_num_seqs})"
            raise EngineError(400, f"{message}, got {params.n}.")
