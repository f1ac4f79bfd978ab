"""Which sequence the default scheduling sends next, and where."""

import json
from collections import Counter

import pytest

from rollpool.dispatcher.scheduling.lengths.group import GroupLengths
from rollpool.dispatcher.scheduling.order import WINDOW_REQUESTS_PER_REPLICA
from rollpool.dispatcher.scheduling.step_model import QUICK_SEQUENCES
from rollpool.dispatcher.scheduling.target import KV_HEADROOM_TOKENS
from rollpool.internal.v1.work_pb2 import ATTEMPT_END_STOPPED as STOPPED
from tests.support.core import Pool

NAMED_POLICY = json.dumps({"models": [{"name": "model", "routing": {"policy": "load_based"}}]})
BUCKETS = json.dumps({"models": [{"name": "model", "routing": {"buckets": [{"id": "all"}]}}]})


def backlog(names, *, slots, n, config=""):
    """The groups arrive while the replica is full, and then all of its room comes free."""
    pool = Pool(slots=slots, config=config)
    pool.submit("before", n=slots, max_tokens=2000)
    for position, name in enumerate(names):
        pool.submit(name, n=n, prompt=9 + position, max_tokens=2000)
    pool.cancel("before")
    pool.report(progress=[pool.progress(sent, 0, STOPPED) for sent in pool.of("before")])
    return pool


def sent_after(pool, count):
    return "".join(sent.request_id for sent in pool.history[count:])


@pytest.mark.parametrize("config", ["", NAMED_POLICY, BUCKETS])
def test_one_sample_of_each_group_goes_before_any_second(config):
    assert sent_after(backlog("abc", slots=3, n=4, config=config), 3) == "abc"


def test_the_group_whose_sample_runs_longest_goes_next():
    pool = backlog("abc", slots=3, n=3)
    a, b, c = pool.on("r0")
    pool.make(c, 1200)
    pool.answer(a, 20)
    pool.answer(b, 300)
    pool.answer(c, 1)
    assert sent_after(pool, 6) == "ccb"


def test_a_prompt_that_was_long_in_an_earlier_epoch_goes_first():
    pool = Pool(slots=1)
    for name, prompt, length in [("short", 10, 20), ("long", 11, 1500)]:
        pool.submit(f"{name}-1", prompt=prompt, max_tokens=2000)
        pool.answer(pool.on("r0")[0], length)
    pool.submit("before")
    pool.submit("short-2", prompt=10, max_tokens=2000)
    pool.submit("long-2", prompt=11, max_tokens=2000)
    pool.answer(pool.on("r0")[0], 1)
    assert pool.of("long-2")


def test_a_short_request_is_overtaken_by_one_window_of_long_ones_at_most():
    pool = Pool(slots=1)
    pool.submit("before")
    pool.submit("short", max_tokens=2)
    overtaken = 0
    while not pool.of("short"):
        assert overtaken < WINDOW_REQUESTS_PER_REPLICA
        pool.submit(f"long{overtaken}", max_tokens=2000)
        pool.now_s += 1
        pool.make(pool.on("r0")[0], 1)
        pool.now_s += 1
        pool.answer(pool.on("r0")[0], 90)
        overtaken += 1
    assert overtaken > 10


def test_a_pass_ranks_only_what_changed(monkeypatch):
    pool = Pool(slots=8)
    for i in range(2000):
        pool.submit(f"q{i}", n=4)
    asked, expected = [], GroupLengths.expected_tokens
    monkeypatch.setattr(GroupLengths, "expected_tokens", lambda *a: asked.append(a) or expected(*a))
    pool.answer(pool.on("r0")[0], 5)
    assert 0 < len(asked) < 8


def test_engines_that_answer_at_once_are_spared_all_prediction(monkeypatch):
    pool = Pool(2)
    for i in range(QUICK_SEQUENCES):
        pool.submit(f"q{i}")
        pool.answer(pool.of(f"q{i}")[0], 100)
    monkeypatch.delattr(GroupLengths, "expected_tokens")
    pool.submit("next", n=12)
    pool.wait(0.3)
    assert len(pool.running) == 8


@pytest.mark.parametrize("replicas", [4, 20])
def test_a_burst_that_comes_in_pieces_is_spread_evenly(replicas):
    pool = Pool(replicas, slots=256, kv_tokens=1_000_000)
    for i in range(5 * replicas):
        pool.submit(f"q{i}", n=8, prompt=20 + i, max_tokens=2000)
    loads = [len(pool.on(replica)) for replica in pool.reports]
    assert max(loads) - min(loads) <= 2
    assert max(Counter((s.request_id, s.attempt.replica_id) for s in pool.history).values()) <= 2


def test_on_busy_replicas_a_group_with_a_long_prompt_and_short_outputs_stays_together():
    pool = Pool(4, slots=64)
    pool.submit("busy", n=64, max_tokens=30)
    for i in range(4):
        pool.submit(f"q{i}", n=8, prompt=[i] * 2000, max_tokens=30)
    homes = [{sent.attempt.replica_id for sent in pool.of(f"q{i}")} for i in range(4)]
    assert sorted(map(sorted, homes)) == [["r0"], ["r1"], ["r2"], ["r3"]]


def test_a_large_group_with_a_long_prompt_still_uses_every_replica():
    pool = Pool(4, slots=64)
    pool.submit("q", n=4 * 8, prompt=2000, max_tokens=30)
    assert [len(pool.on(replica)) for replica in pool.reports] == [8] * 4


@pytest.mark.parametrize("config", ["", NAMED_POLICY])
def test_kv_is_left_for_sequences_to_grow_into_and_is_given_back(config):
    pool = Pool(slots=256, kv_tokens=5000, config=config)
    pool.submit("q", n=100, max_tokens=4000)
    assert 10 < len(pool.running) < 0.8 * 5000 / (8 + KV_HEADROOM_TOKENS)
    assert pool.why("q") == "capacity"
    while pool.running:
        pool.answer(pool.on("r0")[0], 10)
    pool.assert_at_rest()


@pytest.mark.parametrize(("looked_up", "running"), [(500, 8), (0, 2)])
def test_a_groups_prompt_takes_room_once_unless_the_engine_has_no_prefix_cache(looked_up, running):
    pool = Pool(slots=64, kv_tokens=3000)
    load = pool.reports["r0"].replica.load
    load.generated_tokens, load.cache_query_tokens = 100, looked_up
    pool.report()
    pool.submit("q", n=8, prompt=1024, max_tokens=30)
    assert len(pool.running) == running
    while pool.running:
        pool.answer(pool.on("r0")[0], 10)
    pool.assert_at_rest()
