import pytest

from tests.support.admission import Pool, replica

LIGHT = {"saturated": False}


def capacity(pool, partition=""):
    return pytest.approx(pool.status(partition).capacity_tokens_per_s, rel=0.03)


def proven_pool():
    pool = Pool()
    pool.run(5, replica())
    return pool


def test_throttling_does_not_lower_it():
    pool = proven_pool()
    pool.run(3600, replica(tokens_per_s=50, **LIGHT))
    assert capacity(pool) == 1000


def test_bursts_between_idle_spells_do_not_lower_it():
    pool = proven_pool()
    for _ in range(50):
        pool.run(1.5, replica(tokens_per_s=0, **LIGHT))
        pool.run(0.5, replica(tokens_per_s=100))
    assert capacity(pool) == 1000


@pytest.mark.parametrize(
    "sign", [{"saturated": True}, {"waiting": 1, "in_flight": 9}, {"max_sequences": 8}], ids=str
)
def test_it_falls_when_a_replica_is_slower_while_work_waits(sign):
    pool = proven_pool()
    pool.run(40, replica(tokens_per_s=400, **LIGHT | sign))
    assert capacity(pool) == 400


def test_it_rises_under_any_load():
    pool = proven_pool()
    pool.run(30, replica(tokens_per_s=3000, **LIGHT))
    assert capacity(pool) == 3000


def test_under_light_load_it_is_the_most_that_was_seen():
    pool = Pool()
    for tokens_per_s in (100, 700, 200):
        pool.run(3, replica(tokens_per_s=tokens_per_s, **LIGHT))
    assert capacity(pool) == 700


def test_a_new_replica_counts_as_its_peers_until_it_is_measured_and_not_after_it_leaves():
    pool = proven_pool()
    pool.run(0.5, replica("a"), replica("b", 500))
    assert capacity(pool) == 2000
    pool.run(2, replica("a"), replica("b", 500))
    assert capacity(pool) == 1500
    pool.run(0.5, replica("b", 500))
    assert capacity(pool) == 500


def test_a_counter_that_starts_again_or_stands_still_teaches_nothing():
    pool = proven_pool()
    pool.run(0.5, replica(tokens_per_s=-9000))
    pool.run(30, replica(tokens_per_s=0))
    assert capacity(pool) == 1000


def test_a_gap_in_telemetry_is_not_taken_for_slowness():
    pool = proven_pool()
    pool.run(60, replica(tokens_per_s=0, age_s=None))
    pool.run(2, replica())
    assert capacity(pool) == 1000


def test_a_partition_has_its_replicas_capacity_and_goes_with_them():
    pool = Pool()
    pool.run(2, replica("a", 1000, partition="x"), replica("b", 300))
    assert (capacity(pool), capacity(pool, "x")) == (1300, 1000)
    pool.run(0.5, replica("b", 300))
    assert [status.partition for status in pool.admission.statuses(pool.now_s, {})] == [""]
