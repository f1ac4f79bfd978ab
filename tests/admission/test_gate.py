"""The budget as the real accept rule reads it, on a real Redis."""

import pytest

from tests.support.admission import Pool, replica


def pool_of(*replicas, mode="enforce"):
    """Outputs are 100 tokens, and each replica makes 1,000 a second: 300 fit in its horizon."""
    pool = Pool(mode)
    pool.teach(100)
    pool.run(2, *(replicas or [replica()]))
    return pool


def fill(pool, requests=400, **options):
    return [pool.open(**options) for _ in range(requests)]


def admitted(gate, pool, count=1000, **options):
    gate.publish(pool.budgets())
    return gate.admit(count, **options).count(0)


def about(requests):
    return pytest.approx(requests, rel=0.1)


def test_a_burst_is_admitted_up_to_capacity_over_the_horizon(gate):
    assert admitted(gate, pool_of()) == about(300)


def test_the_budget_follows_the_replicas(gate):
    pool = pool_of()
    pool.run(0.5, replica("a"), replica("b"))
    assert admitted(gate, pool) == about(600)


def test_batches_draw_on_one_budget_until_the_reader_replaces_it(gate):
    pool = pool_of()
    gate.publish(pool.budgets())
    assert sum(gate.admit(100).count(0) for _ in range(10)) == about(300)
    assert admitted(gate, pool) == about(300)


def test_a_request_draws_for_all_its_sequences_and_never_beyond_its_limit(gate):
    assert admitted(gate, pool_of(), n=10) == about(30)
    assert admitted(gate, pool_of(), limit=50) == 600


def test_outstanding_work_takes_room_and_gives_it_back(gate):
    pool = pool_of()
    tickets = fill(pool, 200)
    assert admitted(gate, pool) == pytest.approx(100, abs=30)
    for ticket in tickets:
        pool.admission.close(pool.now_s, ticket)
    assert admitted(gate, pool) == about(300)


@pytest.mark.parametrize(
    ("backlog", "saturated", "delay_ms"), [(310, True, 1875), (5000, True, 7500), (400, False, 250)]
)
def test_the_retry_time_grows_with_the_excess_and_is_short_while_there_is_room(
    gate, backlog, saturated, delay_ms
):
    pool = pool_of(replica(saturated=saturated))
    fill(pool, backlog)
    gate.publish(pool.budgets())
    assert gate.admit() == [pytest.approx(delay_ms, rel=0.5)]


def test_an_idle_partition_admits_a_request_of_any_size(gate):
    pool = pool_of()
    pool.run(1, replica(tokens_per_s=0, running=0, in_flight=0, saturated=False))
    assert admitted(gate, pool, 1, n=1024) == 1


def test_work_that_waits_for_something_else_does_not_close_idle_engines(gate):
    pool = pool_of()
    fill(pool)
    assert admitted(gate, pool) == 0
    pool.run(1, replica(tokens_per_s=0, running=0, in_flight=0, saturated=False))
    assert admitted(gate, pool) == 1000


def test_a_burst_that_meets_idle_engines_is_held_to_the_budget(gate):
    pool, idle = pool_of(), replica(tokens_per_s=0, running=0, in_flight=0, saturated=False)
    pool.run(5, idle)
    fill(pool)
    assert admitted(gate, pool) == 0
    pool.run(0.5, idle)
    assert admitted(gate, pool) == 0


def test_outputs_that_take_longer_than_the_horizon_are_not_starved(gate):
    pool = Pool()
    pool.teach(4000, limit=8192)
    for ticket in fill(pool, 100, limit=8192):
        pool.admission.progress(ticket, 0, 10)
    pool.run(2, replica(running=100, in_flight=100, saturated=False))
    assert pool.status().horizon_s > 300
    assert admitted(gate, pool, limit=8192) >= 3


@pytest.mark.parametrize(
    "replicas",
    [
        [],
        [replica(age_s=None)],
        [replica(age_s=6.0)],
        [replica("a"), replica("b", age_s=None)],
    ],
    ids=["no replicas", "missing", "stale", "half missing"],
)
def test_missing_or_stale_telemetry_fails_open_until_it_is_back(gate, replicas):
    pool = pool_of()
    fill(pool)
    pool.run(0.5, *replicas)
    assert admitted(gate, pool) == 1000
    assert not pool.status().HasField("capacity_tokens_per_s")
    pool.run(0.5, replica())
    assert admitted(gate, pool) == 0


def test_telemetry_that_stops_coming_fails_open(gate):
    pool = pool_of()
    fill(pool)
    pool.now_s += 6
    assert admitted(gate, pool) == 1000


def test_one_silent_replica_among_many_does_not_open_the_pool(gate):
    pool = pool_of(replica("a"), replica("b"), replica("c", age_s=None))
    assert admitted(gate, pool, 2000) == about(900)


def test_a_pool_that_has_made_nothing_yet_admits_everything(gate):
    assert admitted(gate, pool_of(replica(tokens_per_s=0))) == 1000


@pytest.mark.parametrize("change", [None, {"format": "2"}], ids=["expired", "newer format"])
def test_a_budget_that_cannot_be_read_fails_open(gate, change):
    pool = pool_of()
    fill(pool)
    gate.publish(change and pool.budgets() | change)
    assert gate.admit(10) == [0] * 10
    assert gate.redis.exists("budget") == bool(change)


def test_drawing_does_not_keep_a_dead_readers_budget_alive(gate):
    gate.publish(pool_of().budgets())
    gate.redis.expire("budget", 100)
    gate.admit(10)
    assert 0 < gate.redis.ttl("budget") <= 100


def test_shadow_records_what_enforce_refuses_and_refuses_nothing(gate):
    fitted = admitted(gate, pool_of())
    gate.redis.delete("counters")
    pool = pool_of(mode="shadow")
    assert admitted(gate, pool) == 1000
    status = pool.status(counters=gate.counters())
    assert (status.admitted_requests, status.refused_requests) == (fitted, 1000 - fitted)


def test_off_does_nothing(gate):
    pool = pool_of(mode="off")
    fill(pool)
    assert admitted(gate, pool) == 1000
    assert gate.redis.keys() == []


def test_continued_samples_are_counted_and_never_refused(gate):
    assert admitted(gate, pool_of(), continued=5) == 1000
    assert gate.admit() != [0]


def test_a_refusal_falls_on_the_job_that_is_over_its_share(gate):
    pool = pool_of()
    fill(pool, job="big")
    assert admitted(gate, pool, job="big") == 0
    assert admitted(gate, pool, job="new") == about(150)
    fill(pool, 50, job="small")
    assert admitted(gate, pool, job="small") == pytest.approx(100, abs=15)
    assert admitted(gate, pool, job="big") == 0


def test_a_job_may_use_the_share_that_another_leaves(gate):
    pool = pool_of()
    fill(pool, 10, job="small")
    assert admitted(gate, pool, job="big") == about(290)


def test_a_full_partition_does_not_close_the_others(gate):
    pool = pool_of(replica("a", partition="x"), replica("b", partition="y:z 1"))
    fill(pool, 5000, partition="x")
    assert admitted(gate, pool, partition="x") == 0
    assert admitted(gate, pool, partition="y:z 1") == about(300)
    assert admitted(gate, pool) == about(300)


def test_long_outputs_in_a_full_partition_do_not_close_the_pool(gate):
    pool = Pool()
    pool.teach(4000, limit=8192)
    for ticket in fill(pool, 1000, limit=8192, partition="x")[:100]:
        pool.admission.progress(ticket, 0, 10)
    pool.run(2, replica("a", partition="x", running=100, in_flight=100), replica("b"))
    assert admitted(gate, pool, limit=8192, partition="x") == 0
    assert admitted(gate, pool, limit=8192) >= 3


def test_work_for_the_whole_pool_takes_room_in_each_partition(gate):
    pool = pool_of(replica("a", partition="x"), replica("b"))
    fill(pool, 200)
    assert admitted(gate, pool, partition="x") == about(200)


def test_a_partition_without_telemetry_fails_open_alone(gate):
    pool = pool_of(replica("a"), replica("b"), replica("c", partition="x", age_s=None))
    fill(pool, 1000)
    assert admitted(gate, pool) == 0
    assert admitted(gate, pool, partition="x") == 1000


def test_an_unknown_partition_is_the_whole_pool_and_creates_no_state(gate):
    assert admitted(gate, pool_of(), partition="nowhere") == about(300)
    assert not any("nowhere" in name for name in [*gate.redis.hkeys("budget"), *gate.counters()])


def test_other_callers_work_in_an_engine_takes_room(gate):
    assert admitted(gate, pool_of(replica(waiting=200))) == pytest.approx(100, abs=30)
