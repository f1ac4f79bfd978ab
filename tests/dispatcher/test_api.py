"""SamplingService over real gRPC, Redis and processes, on the simulated engine."""

import asyncio
import math

import grpc
import pytest
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from rollpool.common.errors import from_proto
from rollpool.v1 import resources_pb2 as resources
from rollpool.v1 import sampling_pb2 as pb
from rollpool.v1.sampling_pb2_grpc import SamplingServiceStub
from tests.support import models
from tests.support.rpc import refused, request, results, sampling_stub
from tests.support.stack import start_stack
from tests.support.waiting import wait_until

CONTEXT = 65536
LIMITS = {"max_pending_requests": 12_000, "max_batch_bytes": 2**20}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    with start_stack(folder, config={"limits": LIMITS}, dispatchers=2, devices=1) as started:
        yield started


@pytest.fixture(scope="module")
def job(stack):
    job = stack.client().create_job("job", base_model=str(models.micro_model()), tuning="lora")
    job.wait_ready(timeout=60)
    return job


@pytest.fixture
def idle_job(stack, job):
    """The one device is taken, so this job's requests wait."""
    idle = stack.client().create_job("idle", base_model=str(models.micro_model()), tuning="full")
    yield idle
    idle.delete()


@pytest.fixture(scope="module")
def stub(stack):
    return sampling_stub(stack.dispatcher)


@pytest.fixture(scope="module", params=[0, 1])
def either(stack, request):
    """One of these reads the pool, and the other only accepts and serves results."""
    return sampling_stub(stack.dispatchers[request.param])


def get(stub, job, request_id):
    return stub.GetRequest(pb.GetRequestRequest(job_id=job.job_id, request_id=request_id))


def submit(stub, *requests):
    return stub.Submit(pb.SubmitRequest(requests=requests)).statuses


def test_any_dispatcher_gives_a_labelled_group(either, job):
    result = either.Sample(request(job, n=3, ignore_eos=True, seed=0)).result
    assert (result.revision, result.seed) == ("base", 0)
    assert result.logprobs_mode == resources.LOGPROBS_MODE_PROCESSED
    assert len({tuple(sequence.token_ids) for sequence in result.sequences}) == 3
    for index, sequence in enumerate(result.sequences):
        assert (sequence.index, len(sequence.token_ids), len(sequence.logprobs)) == (index, 8, 8)
        assert list(sequence.spans) == [pb.Span(revision="base", start=0, end=8)]


def test_any_dispatcher_streams_chunks_that_add_up_to_the_result(either, job):
    sample = request(job, n=2, max_tokens=200, ignore_eos=True)
    first, *chunks, last = either.StreamSample(pb.StreamSampleRequest(request=sample))
    assert first.acceptance.request_id == sample.request_id
    tokens = [[], []]
    for event in chunks:
        tokens[event.chunk.index][event.chunk.offset :] = event.chunk.token_ids
    assert tokens == [list(sequence.token_ids) for sequence in last.result.sequences]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": []}, ["prompt_token_ids", "empty"]),
        ({"prompt": [20, 512]}, ["prompt_token_ids[1]", "512"]),
        ({"max_tokens": CONTEXT - 2}, ["max_tokens", "3 tokens", "65534", "65536"]),
        ({"prompt": [20] * CONTEXT, "max_tokens": None}, ["65536"]),
        ({"max_tokens": 0}, ["max_tokens"]),
        ({"max_tokens": -1}, ["max_tokens", "-1"]),
        ({"min_tokens": 9}, ["min_tokens", "9", "8"]),
        ({"temperature": math.nan}, ["temperature", "nan"]),
        ({"temperature": math.inf}, ["temperature", "inf"]),
        ({"temperature": -0.1}, ["temperature", "-0.1"]),
        ({"top_p": 0}, ["top_p", "above 0"]),
        ({"top_k": -2}, ["top_k"]),
        ({"min_p": 1.5}, ["min_p", "1.5"]),
        ({"presence_penalty": math.nan}, ["presence_penalty"]),
        ({"repetition_penalty": 0}, ["repetition_penalty"]),
        ({"top_logprobs": 21}, ["top_logprobs", "20"]),
        ({"stop": [""]}, ["stop[0]"]),
        ({"stop_token_ids": [600]}, ["stop_token_ids[0]", "600"]),
        ({"n": 0}, ["n is 0"]),
        ({"n": 1025}, ["n is 1025", "1024"]),
        ({"n": 1024, "max_tokens": None}, ["result", str(256 * 2**20)]),
        ({"deadline_s": 0}, ["deadline_s"]),
        ({"priority": 7}, ["priority"]),
        ({"request_id": "x" * 129}, ["request_id", "129", "128"]),
        ({"follow_latest": True, "frequency_penalty": 1}, ["follow_latest", "frequency_penalty"]),
        ({"prompt": [20] * 2**18}, ["bytes", str(2**20)]),
    ],
)
def test_a_bad_request_is_refused_naming_the_field_and_the_numbers(stub, job, options, words):
    with refused("INVALID_ARGUMENT", None, *words):
        stub.Sample(request(job, **options))


def test_a_batch_has_a_status_for_each_request(stub, job):
    good = request(job)
    statuses = submit(stub, request(job, prompt=[]), good, request(job, job_id="nobody"))
    assert [status.error.reason for status in statuses] == ["INVALID_ARGUMENT", "", "JOB_NOT_FOUND"]
    assert len(results(stub, job, [good.request_id])[0].sequences) == 1
    with refused("INVALID_ARGUMENT", None, "4097", "4096"):
        submit(stub, *[good] * 4097)


def test_what_is_unknown_is_not_found(stub, job):
    with refused("NOT_FOUND", "JOB_NOT_FOUND", "nobody"):
        stub.Sample(request(job, job_id="nobody"))
    with refused("NOT_FOUND", "JOB_NOT_FOUND"):
        stub.Sample(request(job, job_uid="an earlier job"))
    with refused("NOT_FOUND", "REVISION_NOT_FOUND", "step-9", "base"):
        stub.Sample(request(job, revision="step-9"))
    with refused("NOT_FOUND", "REQUEST_NOT_FOUND"):
        get(stub, job, "never sent")


def test_a_released_result_is_told_from_an_unknown_id_and_is_not_sampled_again(stub, job):
    sample = request(job)
    stub.Sample(sample)
    stub.ReleaseResults(pb.ReleaseResultsRequest(job_id="job", request_ids=[sample.request_id]))
    with refused("NOT_FOUND", "RESULT_EXPIRED"):
        get(stub, job, sample.request_id)
    with refused("NOT_FOUND", "RESULT_EXPIRED"):
        stub.Sample(sample)


def test_a_repeat_gets_the_first_answer_and_other_content_is_refused(stack, stub, job):
    sample = request(job, request_id="{odd}: 名前 *\n", tags={"user": "u", "workload": "w"})
    first = stub.Sample(sample).result
    assert sampling_stub(stack.dispatchers[1]).Sample(sample).result == first
    assert get(stub, job, sample.request_id).result == first
    sample.params.seed = first.seed
    with refused("ALREADY_EXISTS", "REQUEST_CONFLICT"):
        stub.Sample(sample)


def test_submitting_again_with_the_first_acceptance_keeps_its_choices(stub, job):
    sample = request(job)
    [first] = submit(stub, sample)
    sample.first_acceptance.CopyFrom(first.acceptance)
    assert submit(stub, sample)[0] == first
    sample.request_id = first.acceptance.request_id = "as if Redis had lost it"
    assert submit(stub, sample)[0] == first


def test_a_waiting_request_says_why_and_fails_at_its_deadline(either, idle_job):
    waiting = request(idle_job)
    submit(either, waiting)
    wait_until(lambda: get(either, idle_job, waiting.request_id).wait_reason == "no_replica")
    assert "device" in get(either, idle_job, waiting.request_id).wait_detail
    with refused("DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED", "no replica"):
        either.Sample(request(idle_job, deadline_s=0.2))


def test_a_cancel_holds_before_and_after_its_submit(stub, idle_job):
    early, late = request(idle_job, n=2), request(idle_job, n=2)
    submit(stub, late)
    ids = [early.request_id, late.request_id]
    stub.Cancel(pb.CancelRequest(job_id="idle", request_ids=ids))
    submit(stub, early)
    reasons = [s.finish_reason for r in results(stub, idle_job, ids) for s in r.sequences]
    assert reasons == [pb.FINISH_REASON_CANCELLED] * 4


def test_a_closed_rollout_drains_and_takes_no_new_request(stub, idle_job):
    pending = request(idle_job, rollout_id="r")
    submit(stub, pending)
    assert stub.CloseRollout(pb.CloseRolloutRequest(job_id="idle", rollout_id="r")).drained
    assert get(stub, idle_job, pending.request_id).state == pb.REQUEST_STATE_DONE
    with refused("FAILED_PRECONDITION", "ROLLOUT_CLOSED"):
        stub.Sample(request(idle_job, rollout_id="r"))


def test_a_full_backlog_refuses_its_own_job_only_and_says_when_to_retry(stub, job, idle_job):
    for _ in range(3):
        statuses = submit(stub, *(request(idle_job) for _ in range(4000)))
        assert all(status.HasField("acceptance") for status in statuses)
    with refused("RESOURCE_EXHAUSTED", "BACKLOG_FULL", "12000") as errors:
        stub.Sample(request(idle_job))
    assert errors[0].retry_delay_s > 0
    assert from_proto(submit(stub, request(idle_job))[0].error).retry_delay_s > 0
    assert stub.Sample(request(job)).result.sequences


def test_finished_work_leaves_no_entry_or_pin_behind(stack, stub, job):
    stub.Sample(request(job))
    with redis.Redis.from_url(stack.redis.url) as store:
        prefix = f"rollpool:{{{job.info().pool_id}}}:"
        wait_until(lambda: store.xlen(prefix + "stream") == 0)
        fields = store.hkeys(f"{prefix}catalog:{job.uid}")
        assert fields and not [field for field in fields if field.startswith(b"pins:")]


def test_sixteen_sequences_of_32k_tokens_come_back_whole(job):
    future = job.sample([20, 21], n=16, max_tokens=32768, ignore_eos=True)
    lengths = [(len(s.token_ids), len(s.logprobs)) for s in future.result(timeout=120).sequences]
    assert lengths == [(32768, 32768)] * 16


@pytest.mark.slow
async def test_ten_thousand_calls_at_once_all_succeed(stack, job):
    async with grpc.aio.insecure_channel(stack.dispatcher.address) as channel:
        sample = SamplingServiceStub(channel).Sample
        answers = await asyncio.gather(*(sample(request(job, max_tokens=1)) for _ in range(10_000)))
    assert len({answer.result.request_id for answer in answers}) == 10_000
    assert all(len(answer.result.sequences[0].token_ids) == 1 for answer in answers)


def test_every_server_offers_health_and_reflection(stack):
    services = {
        stack.pool_manager: "rollpool.v1.PoolService",
        stack.dispatcher: "rollpool.v1.SamplingService",
        stack.agent: "rollpool.v1.SamplerService",
    }
    for process, name in services.items():
        with grpc.insecure_channel(process.address) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert answer.status == health_pb2.HealthCheckResponse.SERVING
            assert name in ProtoReflectionDescriptorDatabase(channel).get_services()
