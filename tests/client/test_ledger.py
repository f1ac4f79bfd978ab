"""Batching, back-pressure, cancels and deadlines, on the client's core with made-up time."""

import grpc
import pytest

from rollpool import RollpoolError, SampleFuture
from rollpool.client.ledger import Ledger
from rollpool.client.options import build_request
from rollpool.client.outbox import MAX_BATCH_BYTES, MAX_BATCH_REQUESTS, Entry
from rollpool.client.readiness import Readiness
from rollpool.common.errors import not_found, to_proto, unavailable
from rollpool.v1 import resources_pb2, sampling_pb2

FULL = RollpoolError(grpc.StatusCode.RESOURCE_EXHAUSTED, "BACKLOG_FULL", "it is full", 1.0)
DOWN = unavailable("DISPATCHER_UNAVAILABLE", "it is down")
LOST = sampling_pb2.Result(error=to_proto(not_found("REQUEST_NOT_FOUND", "unknown")))


def add(ledger, count=1, prompt=(1,), **options):
    entries = []
    for _ in range(count):
        request = build_request(prompt, {"deadline_s": 60, **options})
        request.job_id, request.request_id = "job", str(len(ledger.pending))
        entries.append(Entry(request, SampleFuture(request.request_id, None), True, 60.0))
        ledger.add(entries[-1])
        ledger.outbox.add(entries[-1])
    return entries


def refuse(ledger, batch, error, resume_at, accepted=0):
    again = [entry for entry in batch[accepted:] if ledger.refused(entry, error)]
    ledger.outbox.answered(batch, again, error, resume_at)


def accept(ledger, batch, now=0.0):
    for entry in batch:
        ledger.accepted(entry, sampling_pb2.Acceptance(revision="step-1", seed=9), now)
    ledger.outbox.answered(batch, [])


def test_batches_keep_order_and_are_bounded_by_count():
    ledger = Ledger()
    entries = add(ledger, MAX_BATCH_REQUESTS + 1)
    assert [ledger.outbox.take(0), ledger.outbox.take(0)] == [entries[:-1], entries[-1:]]


def test_a_prompt_over_the_byte_bound_travels_alone():
    ledger = Ledger()
    entries = add(ledger) + add(ledger, prompt=[1] * (MAX_BATCH_BYTES // 4)) + add(ledger)
    assert [ledger.outbox.take(0) for _ in entries] == [[entry] for entry in entries]


def test_after_a_refusal_only_a_few_go_again_and_more_as_they_are_taken():
    ledger = Ledger()
    entries = add(ledger, 100)
    refuse(ledger, ledger.outbox.take(0), FULL, resume_at=1.0, accepted=2)
    assert ledger.outbox.take(0.9) == []
    assert ledger.outbox.next_resume_at(0.9) == 1.0
    assert ledger.outbox.take(1.0) == entries[2:4]
    assert ledger.outbox.take(1.0) == []
    accept(ledger, entries[2:4])
    assert ledger.outbox.take(1.0) == entries[4:8]


def test_finished_requests_end_the_wait_for_a_full_backlog():
    ledger = Ledger()
    entries = add(ledger, 10)
    refuse(ledger, ledger.outbox.take(0), FULL, resume_at=1.0)
    ledger.outbox.made_room(3)
    assert ledger.outbox.take(0) == entries[:3]


def test_a_refused_partition_does_not_hold_up_another():
    ledger = Ledger()
    add(ledger, partition="busy")
    refuse(ledger, ledger.outbox.take(0), FULL, resume_at=1.0)
    idle = add(ledger, partition="idle")
    assert ledger.outbox.take(0) == idle


def test_a_request_cancelled_before_it_is_sent_never_travels():
    ledger = Ledger()
    (entry,) = add(ledger, n=2)
    ledger.cancel(entry.future)
    assert [s.finish_reason for s in entry.future.result().sequences] == ["cancelled"] * 2
    assert ledger.outbox.take(0) == ledger.cancels_due(0) == []


def test_a_cancel_after_a_submit_with_no_answer_goes_to_the_server_until_the_outcome_comes():
    ledger = Ledger()
    (entry,) = add(ledger)
    refuse(ledger, ledger.outbox.take(0), DOWN, resume_at=1.0)
    ledger.cancel(entry.future)
    assert [ledger.cancels_due(now) for now in (0, 0.1, 2)] == [["0"], [], ["0"]]
    accept(ledger, ledger.outbox.take(2))
    assert not entry.future.done()
    ledger.answered(entry, sampling_pb2.Result())
    assert ledger.cancels_due(9) == []
    assert ledger.to_release == ["0"]


def test_a_request_cancelled_in_flight_is_not_sent_again_after_a_refusal():
    ledger = Ledger()
    (entry,) = add(ledger)
    batch = ledger.outbox.take(0)
    ledger.cancel(entry.future)
    refuse(ledger, batch, FULL, resume_at=0.0)
    assert entry.future.result().sequences[0].finish_reason == "cancelled"
    assert ledger.outbox.take(1) == []


def test_a_lost_request_goes_again_with_its_first_acceptance_unless_cancelled():
    ledger = Ledger()
    kept, cancelled = add(ledger, 2)
    accept(ledger, ledger.outbox.take(0))
    ledger.cancel(cancelled.future)
    assert [ledger.answered(entry, LOST) for entry in (kept, cancelled)] == [True, False]
    assert kept.request.first_acceptance.seed == 9
    assert cancelled.future.result().revision == "step-1"


def test_a_request_that_is_never_accepted_fails_at_its_deadline_with_the_cause():
    ledger = Ledger()
    entries = add(ledger, 2)
    refuse(ledger, ledger.outbox.take(0), FULL, resume_at=99.0)
    ledger.expire(59)
    assert not entries[1].future.done()
    ledger.expire(60)
    with pytest.raises(RollpoolError, match=r"not accepted within .* 60 s: it is full"):
        entries[1].future.result()
    assert not ledger.pending


def test_a_client_that_wakes_long_after_a_deadline_still_waits_for_the_verdict():
    ledger = Ledger()
    (entry,) = add(ledger)
    accept(ledger, ledger.outbox.take(0))
    ledger.expire(1000)
    assert not entry.future.done()
    ledger.expire(1010)
    assert entry.future.exception().code is grpc.StatusCode.DEADLINE_EXCEEDED


def pool(*states):
    replicas = [
        {"replica_id": str(i), "state": f"REPLICA_STATE_{state}", "reason": "out of memory"}
        for i, state in enumerate(states)
    ]
    return resources_pb2.Pool(replicas=replicas)


def test_one_crash_is_waited_out_and_a_second_is_reported():
    readiness = Readiness(1)
    assert not readiness.see(pool("FAILED"), 0)
    assert not readiness.see(pool("STARTING"), 1)
    with pytest.raises(RollpoolError, match="keeps failing: out of memory"):
        readiness.see(pool("FAILED"), 2)


def test_a_failing_replica_that_is_not_needed_is_no_error():
    readiness = Readiness(1)
    assert not readiness.see(pool("FAILED", "STARTING"), 0)
    assert not readiness.see(pool("FAILED", "STARTING"), 60)
    assert readiness.see(pool("FAILED", "READY"), 61)
