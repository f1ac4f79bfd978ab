"""Publishes the weights from verl's training ranks, and checks the first logprobs against theirs.

All ranks gather, the first sends, and all then raise or go on together.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from verl.utils.tensordict_utils import get_tensordict, nested_tensor_from_tensor_list
from verl.workers.rollout.base import BaseRollout

from rollpool.client.job import Job
from rollpool.client.results import Sequence
from rollpool.client.steps import Gap, held_sequences, step_name
from rollpool.client.verify import probe_options
from rollpool.verl.settings import VerlSettings

T = TypeVar("T")

# How long the others wait for the first rank. The trainer's own group may allow only 10 minutes.
_PATIENCE = timedelta(hours=6)
_PROBE_TEXT = "Once"


def connect_rank(process: Any, job: Job, server: Any, settings: VerlSettings) -> None:
    """Runs in a rank's Ray actor, whose workers are the actor and perhaps a critic."""
    for worker in process.worker_dict.values():
        if isinstance(rollout := getattr(worker, "rollout", None), RollpoolRollout):
            rollout.job, rollout.server, rollout.settings = job, server, settings
            rollout.trainer = worker.actor
            # Engines have the base model, so verl need not gather it before the first adapter.
            worker.base_sync_done = True


class RollpoolRollout(BaseRollout):  # type: ignore[misc]
    job: Job
    server: Any
    settings: VerlSettings
    trainer: Any  # verl's TrainingWorker

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        self._resumed = False

    async def resume(self, tags: list[str]) -> None:
        """The samplers have their own GPUs, so there is nothing to wake."""

    async def release(self) -> None:
        """Nor is there anything to put to sleep."""

    async def update_weights(
        self,
        weights: Iterable[tuple[str, Any]],
        peft_config: dict[str, Any] | None = None,
        global_steps: int | None = None,
        **_: Any,
    ) -> None:
        if global_steps is None:  # verl only wakes its engines, after a reward model's turn
            return
        revision = step_name(global_steps)
        send = self.job.publish if self._resumed else self.job.resume
        options: dict[str, Any] = self.settings.publishing | {"adapter_config": peft_config}
        self._on_first_rank(lambda: send(revision, weights, **options), gathering=weights)
        if not self._resumed:
            self._check_logprobs(revision)
            self._resumed = True
        self._on_first_rank(lambda: self._tell_server(global_steps))

    def _tell_server(self, step: int) -> None:
        resumes, eos = self.job._job._courier.resumes, self.model_config.tokenizer.eos_token_id
        self.server.hold.remote(step, resumes, eos).future().result()

    def _check_logprobs(self, revision: str) -> None:
        tokenizer = self.model_config.tokenizer
        # Some models compute nonsense, which rounding then sways, unless a prompt starts with BOS.
        prompt = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        prompt += tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)
        sequences = self._on_first_rank(lambda: self._probe(prompt, revision))
        output = self._infer([[*prompt, *each.token_ids.tolist()] for each in sequences])

        def compare() -> None:
            rows = [row[len(prompt) - 1 : -1].tolist() for row in output["log_probs"].unbind()]
            gap = Gap.joined(map(Gap.between, (each.logprobs for each in sequences), rows))
            mean = gap.check(revision, self.settings.tolerance)
            print(f"Rollpool: {revision} and the trainer differ by {mean:.2g} in logprob a token")

        self._on_first_rank(compare)

    def _probe(self, prompt: list[int], revision: str) -> list[Sequence]:
        options = probe_options(revision, self.settings.job["max_context"] - len(prompt))
        return held_sequences(self.job.sample(prompt, **options).result(), revision)

    def _infer(self, rows: list[list[int]]) -> Any:
        """The forward pass that verl takes for `old_log_probs`. Every rank must run it."""

        def jagged(make: Callable[[list[int]], Any]) -> Any:
            return nested_tensor_from_tensor_list([make(row) for row in rows])

        # With multimodal RoPE, verl gives a token of text its position on four axes.
        axes = (4,) * hasattr(self.model_config.processor, "get_rope_index")
        tensors = {
            "input_ids": jagged(torch.tensor),
            "position_ids": jagged(lambda row: torch.arange(len(row)).expand(*axes, -1)),
            "loss_mask": jagged(lambda row: torch.ones(len(row), dtype=torch.int64)),
        }
        rest = {"temperature": 1.0, "compute_loss": False}
        rest |= {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
        return self.trainer.infer_batch(get_tensordict(tensors, rest))

    def _on_first_rank(self, work: Callable[[], T], gathering: Iterable[Any] = ()) -> T:
        """Every rank gets its result or its error. All of them first go through `gathering`."""
        outcome: list[Any] = [None]
        if distributed.get_rank() == 0:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[0] = error
        collections.deque(gathering, maxlen=0)
        distributed.broadcast_object_list(outcome, src=0, group=self._group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result
