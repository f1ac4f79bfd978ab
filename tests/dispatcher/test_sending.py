"""Where a sequence may not be sent: the replica that failed it, and weights older than its own."""

from rollpool.internal.v1 import control_pb2 as control
from rollpool.internal.v1 import work_pb2 as work
from rollpool.v1 import resources_pb2 as resources
from tests.support.core import Pool


def test_a_sequence_that_the_only_prefill_replica_failed_goes_there_again():
    pool = Pool(2)
    pool.reports["r0"].replica.mode = resources.REPLICA_MODE_PREFILL
    pool.reports["r1"].replica.mode = resources.REPLICA_MODE_DECODE
    pool.report()
    pool.submit("q")
    pool.answer(pool.on("r0")[0], 0, work.ATTEMPT_END_FAILED)
    pool.wait(0.2)
    assert [sent.attempt.replica_id for sent in pool.of("q")] == ["r0"]


def test_a_failed_sequence_goes_to_another_replica_even_if_that_is_busier():
    pool = Pool(2)
    pool.submit("q")
    pool.submit("other")
    [first] = pool.of("q")
    pool.answer(first, 0, work.ATTEMPT_END_FAILED)
    pool.wait(0.2)
    assert pool.of("q")[0].attempt.replica_id != first.attempt.replica_id


def test_a_follower_accepted_on_weights_that_the_view_lacks_waits_for_the_view():
    pool = Pool()
    show_view, pool.show_view = pool.show_view, lambda: None
    pool.view = control.PoolView.FromString(pool.view.SerializeToString())
    pool.publish("one")
    pool.submit("q", revision="one", follow_latest=True)
    assert not pool.running and pool.why("q") == "pool_manager"
    pool.publish("two")
    show_view()
    pool.load()
    assert [sent.attempt.digest for sent in pool.of("q")] == ["two"]
