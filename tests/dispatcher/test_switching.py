"""A full pool takes new weights while it goes on sampling."""

import pytest

from rollpool.dispatcher.core.switching import LEAST_STALL_S
from rollpool.internal.v1.work_pb2 import ATTEMPT_END_STOPPED as STOPPED
from rollpool.v1.resources_pb2 import REPLICA_MODE_DECODE, REPLICA_MODE_PREFILL
from tests.support.core import Pool, spans


def give_back(pool):
    """Returns the replicas that sequences were called back from."""
    stopped = [sent for sent in pool.running.values() if sent.attempt.id in pool.stopped]
    pool.report(progress=[pool.progress(sent, 3, STOPPED) for sent in stopped])
    return {sent.attempt.replica_id for sent in stopped}


def loads(pool, digest):
    return sorted(sum(s.attempt.digest == digest for s in pool.on(r)) for r in pool.reports)


def busy(replicas, slots=64, **options):
    pool = Pool(replicas, lora=False, slots=slots, kv_tokens=100_000)
    pool.submit("old", n=2 * replicas, max_tokens=2000, **options)
    pool.publish("one")
    return pool


@pytest.mark.parametrize(("replicas", "first"), [(1, 1), (2, 1), (3, 2), (8, 4)])
def test_followers_move_to_new_weights_half_of_the_replicas_at_a_time(replicas, first):
    pool = busy(replicas, follow_latest=True)
    assert len(give_back(pool)) == first
    pool.wait(0.5)
    assert not give_back(pool) and len(pool.running) == 2 * (replicas - first)
    pool.load()
    assert len(give_back(pool)) == replicas - first
    assert len(pool.running) == 2 * first, "the second half's sequences wait for their replicas"
    pool.wait(0.5)
    pool.load()
    assert loads(pool, "one") == [2] * replicas
    for sent in pool.of("old"):
        pool.answer(sent, 4)
    for sequence in pool.results["old"].sequences:
        assert spans(sequence) == [("base", 0, 3), ("one", 3, 7)]
    pool.assert_at_rest()


@pytest.mark.parametrize("follows", [True, False])
def test_a_busy_replica_samples_on_until_its_node_has_fetched_the_new_weights(follows):
    pool = Pool(2, lora=False, slots=64)
    for report in pool.reports.values():
        report.prepares = True
    pool.report()
    pool.submit("old", n=4, follow_latest=follows)
    pool.publish("one")
    pool.submit("new", revision="one", follow_latest=follows)
    pool.wait(3)
    pool.submit("more", revision="base", n=2)
    assert not pool.stopped and loads(pool, "") == [3, 3]
    pool.cancel("more")
    give_back(pool)
    pool.reports["r1"].prepared_digests.append("one")
    pool.report()
    assert give_back(pool) == {"r1"} and pool.wanted == {"r0": [""], "r1": ["one"]}


def test_a_prefill_replica_keeps_its_weights_while_the_decode_replica_loads_them():
    pool = Pool(2, lora=False)
    pool.reports["r0"].replica.mode = REPLICA_MODE_PREFILL
    pool.reports["r1"].replica.mode = REPLICA_MODE_DECODE
    pool.report()
    pool.publish("one")
    pool.submit("new", revision="one")
    pool.submit("old", revision="base")
    del pool.wanted["r1"]
    pool.load()
    pool.wait(3)
    assert pool.wanted == {"r0": ["one"]}
    pool.wanted["r1"] = ["one"]
    pool.load()
    assert [sent.attempt.replica_id for sent in pool.of("new")] == ["r0"]


@pytest.mark.parametrize("other_is_busy", [False, True])
def test_a_node_whose_fetch_never_ends_holds_up_no_request_for_good(other_is_busy):
    pool = Pool(2, lora=False, slots=64)
    pool.publish("one")
    pool.publish("two")
    pool.load()
    pool.submit("old", revision="one")
    [stalled] = [replica_id for replica_id, wanted in pool.wanted.items() if wanted == ["one"]]
    del pool.wanted[stalled]
    if other_is_busy:
        pool.submit("new", revision="two", max_tokens=2000)
    for seconds, wanted in ((LEAST_STALL_S - 1, "two"), (2, "one")):
        pool.now_s += seconds
        pool.wait(0.1)
        if wanted == "one" and other_is_busy:
            pool.submit("newer", revision="two")
            pool.answer(pool.of("new")[0], 1)
        assert list(pool.wanted.values()) == [[wanted]]
    pool.load()
    assert pool.of("old")


def test_no_share_is_kept_for_a_replica_whose_load_is_overdue():
    pool = busy(2, follow_latest=True)
    give_back(pool)
    pool.wait(0.5)
    pool.load()
    give_back(pool)
    assert pool.why("old") == "weights"
    pool.wait(1.2)
    assert loads(pool, "one") == [0, 4]


def test_followers_do_not_stay_on_old_weights_because_new_ones_fail_to_load():
    pool = busy(2, follow_latest=True)
    for _ in range(2):
        [replica_id] = give_back(pool)
        pool.reports[replica_id].load_errors["one"] = "out of memory"
        pool.report()
    pool.wait(0.2)
    assert pool.results["old"].error.reason == "WEIGHTS_NOT_LOADED"


def test_the_tail_of_an_older_revision_is_gathered_to_free_replicas_for_a_new_batch():
    pool = busy(4)
    pool.submit("new", revision="one", n=60, max_tokens=2000)
    assert len(give_back(pool)) == 3 and loads(pool, "") == [0, 0, 0, 8]
    pool.load()
    assert loads(pool, "one") == [0, 20, 20, 20]
    for sent in pool.of("old"):
        pool.answer(sent, 4)
    assert {span.revision for s in pool.results["old"].sequences for span in s.spans} == {"base"}


def test_one_request_on_other_weights_takes_one_replica():
    pool = busy(4)
    pool.submit("new", revision="one")
    assert len(give_back(pool)) == 1 and len(pool.running) == 8


@pytest.mark.parametrize("options", [{"slots": 2}, {"presence_penalty": 0.5}])
def test_work_that_has_nowhere_to_go_or_cannot_continue_is_left_to_end(options):
    pool = busy(4, **options)
    pool.submit("new", revision="one", n=60)
    pool.wait(2)
    assert not pool.stopped and list(pool.wanted.values()) == [[""]] * 4
