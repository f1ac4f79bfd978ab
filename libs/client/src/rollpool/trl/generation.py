"""Samples for a `GRPOTrainer`, with its own prompts, and compares the logprobs with its model's.

TRL calls its `rollout_func` for first turns, on all ranks together. It asks its `vllm_generation`
for the turns after a tool's answer, and reads a sampler's logprobs only if it has one. `Generation`
is both.
"""

from __future__ import annotations

import collections
import itertools
import math
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from rollpool.client.job import Job
from rollpool.client.results import LogprobsMode, Sequence
from rollpool.client.steps import Gap, checked_tolerance, held_sequences
from rollpool.client.verify import Verification, evaluating
from rollpool.common.errors import invalid
from rollpool.common.seeds import derive_seed
from rollpool.trl import settings
from rollpool.trl.weights import PublishCallback, on_every_rank

# Of each rank's batch. Their forward pass is what the check costs a step.
COMPARED_SEQUENCES = 4
# A batch's few tokens are a noisy measure, so only a gap of this many tolerances ends a run.
BATCH_TOLERANCES = 5


class Generation:
    def __init__(
        self, job: Job, overrides: Mapping[str, Any], tolerance: float | None, *, strict: bool
    ) -> None:
        self._job, self._overrides = job, overrides
        self._tolerance, self._strict = checked_tolerance(tolerance), strict
        self._lenient = not strict and tolerance is None
        self._widest_gap = BATCH_TOLERANCES * self._tolerance  # that a run goes on with
        self._trainer: Any = None
        self._checked: tuple[PublishCallback, int] | None = None  # the era of the last full check
        self._revision = ""
        self._options: dict[str, Any] = {}
        self._mode: LogprobsMode | None = None
        self._context = 0
        # At this revision, in training and in evaluation. So a resumed run has the same seeds.
        self._calls: collections.Counter[bool] = collections.Counter()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        if trainer is not self._trainer:
            self._join(trainer)
        self._options = settings.sampling(trainer, self._overrides)
        self._hold()
        settings.check_logprobs(trainer, self._options, self._mode, strict=self._strict)
        prompt_ids: list[list[int]] = []
        sequences: list[Sequence] = []

        def sample_own() -> None:
            _check_text(prompts)
            prompt_ids.extend(list(map(int, ids)) for ids in trainer._tokenize_prompts(prompts)[0])
            sequences.extend(self._sample(prompt_ids))

        on_every_rank(sample_own)
        self._compare(prompt_ids, sequences)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [sequence.token_ids.tolist() for sequence in sequences],
            "logprobs": [sequence.logprobs.tolist() for sequence in sequences],
            "revision": [self._revision] * len(sequences),
        }

    def generate(self, prompts: list[list[int]], images: Any, **_: Any) -> tuple[Any, ...]:
        """A turn of TRL's tool loop, which ranks take on their own."""
        if images and any(images):
            raise invalid("a tool has answered with an image, and Rollpool samples only from text")
        sequences = self._sample(prompts)
        completion_ids = [sequence.token_ids.tolist() for sequence in sequences]
        logprobs = [sequence.logprobs[:, None].tolist() for sequence in sequences]
        return prompts, completion_ids, logprobs, None, None

    def sync_weights(self) -> None:
        """TRL asks for this only when its step changes. `__call__` misses no other change."""

    @property
    def llm(self) -> Any:
        """Where the tool loop reads the context, to leave out an answer that would not fit."""
        config = SimpleNamespace(max_model_len=self._context)
        return SimpleNamespace(llm_engine=SimpleNamespace(model_config=config))

    def _join(self, trainer: Any) -> None:
        settings.check_trainer(trainer, strict=self._strict)
        settings.warn_of_dropout(trainer)
        if not trainer.args.use_vllm:  # or else TRL keeps a vLLM of its own in step, for its tools
            trainer.use_vllm, trainer.vllm_mode = True, "colocate"
            trainer.vllm_generation, trainer._last_loaded_step = self, -1
        self._trainer = trainer

    def _hold(self) -> None:
        """Publishes the weights if they have changed, and checks them if not by a step."""
        trainer, model = self._trainer, self._trainer.model
        callbacks = trainer.callback_handler.callbacks
        ours = (each for each in callbacks if isinstance(each, PublishCallback))
        callback = next((each for each in ours if each._job.uid == self._job.uid), None)
        if callback is None:
            raise invalid("add PublishCallback(job), with the same job, to the trainer's callbacks")
        # A schedule-free optimizer has `eval`, which puts its averaged weights in the model.
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        averaged = not model.training and hasattr(optimizer, "eval")
        last, self._revision = self._revision, callback._hold(trainer.state, model, averaged)
        if self._revision != last:
            self._calls.clear()
        if self._checked != (callback, callback._era):
            self._calls.clear()
            self._check_start(self._probe())
            # A replica has answered, so the pool knows its context by now.
            contexts = self._job.info().max_context, self._job.pool().max_context
            longest = model.config.get_text_config().max_position_embeddings
            self._context = min(filter(None, contexts), default=longest)
            self._checked = callback, callback._era

    def _check_start(self, gap: Gap) -> None:
        """When lenient, it allows a quantized engine's moderate gap, and any on a simulated one."""
        if not self._lenient:
            gap.check(self._revision, self._tolerance)
            return
        if {replica.engine for replica in self._job.pool().replicas} - {""} == {"sim"}:
            self._widest_gap = math.inf
        if gap.check(self._revision, self._widest_gap) > self._tolerance:
            warnings.warn(
                f"the sampler's logprobs are {gap.mean:.3g} a token from the model's, which is "
                "right only if its engine is quantized or simulated. Give rollout_func a tolerance "
                "to make that an error",
                stacklevel=2,
            )

    def _sample(self, prompts: list[list[int]]) -> list[Sequence]:
        trainer, options = self._trainer, dict(self._options)
        training = trainer.model.training
        self._calls[training] += 1
        place = trainer.state.global_step, trainer.args.process_index, training
        root = derive_seed(options.pop("seed", trainer.args.seed), *place, self._calls[training])
        most = options.pop("max_tokens", None)
        futures = []
        try:
            # TRL repeats each prompt, once for each completion. Each run of repeats is one request.
            for index, (ids, repeats) in enumerate(itertools.groupby(prompts)):
                fits = most is not None and len(ids) + most <= self._context
                options |= {"n": len(list(repeats)), "max_tokens": most if fits else None}
                options |= {"revision": self._revision, "seed": derive_seed(root, index)}
                futures.append(self._job.sample(ids, **options))
            results = [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()
        return [each for result in results for each in held_sequences(result, self._revision)]

    def _compare(self, prompts: list[list[int]], sequences: list[Sequence]) -> None:
        trainer = self._trainer
        if settings.unlike_trainer(trainer, self._options, self._mode):
            gap = self._probe()
        else:
            pairs = list(zip(prompts, sequences, strict=True))
            # Every rank makes as many forward passes, as FSDP needs.
            pairs = pairs[:: max(len(pairs) // COMPARED_SEQUENCES, 1)][:COMPARED_SEQUENCES]
            with torch.no_grad(), evaluating(trainer.model):
                own = Gap.joined(self._gap(ids, sequence) for ids, sequence in pairs)
            gap = Gap.joined(on_every_rank(lambda: own))
        metrics = trainer._metrics["train" if trainer.model.training else "eval"]
        metrics["rollpool/logprob_gap"].append(gap.mean)
        metrics["rollpool/logprob_gap_max"].append(gap.widest)
        gap.check(self._revision, self._widest_gap)

    def _gap(self, prompt: list[int], sequence: Sequence) -> Gap:
        trainer, tokens = self._trainer, sequence.token_ids.tolist()
        ids = torch.tensor([prompt + tokens], device=trainer.accelerator.device)
        own, *_ = trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, torch.ones_like(ids), len(tokens)
        )
        return Gap.between(sequence.logprobs, own[0].tolist())

    def _probe(self) -> Gap:
        """The gap on samples with neutral settings, as `job.verify` takes them."""
        check = Verification(self._trainer.model, {"revision": self._revision})
        result = self._job.sample(check.prompt, **check.options).result()
        self._mode = result.logprobs_mode
        own = check.measure(result)
        return Gap.joined(on_every_rank(lambda: own))


def _check_text(prompts: list[Any]) -> None:
    messages = [each for prompt in prompts if not isinstance(prompt, str) for each in prompt]
    contents = [each["content"] for each in messages if isinstance(each.get("content"), list)]
    if kinds := {part["type"] for content in contents for part in content} - {"text"}:
        raise invalid(
            f"a prompt has {', '.join(sorted(kinds))}, and Rollpool samples only from text"
        )
