import json
import random

import pytest

from rollpool.common.errors import not_found
from rollpool.internal.v1 import work_pb2 as work
from tests.support import core
from tests.support.admission import Pool, replica


def outstanding(pool):
    return pool.status().outstanding_tokens


def near(tokens):
    return pytest.approx(tokens, rel=0.1)


@pytest.fixture
def pool():
    pool = Pool()
    pool.teach(1000)
    pool.run(2, replica())
    return pool


def test_a_reservation_shrinks_as_tokens_arrive_and_grows_if_they_are_dropped(pool):
    ticket = pool.open(2)
    assert outstanding(pool) == near(2000)
    pool.admission.progress(ticket, 0, 600)
    assert outstanding(pool) == near(1400)
    pool.admission.progress(ticket, 0, 100)
    assert outstanding(pool) == near(1900)
    pool.admission.finish(pool.now_s, ticket, 0, 1000)
    assert outstanding(pool) == near(1000)


def test_a_sequence_that_outlives_its_prediction_still_holds_a_reservation(pool):
    pool.admission.progress(pool.open(), 0, 3000)
    assert outstanding(pool) > 30


def test_a_reservation_is_released_once_and_late_news_changes_nothing(pool):
    pool.open()
    before, ticket = outstanding(pool), pool.open(4)
    pool.admission.progress(ticket, 0, 10)
    for _ in range(2):
        pool.admission.close(pool.now_s, ticket)
        pool.admission.progress(ticket, 1, 10)
        pool.admission.finish(pool.now_s, ticket, 2, 10)
        assert outstanding(pool) == pytest.approx(before)


def test_a_backlog_is_repriced_when_outputs_turn_out_shorter(pool):
    for _ in range(50):
        pool.open()
    pool.teach(100)
    assert outstanding(pool) == pytest.approx(50 * 100, rel=0.25)


def test_our_own_sequences_in_an_engine_are_not_counted_twice(pool):
    pool.open(10)
    before = outstanding(pool)
    pool.run(2, replica(running=6, waiting=4, in_flight=10))
    assert outstanding(pool) == before


def test_counts_that_lag_behind_finished_work_are_not_taken_for_another_callers(pool):
    pool.run(1, replica(running=100, in_flight=100))
    pool.run(0.5, replica(running=100, in_flight=0))
    assert outstanding(pool) == 0


def test_what_an_engine_holds_beyond_our_attempts_counts_while_it_is_fresh(pool):
    pool.run(1, replica(running=10, waiting=3, in_flight=0))
    assert outstanding(pool) == near(10 * 500 + 3 * 1000)
    pool.run(0.5, replica(running=10, waiting=3, in_flight=0, age_s=10.0))
    assert outstanding(pool) == 0


def test_only_sequences_that_an_engine_is_decoding_stretch_the_horizon(pool):
    for _ in range(100):
        pool.admission.progress(pool.open(), 0, 1)
    pool.run(1, replica(running=100, in_flight=100))
    assert pool.status().horizon_s == near(100 + 15)
    pool.run(1, replica(running=25, waiting=75, in_flight=100))
    assert pool.status().horizon_s == near(25 + 15)


def finish(pool):
    while pool.running:
        pool.answer(next(iter(pool.running.values())), 5)


def fail(pool):
    for _ in range(100):
        if pool.running:
            pool.answer(next(iter(pool.running.values())), 0, work.ATTEMPT_END_REJECTED)


def stop(pool):
    for sent in list(pool.running.values()):
        pool.answer(sent, 0, work.ATTEMPT_END_STOPPED)


def expire(pool):
    pool.wait(3)
    stop(pool)


def cancel(pool):
    pool.cancel("r")
    stop(pool)


def close_rollout(pool):
    pool.cancel(rollout_id="rollout")
    stop(pool)


def end_job(pool):
    pool.core.on_job_ended(pool.now_s, "a", not_found("JOB_DELETED", "the job was deleted"))
    pool.settle()
    stop(pool)


@pytest.mark.parametrize("end", [finish, fail, expire, cancel, close_rollout, end_job])
def test_the_reader_releases_a_reservation_however_its_request_ends(end):
    pool = core.Pool(slots=2)
    pool.submit("r", n=4, deadline_s=2, rollout_id="rollout")
    pool.make(pool.of("r")[0], 10)
    assert pool.core.admission.statuses(pool.now_s, {})[0].outstanding_tokens > 0
    end(pool)
    assert "r" in pool.results
    assert pool.core.admission.statuses(pool.now_s, {})[0].outstanding_tokens == 0


def seeded_run(mode, seed):
    """Gives every send with its time, and whether the budget was ever used up."""
    config = {"models": [{"name": "model", "admission": {"mode": mode, "horizon_s": 1}}]}
    pool = core.Pool(3, jobs=("a", "b"), config=json.dumps(config), seed=seed)
    rng, sends, full = random.Random(seed), [], False
    for report in pool.reports.values():
        report.load_age_s = 0
    for step in range(150):
        pool.submit(f"request-{step}", job=rng.choice("ab"), n=rng.randint(1, 4))
        for sent in list(pool.running.values()):
            pool.reports[sent.attempt.replica_id].replica.load.generated_tokens += 5
            (pool.answer if sent.made > 80 or rng.random() < 0.1 else pool.make)(sent, 5)
        pool.report()
        pool.wait(0.1)
        if mode != "off":
            full |= pool.core.admission.budgets(pool.now_s)["partition:"].startswith("-")
            pool.core.admission.statuses(pool.now_s, {})
        sends += [
            (step, s.request_id, s.attempt.index, s.attempt.replica_id)
            for s in pool.history[len(sends) :]
        ]
    return sends, full


@pytest.mark.parametrize("seed", range(3))
def test_shadow_and_off_make_the_same_sends(seed):
    shadow, would_refuse = seeded_run("shadow", seed)
    assert would_refuse and len(shadow) > 100
    assert shadow == seeded_run("off", seed)[0]
