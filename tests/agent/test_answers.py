"""What goes to an engine, and what is believed of its answer."""

import base64
import io
import json
import math
from array import array

import numpy as np
import pytest

from rollpool.agent.core import attempt_log
from rollpool.agent.vllm.answers import Answer
from rollpool.agent.vllm.calls import Rejected, SharedPrompt
from rollpool.agent.vllm.profile import Profile
from rollpool.common import routed_experts
from rollpool.internal.v1 import work_pb2 as work
from rollpool.v1.sampling_pb2 import SampleRequest, SamplingParams, Sequence

PROFILE = Profile(work.EngineFacts(max_context=110, vocab_size=50))
TRACING = Profile(work.EngineFacts(max_context=110, routed_experts=True))


def call(prompt=range(10), *, prior=0, attempt=None, streamed=False, profile=PROFILE, **params):
    request = SampleRequest(prompt_token_ids=prompt, params=SamplingParams(**params))
    start = work.Start(request=request.SerializeToString(), streamed=streamed)
    earlier = Sequence(token_ids=[7] * prior, logprobs=[-1] * prior).SerializeToString()
    return SharedPrompt(start).call(work.Attempt(prior=earlier, **attempt or {}), profile, "model")


def body(*args, **options):
    return json.loads(call(*args, **options).body)


def sampling(*args, **options):
    return body(*args, **options)["sampling_params"]


def test_unset_fields_are_sent_as_neutral_values_and_zero_is_not_unset():
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert sampling().items() >= (neutral | {"n": 1, "max_tokens": 100, "stop": []}).items()
    assert sampling(temperature=0)["temperature"] == 0


def test_ids_pass_untouched_with_earlier_tokens_after_them():
    assert body([0, 49, 2, 2], prior=2)["token_ids"] == [0, 49, 2, 2, 7, 7]


@pytest.mark.parametrize(
    ("params", "prior", "limits"),
    [
        ({"max_tokens": 100, "min_tokens": 70}, 60, (40, 10)),
        ({"max_tokens": 100, "min_tokens": 70}, 90, (10, 0)),
        ({"min_tokens": 500}, 60, (40, 40)),
    ],
)
def test_earlier_tokens_count_against_both_limits(params, prior, limits):
    sent = sampling(prior=prior, **params)
    assert (sent["max_tokens"], sent["min_tokens"]) == limits


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 100, "prior": 100},
        {"prior": 100},
        {"max_tokens": 0, "prompt_logprobs": True, "attempt": {"index": 1}},
    ],
)
def test_a_sequence_with_nothing_left_to_make_needs_no_call(options):
    assert call(**options) is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_tokens": 101}, "10 prompt tokens and 101 of output .* 110"),
        ({"prompt": [1] * 110}, "110 prompt tokens and 1 of output"),
        ({"prompt": [50]}, "50 is outside the vocabulary of 50"),
        ({"stop_token_ids": [99]}, "99 is outside"),
        ({"top_logprobs": 20}, "--max-logprobs 21"),
        ({"prompt_logprobs": True, "prompt_top_logprobs": 30}, "--max-logprobs 30"),
        ({"logit_bias": {50: 1}}, "50 is outside"),
        ({"allowed_token_ids": [1, 50]}, "50 is outside"),
        ({"regex": "a"}, "regex needs .* --structured-outputs-config.backend guidance"),
        ({"routed_experts_start": 0}, "routed_experts needs .* --enable-return-routed-experts"),
    ],
)
def test_a_request_that_does_not_fit_is_rejected_with_the_numbers(options, words):
    with pytest.raises(Rejected, match=words):
        call(**options)


def test_each_sequence_has_a_repeatable_seed_of_its_own():
    variants = [{}, {"seed": 1}, {"seed": -1}, {"attempt": {"index": 1}}, {"prior": 1}]
    seeds = [sampling(**each)["seed"] for each in [*variants, {"prompt": [1]}]]
    assert len(set(seeds)) == len(seeds)
    assert all(0 <= seed < 2**63 for seed in seeds)
    assert sampling(attempt={"id": 9, "replica_id": "other"})["seed"] == seeds[0]


def test_the_cache_salt_follows_the_weights():
    assert len({body(attempt={"digest": each})["cache_salt"] for each in ("", "a", "b")}) == 3


def test_watched_tokens_come_in_smaller_steps():
    assert sampling(streamed=True)["stream_interval"] < sampling()["stream_interval"] == 32


def test_a_hand_over_passes_the_first_legs_parameters_on_unchanged():
    first = body(min_tokens=5, attempt={"prefill_only": True})
    assert (first["stream"], first["kv_transfer_params"]["do_remote_decode"]) == (False, True)
    assert (first["sampling_params"]["max_tokens"], first["sampling_params"]["min_tokens"]) == (
        1,
        0,
    )
    assert body(attempt={"kv_transfer_params": b'{"a": [1]}'})["kv_transfer_params"] == {"a": [1]}
    assert "kv_transfer_params" not in body(attempt={"kv_transfer_params": b""})


def event(ids=(5, 6), logprobs=(-1, -2), top=None, **fields):
    content = [{"logprob": each, "top_logprobs": top or []} for each in logprobs]
    choice = {"token_ids": ids, "logprobs": {"content": content}, **fields}
    return json.dumps({"choices": [choice]}).encode()


def error(code, message="no"):
    return json.dumps({"error": {"code": code, "message": message}}).encode()


@pytest.mark.parametrize(
    ("data", "end", "count"),
    [
        (event(), "UNSPECIFIED", 2),
        (event(finish_reason="stop", weight_versions=[{"version": "ours"}]), "FINISHED", 2),
        (event([5] * 3, [-1] * 3, finish_reason="length"), "FINISHED", 3),
        (event(finish_reason="length"), "FAILED", 2),
        (event(finish_reason="abort"), "FAILED", 2),
        (event([], [], finish_reason="stop"), "FAILED", 0),
        (event(logprobs=[-1]), "SPOILED", 0),
        (event(logprobs=[-1, -9999.0]), "SPOILED", 0),
        (event(logprobs=[-1, math.nan]), "SPOILED", 0),
        (event(logprobs=[-1, None]), "SPOILED", 0),
        (event(logprobs=[-1, 3.5]), "SPOILED", 0),
        (event([5] * 4, [-1] * 4), "SPOILED", 0),
        (event(weight_versions=[{"version": "ours"}, {"version": "r2"}]), "SPOILED", 0),
        (error(400), "REJECTED", 0),
        (error(500), "FAILED", 0),
        (error(500, "EngineCore encountered an issue."), "LOST", 0),
        (b"{cut", "FAILED", 0),
    ],
)
def test_an_answer_is_believed_only_as_far_as_it_checks_out(data, end, count):
    news = Answer(call(max_tokens=3), "ours").read(data)
    assert (work.AttemptEnd.Name(news.end), news.token_count) == (f"ATTEMPT_END_{end}", count)


@pytest.mark.parametrize(("given", "reason"), [(None, 6), (6, 6), ("</a", "</a")])
def test_the_stop_reason_names_the_token_or_string(given, reason):
    answer = Answer(call(), "ours")
    answer.read(event())
    sequence = Sequence.FromString(
        answer.read(event([], [], finish_reason="stop", stop_reason=given)).tokens
    )
    assert getattr(sequence, sequence.WhichOneof("stop_reason")) == reason


def test_top_logprobs_are_the_likeliest_in_order_whatever_was_sampled():
    top = [{"token_id": i, "logprob": p} for i, p in [(5, -1), (9, -0.5), (8, -9999), (7, -9999)]]
    news = Answer(call(top_logprobs=3), "ours").read(event([5], [-1], top))
    sequence = Sequence.FromString(news.tokens)
    assert (sequence.top_token_ids, sequence.top_logprobs) == ([9, 5, 8], [-0.5, -1, -math.inf])


@pytest.mark.parametrize(("last", "whole"), [(-2, True), (-9999, False), (None, False)])
def test_scoring_needs_a_logprob_for_each_prompt_token_but_the_first(last, whole):
    answer = json.loads(event([5], [-1], finish_reason="stop"))
    answer["prompt_logprobs"] = [None, {"2": {"logprob": -1}}, last and {"3": {"logprob": last}}]
    scoring = call([1, 2, 3], max_tokens=0, prompt_logprobs=True)
    news = Answer(scoring, "ours").read(json.dumps(answer).encode())
    assert news.end == (work.ATTEMPT_END_FINISHED if whole else work.ATTEMPT_END_SPOILED)
    assert array("f", news.prompt_logprobs).tolist()[1:] == ([-1, -2] if whole else [])
    assert not news.token_count


def test_a_setting_from_a_later_release_is_rejected():
    params = SamplingParams.FromString(b"\xf8\x07\x01")
    start = work.Start(request=SampleRequest(params=params).SerializeToString())
    with pytest.raises(Rejected, match="field numbered 127"):
        SharedPrompt(start).call(work.Attempt(), PROFILE, "model")


def test_more_banned_tokens_than_vllm_survives_on_a_gpu_are_rejected():
    gpu, ids = Profile(work.EngineFacts(max_context=110), device_type="cuda"), range(121)
    call(profile=gpu, stop_token_ids=ids)
    with pytest.raises(Rejected, match="120 stop_token_ids"):
        call(profile=gpu, stop_token_ids=ids, min_tokens=1)


def test_a_request_without_routed_experts_skips_those_of_its_prompt():
    assert sampling(profile=TRACING, prior=2)["routed_experts_prompt_start"] == 12


@pytest.mark.parametrize(
    ("shape", "kind", "whole"),
    [
        ((7, 3, 2), "u1", True),
        ((7, 3, 2), "u2", True),
        ((6, 3, 2), "u1", False),
        ((8, 3, 2), "u1", False),
        ((7, 6), "u1", False),
        ((7, 3, 2), "f4", False),
        (None, None, False),
    ],
)
def test_routed_experts_count_only_with_a_row_for_each_token_but_the_last(shape, kind, whole):
    given, file = None, io.BytesIO()
    if shape:
        np.save(file, rows := np.arange(math.prod(shape), dtype=kind).reshape(shape))
        given = base64.b64encode(file.getvalue()).decode()
    answer = Answer(call(profile=TRACING, routed_experts_start=4), "ours")
    news = answer.read(event(finish_reason="stop", routed_experts=given))
    assert news.end == (work.ATTEMPT_END_FINISHED if whole else work.ATTEMPT_END_SPOILED)
    if whole:
        trace = Sequence.FromString(news.tokens).routed_experts
        assert (trace.start, routed_experts.unpack(trace).tolist()) == (4, rows.tolist())


@pytest.mark.parametrize("schema", ["true", " { } ", '{"const": "{"}', '{"x-guidance": {}}'])
def test_a_schema_allows_no_run_of_whitespace_unless_it_says_so(schema):
    guided = Profile(PROFILE.facts, constraints_backend="guidance")
    sent = json.loads(sampling(profile=guided, json_schema=schema)["structured_outputs"]["json"])
    own = {} if schema == "true" else json.loads(schema)
    assert sent.items() >= own.items()
    assert sent["x-guidance"].get("whitespace_flexible", True) == ("x-guidance" in own)


def test_large_endings_are_spread_over_responses_and_none_is_lost(monkeypatch):
    monkeypatch.setattr(attempt_log, "MAX_ENDED_BYTES", 15)
    woken, told = [], []
    log = attempt_log.AttemptLog(lambda: woken.append(True))
    for attempt_id in range(5):
        record = log.add(work.Start(), work.Attempt(id=attempt_id))
        log.note(record, attempt_log.News(b"0123456789", 1, work.ATTEMPT_END_FINISHED))
    while woken:
        woken.clear()
        log.tell(response := work.WorkResponse())
        told.append([progress.attempt_id for progress in response.progress])
    assert told == [[0, 1], [2, 3], [4]]
