"""Runs the simulated core on the real clock, with vLLM's traps and the faults that are armed."""

import asyncio
import hashlib
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from numpy.typing import NDArray

from rollpool.common.model_config import ConfigJson
from rollpool.engine.adapters import ResidentAdapters, read_config
from rollpool.engine.guide import Guides
from rollpool.engine.model import Model, read_tokenizer_eos
from rollpool.engine.protocol import NO_LOGPROB, Drawn, EngineError, Ranked
from rollpool.engine.sequence import Adapter, Sequence
from rollpool.engine.settings import EngineSettings
from rollpool.engine.sim import core, steering, weights
from rollpool.engine.sim.faults import Faults, Kind

# Steps are due on an absolute clock, so a late one is made up for, but not one later than this.
MAX_LAG_S = 0.1
# How often a stalled engine looks whether it may go on.
STALL_S = 0.02
SEQUENCE_FAULTS: tuple[Kind, ...] = ("nan_logprob", "abort", "no_finish_reason", "stall")
HAND_OVER_FIELDS = ("remote_block_ids", "remote_engine_id", "remote_host", "remote_port")


class SimBackend:
    def __init__(self, settings: EngineSettings) -> None:
        folder = Path(settings.model)
        model = Model()
        if (folder / "config.json").exists():
            eos = read_tokenizer_eos(Path(settings.tokenizer or folder))
            model = Model.read(folder, ConfigJson.read(folder), eos)
            model = replace(model, eos_ids=model.eos_ids or Model.eos_ids)
        self.model = model.with_context(settings.max_model_len, settings.sim_costs.kv_tokens)
        if settings.enable_return_routed_experts:
            model.check_experts()
        self.guides = Guides(self._read_tokenizer)
        self.faults = Faults(settings.sim_faults)
        self._settings = settings
        self._tensors = weights.read_model(settings.model)
        # vLLM on a CPU keeps a packed copy of a tied head, which its weight checker cannot see.
        self._unchecked = {weights.HEAD} if weights.lacks_head(folder) else set()
        self._adapters = ResidentAdapters(settings.resident_adapters, self._read_adapter)
        self._core = core.Core(
            self.model,
            settings.sim_costs,
            settings.sim_lengths,
            weights=self.fingerprint,
            max_sequences=settings.max_num_seqs,
            max_adapters=settings.max_loras,
            adapter_weights=self._adapters.get,
        )
        self.batch = self._core.batch
        connector = (settings.kv_transfer_config or {}).get("kv_connector", "")
        self._hands_over = connector.startswith("Nixl")
        self._id = str(uuid.uuid4())
        # Sequences that stop at their `stall_at` for a fault to strike.
        self._doomed: dict[Sequence, Kind] = {}
        self._due_s = 0.0

    @property
    def fingerprint(self) -> int:
        return weights.of_tensors(self._tensors)

    async def start(self) -> None:
        await self.delay("slow_start")
        if fault := self.faults.strike("fail_start"):
            raise RuntimeError(fault.message)

    async def delay(self, kind: Kind) -> None:
        if fault := self.faults.strike(kind):
            await asyncio.sleep(fault.seconds)

    def arm(self, faults: Faults) -> None:
        """Replaces the faults. Stalls end, and one with no count catches what is already here."""
        self.faults = faults
        for sequence, kind in list(self._doomed.items()):
            if kind == "stall":
                self._spare(sequence)
        if (stall := faults.armed.get("stall")) and stall.count is None:
            for sequence, progress in self._core.progress.items():
                self._doomed[sequence], progress.stall_at = "stall", stall.after_tokens

    def add(self, sequence: Sequence) -> None:
        received = self._receive(sequence)
        if not self._core.progress:
            self._due_s = time.monotonic()
        progress = self._core.add(sequence)
        progress.received = received
        for kind in SEQUENCE_FAULTS if self.faults.armed else ():
            if fault := self.faults.strike(kind):
                self._doomed[sequence] = kind
                progress.stall_at = fault.after_tokens + (kind == "nan_logprob")
                break

    def remove(self, sequence: Sequence) -> None:
        self._doomed.pop(sequence, None)
        self._core.remove(sequence)

    async def step(self, admit: bool) -> list[Sequence]:
        seconds = self._core.begin_step(admit)
        self._check_poison()
        now = time.monotonic()
        self._due_s = max(self._due_s, now - MAX_LAG_S) + seconds
        await asyncio.sleep(max(0, self._due_s - now) if seconds else 0)
        if self._hands_over:
            self._offer()
        changed = self._core.end_step()
        if self._doomed:
            changed = list(dict.fromkeys(changed + self._strike_sequences()))
        if not changed and self.batch.running:
            await asyncio.sleep(STALL_S)
        return changed

    def decode(self, tokens: list[int], skip_special: bool) -> str:
        return core.decode(tokens)

    def routed_experts(self, sequence: Sequence) -> NDArray[Any]:
        read = sequence.prompt + sequence.tokens[:-1]
        return steering.routed(read, self.model.check_experts(), self.model.experts)

    def clear_cache(self) -> None:
        if not self.faults.strike("keep_cache"):
            self._core.cache.clear()

    async def reload(self, path: str) -> None:
        """Like vLLM on a CPU, keeps the old value of any tensor that the checkpoint lacks.

        That includes the output head of a checkpoint with tied embeddings.
        """
        old = self._tensors
        self._hold(dict.fromkeys(old, weights.digest(("broken", self.fingerprint))))
        await self.delay("slow_load")
        if fault := self.faults.strike("fail_load"):
            raise RuntimeError(fault.message)
        if self.faults.strike("keep_weights"):
            self._hold(old)
        elif path == self._settings.model and not any(Path(path).glob("*.safetensors")):
            self._hold(weights.read_model(path))
        elif not any(Path(self._settings.model).glob("*.safetensors")):
            await asyncio.to_thread(weights.read_tensors, Path(path))
            self._hold(await asyncio.to_thread(weights.read_model, path))
        else:
            self._hold(old | await asyncio.to_thread(weights.read_tensors, Path(path)))

    async def checksums(self) -> dict[str, str]:
        return {
            name: hashlib.sha256(repr(checksum).encode()).hexdigest()
            for name, checksum in self._tensors.items()
            if name not in self._unchecked
        }

    async def zero_weights(self) -> None:
        checked = self._tensors.keys() - self._unchecked
        self._hold(self._tensors | dict.fromkeys(checked, weights.ALL_ZERO))

    async def load_adapter(self, adapter: Adapter) -> None:
        await self.delay("slow_load")
        if fault := self.faults.strike("fail_load"):
            raise RuntimeError(fault.message)
        self._adapters.get(adapter)

    async def sleep(self, level: int) -> None:
        if self.faults.strike("lose_weights") or level == 2:
            self._hold(dict.fromkeys(self._tensors, weights.digest(("lost", self.fingerprint))))

    async def wake(self) -> None:
        self._due_s = time.monotonic()

    def _hold(self, tensors: weights.Tensors) -> None:
        self._tensors = tensors
        self._core.set_weights(self.fingerprint)

    def _read_tokenizer(self) -> LLTokenizer:
        path = Path(self._settings.tokenizer or self._settings.model) / "tokenizer.json"
        if not path.exists():
            raise EngineError(400, "sim takes a constraint only on a folder with a tokenizer.json")
        return LLTokenizer(path.read_text("utf-8"), self.model.vocab_size, self.model.eos_ids[0])

    def _read_adapter(self, adapter: Adapter) -> int | None:
        read_config(adapter.path, self._settings.max_lora_rank)
        return weights.read_adapter(adapter.path)

    def _check_poison(self) -> None:
        poison = self.faults.armed.get("poison")
        found = poison and any(poison.token in sequence.prompt for sequence in self.batch.running)
        if found and (fault := self.faults.strike("poison")):
            raise RuntimeError(fault.message)

    def _spare(self, sequence: Sequence) -> None:
        del self._doomed[sequence]
        if not sequence.done:
            self._core.progress[sequence].stall_at = None

    def _strike_sequences(self) -> list[Sequence]:
        """A sequence that ends before its fault is due gets the fault at its end."""
        ended = []
        for sequence, kind in list(self._doomed.items()):
            if not sequence.done:
                due = len(sequence.tokens) == self._core.progress[sequence].stall_at
                if kind == "stall" or not due:
                    continue
            self._spare(sequence)
            if kind == "nan_logprob" and sequence.drawn:
                token = sequence.tokens[-1]
                top = [Ranked(token, NO_LOGPROB, None)]
                sequence.drawn[-1] = Drawn(token, NO_LOGPROB, None, top)
            elif kind in ("abort", "no_finish_reason"):
                if not sequence.done:
                    self._core.remove(sequence)
                sequence.finish("abort" if kind == "abort" else None)
                ended.append(sequence)
        return ended

    def _offer(self) -> None:
        """The block ids stand for the KV itself: they say which weights and prompt made it."""
        for sequence in self.batch.running:
            if sequence.kv_received.get("do_remote_decode") and not sequence.kv_offered:
                blocks = [self._core.progress[sequence].weights, weights.digest(sequence.prompt)]
                sequence.kv_offered = {
                    "do_remote_prefill": True,
                    "do_remote_decode": False,
                    "remote_block_ids": [blocks],
                    "remote_engine_id": self._id,
                    "remote_request_id": uuid.uuid4().hex,
                    "remote_host": self._settings.host,
                    "remote_port": self._settings.port,
                    "tp_size": self._settings.tensor_parallel_size,
                    "remote_num_tokens": len(sequence.prompt),
                }

    def _receive(self, sequence: Sequence) -> int | None:
        params: dict[str, Any] = sequence.kv_received
        if not (self._hands_over and params.get("do_remote_prefill")):
            return None
        if missing := [name for name in HAND_OVER_FIELDS if params.get(name) is None]:
            raise EngineError(400, f"kv_transfer_params lacks {', '.join(missing)}.")
        match params["remote_block_ids"]:
            case [[int(source), int(prompt)]] if prompt == weights.digest(sequence.prompt):
                return source
        raise EngineError(400, "kv_transfer_params.remote_block_ids are not those of this prompt.")
