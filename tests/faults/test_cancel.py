"""A cancel at any moment stops the engine and leaves one outcome."""

import random

import pytest

from tests.support import workload
from tests.support.stack import start_stack
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", params=["untraced", "traced"])
def job(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "traced":
            patch.setenv("OTEL_TRACES_EXPORTER", "console")
            patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        flags = ["--max-num-seqs=8"]
        with start_stack(tmp_path_factory.mktemp("stack"), engine_args=flags) as stack:
            yield workload.create_job(stack.client())
            if request.param == "traced":
                wait_until(lambda: "SamplingService/Cancel" in stack.dispatcher.output())
                wait_until(lambda: '"rollpool.end": "' in stack.agent.output())


def assert_one_outcome_each(job, futures):
    results = [future.result(timeout=60) for future in futures]
    for result in results:
        if result.revision:  # it has none if it was cancelled before it left the client
            again = job.result(result.request_id, timeout=60)
            assert [s.token_ids.tolist() for s in again.sequences] == [
                s.token_ids.tolist() for s in result.sequences
            ]
    wait_until(lambda: workload.total(job, "running") + workload.total(job, "waiting") == 0)
    return [sequence for result in results for sequence in result.sequences]


def test_cancelling_queued_and_generating_requests(job):
    futures = [
        job.sample([20, 21], max_tokens=50_000, ignore_eos=True, request_id=f"long-{i}")
        for i in range(16)
    ]
    wait_until(lambda: job.status("long-0").generated_tokens)
    for future in futures:
        future.cancel()
    sequences = assert_one_outcome_each(job, futures)
    assert {sequence.finish_reason for sequence in sequences} == {"cancelled"}
    assert len(sequences[0].token_ids) > 0 and len(sequences[-1].token_ids) == 0


def test_cancelling_while_requests_are_being_sent_and_saved(job):
    rng, futures = random.Random(0), []
    for i in range(120):
        futures.append(job.sample([20, 21], max_tokens=rng.randint(1, 3), request_id=f"short-{i}"))
        if i % 4 == 3:
            rng.choice(futures[-4:]).result(timeout=60)
            for future in futures[-4:]:
                future.cancel()
    sequences = assert_one_outcome_each(job, futures)
    assert "length" in {sequence.finish_reason for sequence in sequences}
