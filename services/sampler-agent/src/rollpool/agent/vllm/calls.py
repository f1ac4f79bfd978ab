"""Turns attempts into engine calls: exact ids, every sampling field explicit, a seed of its own."""

from __future__ import annotations

import hashlib
import struct
from array import array
from dataclasses import dataclass
from typing import Any

import msgspec

from rollpool.agent.vllm.joint import Joint
from rollpool.agent.vllm.profile import Profile
from rollpool.agent.vllm.scores import Scoring
from rollpool.common import routed_experts
from rollpool.common.constraints import constraint_of
from rollpool.common.continuation import why_not_continuable
from rollpool.common.errors import RollpoolError
from rollpool.common.limits import check_known_fields
from rollpool.internal.v1.packed_pb2 import Packed
from rollpool.internal.v1.work_pb2 import Attempt, Start
from rollpool.v1.sampling_pb2 import SampleRequest, Sequence

# At most this many tokens of a sequence die with its replica.
REPORT_INTERVAL_TOKENS = 32
WATCHED_REPORT_INTERVAL_TOKENS = 4
# With min_tokens, vLLM on a GPU dies of over 128 stop tokens, the model's own included.
MAX_BANNED_TOKENS = 120

_FIRST_LEG = {"do_remote_decode": True, "do_remote_prefill": False}
_encode = msgspec.json.Encoder().encode


class Rejected(Exception):
    """The request does not fit the engine."""


@dataclass(slots=True)
class Call:
    request_id: str
    body: bytes
    stream: bool
    budget: int  # the most tokens that count; 0 for scoring and for a first leg
    top_logprobs: int
    prefill_only: bool
    scoring: Scoring | None  # set if the answer must have prompt logprobs
    traceparent: str = ""
    # The positions of the input whose routed experts it must give, before those of its output.
    routed: range | None = None
    joint: Joint | None = None  # set if a stop string may have begun in earlier tokens
    constrained_for: str | None = None  # with a constraint, the request's job


class SharedPrompt:
    """What the attempts of one Start share, worked out once."""

    def __init__(self, start: Start) -> None:
        request = SampleRequest.FromString(start.request)
        self._params = params = request.params
        self.request = request
        self._traceparent = request.traceparent
        packed = Packed.FromString(start.request).token_ids
        self._ids = array("I", packed)
        ids = self._ids.tolist()
        self._highest_id = max(max(ids, default=0), max(params.stop_token_ids, default=0))
        self._prefix = b'{"token_ids":' + _encode(ids)[:-1]
        self._hash = hashlib.sha256(struct.pack("<qQ", params.seed, len(ids)) + packed)

        def given(field: Any, neutral: float) -> Any:
            return getattr(params, field) if params.HasField(field) else neutral

        self._sampling: dict[str, Any] = {
            "n": 1,
            "temperature": given("temperature", 1.0),
            "top_p": given("top_p", 1.0),
            "top_k": max(params.top_k, 0),
            "min_p": params.min_p,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "repetition_penalty": given("repetition_penalty", 1.0),
            "stop": list(params.stop),
            "stop_token_ids": list(params.stop_token_ids),
            "ignore_eos": params.ignore_eos,
            # vLLM lists the sampled token first and then cuts the list, so one more is needed.
            "logprobs": params.top_logprobs + 1 if params.top_logprobs else 0,
            # Text is made only to look for stop strings, which may be special tokens.
            "detokenize": bool(params.stop),
            "skip_special_tokens": False,
            "stream_interval": (
                WATCHED_REPORT_INTERVAL_TOKENS if start.streamed else REPORT_INTERVAL_TOKENS
            ),
        }
        if biases := params.logit_bias:
            self._sampling["logit_bias"] = dict(biases)
            self._highest_id = max(self._highest_id, *biases)
        if allowed := params.allowed_token_ids:
            self._sampling["allowed_token_ids"] = list(allowed)
            self._highest_id = max(self._highest_id, *allowed)
        self._constraint = constraint_of(params)
        self._traced = params.HasField("routed_experts_start")
        self._checked_for: Profile | None = None

    def seed(self, index: int, prior: bytes) -> int:
        digest = self._hash.copy()
        digest.update(struct.pack("<i", index) + prior)
        return int.from_bytes(digest.digest()[:8], "little") >> 1

    def call(self, attempt: Attempt, profile: Profile, model: str) -> Call | None:
        """None if there is nothing left to make. Raises Rejected."""
        params, facts = self._params, profile.facts
        packed_prior = Packed.FromString(attempt.prior).token_ids if attempt.prior else b""
        prior = array("I", packed_prior).tolist()
        scored = params.prompt_logprobs and attempt.index == 0 and not attempt.prefill_only
        budget = self._budget(len(prior), facts.max_context)
        if not budget and not scored and not attempt.prefill_only:
            return None
        self._check_room(len(prior), max(budget, 1), facts.max_context)
        if self._checked_for is not profile:
            self._check_settings(profile)
            self._checked_for = profile
        if attempt.prefill_only:
            budget = 0

        request_id = f"rollpool-{attempt.id:016x}"
        # Only a whole answer carries prompt logprobs or kv_transfer_params.
        stream = not scored and not attempt.prefill_only
        sampling = self._sampling | {
            "max_tokens": max(budget, 1),
            "min_tokens": min(max(params.min_tokens - len(prior), 0), budget),
            "seed": self.seed(attempt.index, packed_prior),
        }
        rest: dict[str, Any] = {
            "model": model,
            "request_id": request_id,
            "stream": stream,
            "cache_salt": f"rollpool-{attempt.digest or 'base'}",
            "sampling_params": sampling,
        }
        if attempt.prefill_only:
            # A first leg that ends on a stop would not keep its KV for the second.
            sampling |= {"ignore_eos": True, "stop": [], "stop_token_ids": []}
            rest["kv_transfer_params"] = _FIRST_LEG
        elif scored:  # the engine must compute the prompt itself, so no KV is handed over
            sampling["prompt_logprobs"] = params.prompt_top_logprobs
        elif attempt.kv_transfer_params:
            rest["kv_transfer_params"] = msgspec.Raw(attempt.kv_transfer_params)
        call = Call(
            request_id, b"", stream, budget, params.top_logprobs, attempt.prefill_only, None,
            self._traceparent,
        )  # fmt: skip
        if scored:
            start, top = params.prompt_logprobs_start, params.prompt_top_logprobs
            call.scoring = Scoring(self._ids, start, top)
        if self._constraint and budget:
            sampling["structured_outputs"] = self._constraint.for_vllm()
            rest["reasoning_ended"] = True  # or a reasoning parser would put the constraint off
            call.constrained_for = self.request.job_id
        if sampling["stop"] and not why_not_continuable(params):
            call.joint = self._joint(prior, sampling["min_tokens"])
        if facts.routed_experts:  # such an engine gives them unasked, so skip all that it can
            start = size = len(self._ids) + len(prior)
            if self._traced and budget:
                start = self._first_untraced(attempt.prior)
                call.routed = range(start, size)
            sampling["routed_experts_prompt_start"] = start
        more_ids = b"," + _encode(prior)[1:-1] if prior else b""
        call.body = b"".join((self._prefix, more_ids, b"],", _encode(rest)[1:]))
        return call

    def _joint(self, prior: list[int], min_tokens: int) -> Joint | None:
        if earlier := self.request.continued_tokens + len(prior):
            return Joint(self._ids.tolist() + prior, earlier, self._params.stop, min_tokens)
        return None

    def _first_untraced(self, prior: bytes) -> int:
        earlier = Sequence.FromString(prior)
        if earlier.HasField("routed_experts"):
            return routed_experts.end_of(earlier.routed_experts)
        return self._params.routed_experts_start

    def _budget(self, prior_count: int, max_context: int) -> int:
        if self._params.HasField("max_tokens"):
            return max(self._params.max_tokens - prior_count, 0)
        room = max_context - len(self._ids) - prior_count
        # A sequence that has filled the context is complete. Less room than that is rejected.
        return 0 if room == 0 and prior_count else max(room, 1)

    def _check_room(self, prior_count: int, new_count: int, max_context: int) -> None:
        if len(self._ids) + prior_count + new_count > max_context:
            raise Rejected(
                f"{len(self._ids)} prompt tokens and {prior_count + new_count} of output do not "
                f"fit the engine's context of {max_context}"
            )

    def _check_settings(self, profile: Profile) -> None:
        params, facts = self._params, profile.facts
        try:
            check_known_fields(params)
        except RollpoolError as error:
            raise Rejected(f"an agent is older than the dispatcher: {error.message}") from None
        if 0 < facts.vocab_size <= self._highest_id:
            raise Rejected(
                f"token id {self._highest_id} is outside the vocabulary of {facts.vocab_size}"
            )
        if logprobs := max(self._sampling["logprobs"], params.prompt_top_logprobs):
            asked = f"top_logprobs={max(params.top_logprobs, params.prompt_top_logprobs)}"
            if 0 <= profile.max_logprobs < logprobs:
                raise Rejected(
                    f"{asked} needs an engine started with --max-logprobs {logprobs}; this one "
                    f"has {profile.max_logprobs}"
                )
            if 0 < facts.vocab_size < logprobs:
                raise Rejected(f"{asked} is too many for a vocabulary of {facts.vocab_size}")
        if self._constraint and profile.constraints_backend != "guidance":
            raise Rejected(
                f"{self._constraint.field} needs an engine started with "
                "--structured-outputs-config.backend guidance, since the others can be stalled"
            )
        if self._traced and not facts.routed_experts:
            raise Rejected(f"routed_experts needs an engine started with {routed_experts.FLAG}")
        banned = len(set(params.stop_token_ids)) if params.min_tokens else 0
        if banned > MAX_BANNED_TOKENS and profile.device_type not in ("", "cpu"):
            raise Rejected(
                f"with min_tokens, vLLM on a GPU takes {MAX_BANNED_TOKENS} stop_token_ids, not "
                f"{banned}"
            )
