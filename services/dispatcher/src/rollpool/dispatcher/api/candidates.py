"""Turns a caller's request into what is stored of it, and chooses its id, seed and deadline."""

from __future__ import annotations

import hashlib
import random

from rollpool.common import packed, tracing
from rollpool.common.errors import invalid
from rollpool.common.limits import (
    DEFAULT_DEADLINE_S,
    UNKNOWN_CONTEXT_TOKENS,
    Limits,
    check_context,
    check_known_fields,
)
from rollpool.dispatcher.api.validation import check_request, prompt_result_bytes, result_bytes
from rollpool.dispatcher.cluster import KnownJob
from rollpool.dispatcher.core import first_release
from rollpool.dispatcher.store.keys import RequestRecord
from rollpool.dispatcher.store.requests import Candidate, Claim
from rollpool.internal.v1.stream_pb2 import Entry
from rollpool.v1.sampling_pb2 import SampleRequest

_FINGERPRINT_DIGITS = 32
# What a request takes in Redis beside its tokens: its keys and record, and each sequence's spans.
_REQUEST_OVERHEAD_BYTES = 512
_SEQUENCE_OVERHEAD_BYTES = 64


def make_candidate(
    now_ms: int, job: KnownJob, request: SampleRequest, endpoint: str, limits: Limits
) -> Candidate:
    check_known_fields(request)
    pool, prompt_tokens = job.pool, len(request.prompt_token_ids)
    if prompt_tokens > pool.max_context:  # before any copy is made of it
        check_context(prompt_tokens, request.params.max_tokens, pool.max_context)
    prompt = packed.unpack(request).token_ids
    rest = SampleRequest()
    rest.CopyFrom(request)
    rest.ClearField("prompt_token_ids")
    rest.ClearField("job_uid")
    params = rest.params  # held, since protobuf would otherwise wrap it anew at each use
    check_known_fields(params)
    resumes, resubmitted = -1, request.HasField("first_acceptance")
    if request.HasField("resumes"):
        resumes = max(request.resumes, 0)
        rest.ClearField("resumes")
    if resubmitted:
        rest.ClearField("first_acceptance")
    if traceparent := rest.traceparent:
        rest.ClearField("traceparent")
    if has_batch := request.HasField("batch"):
        rest.ClearField("batch")
    if expert_bytes := job.view.routed_expert_bytes:
        # Being set is what asks an agent for them. A score has no sequence to give them with.
        if params.max_tokens or not params.HasField("max_tokens"):
            params.routed_experts_start = params.routed_experts_start
    elif params.HasField("routed_experts_start"):
        message = "routed_experts_start needs a job that was created with routed_experts"
        raise invalid(message, fields="routed_experts_start")
    constrained = check_request(
        rest, prompt, pool.vocab_size, pool.max_context, limits, expert_bytes
    )
    if not pool.upgraded and (refusal := first_release.refusal_of(rest, "the pool-manager")):
        raise refusal
    rest.ClearField("request_id")
    params.SetInParent()
    digest = hashlib.sha256(
        b"%d:" % len(prompt) + prompt + rest.SerializeToString(deterministic=True)
    )
    fingerprint = digest.hexdigest()[:_FINGERPRINT_DIGITS]

    if traceparent and tracing.is_traceparent(traceparent):
        rest.traceparent = traceparent
    if has_batch:
        rest.batch = request.batch
    revision, first_number = rest.revision, -1
    rest.request_id = request_id = request.request_id or f"{random.getrandbits(128):032x}"
    deadline_ms = now_ms + int((rest.deadline_s or DEFAULT_DEADLINE_S) * 1000)
    if resubmitted:
        first = request.first_acceptance
        resumes = max(first.resumes, 0)
        revision, first_number, params.seed = first.revision, first.revision_number, first.seed
        deadline_ms = min(
            deadline_ms,
            max(0, first.deadline_time.seconds) * 1000 + first.deadline_time.nanos // 10**6,
        )
    elif not params.HasField("seed"):
        params.seed = random.getrandbits(63)
    entry = Entry(
        job_uid=job.ref.uid,
        prompt=prompt,
        request=rest.SerializeToString(),
        accept_unix_ms=now_ms,
        deadline_unix_ms=deadline_ms,
        endpoint=endpoint,
    )
    n = rest.n or 1
    token_bytes = result_bytes(n, params, expert_bytes)
    about_prompt = prompt_result_bytes(n, params, prompt_tokens, expert_bytes)
    if params.HasField("max_tokens"):
        limit = params.max_tokens
    else:
        limit = max((pool.max_context or UNKNOWN_CONTEXT_TOKENS) - prompt_tokens, 1)
        if not pool.max_context:
            entry.affordable_tokens = max(
                (limits.max_result_bytes - about_prompt) // token_bytes, 1
            )
            limit = min(limit, entry.affordable_tokens)
    stored = entry.SerializeToString()
    beside_prompt = len(stored) - len(prompt) + about_prompt
    overhead = _REQUEST_OVERHEAD_BYTES + n * _SEQUENCE_OVERHEAD_BYTES
    claim = Claim(
        request_id=request_id,
        record_head=RequestRecord.head(fingerprint, params.seed, deadline_ms),
        n=n,
        limit=limit,
        prompt_bytes=len(prompt) + (len(entry.request) if constrained else 0),
        reserve_bytes=limit * token_bytes + beside_prompt + overhead,
        continues=rest.continued_tokens > 0,
        revision=revision,
        first_number=first_number,
        resumes=resumes,
        rollout_id=rest.rollout_id,
        partition=rest.partition,
    )
    return Candidate(claim, fingerprint, stored, constrained)
