import pytest

from rollpool.common.errors import RollpoolError
from rollpool.pool_manager.core import revisions
from rollpool.pool_manager.core.records import Revision
from rollpool.pool_manager.core.retention import UNUSED_GRACE_S, Retention
from tests.pool_manager.cluster import Cluster


def publish(job, name, keep=False):
    return revisions.publish(job, Revision(name, 0, 0.0, digest=name, keep=keep), job.rewinds)


@pytest.mark.parametrize(
    ("keep_revisions", "published", "surplus"),
    [(4, "abcd", ""), (4, "abcdef", "ab"), (1, "abc", "ab"), (2, "aBcde", "ac"), (1, "", "")],
)
def test_all_but_the_newest_and_the_kept_are_surplus(keep_revisions, published, surplus):
    job = Cluster().create("job", keep_revisions=keep_revisions)

    for name in published:
        publish(job, name, keep=name.isupper())

    assert "".join(each.name for each in revisions.surplus(job)) == surplus


def test_a_publish_that_a_rewind_overtook_is_refused():
    job = Cluster().create("job")
    first, _ = publish(job, "a"), publish(job, "b")

    revisions.rewind(job, first)

    with pytest.raises(RollpoolError, match="was rewound"):
        revisions.publish(job, Revision("c", 0, 0.0, digest="c"), rewinds_at_start=0)


def test_rewinding_to_the_newest_removes_nothing_but_refuses_a_publish_in_progress():
    job = Cluster().create("job")

    revisions.rewind(job, publish(job, "a"))

    assert len(job.revisions) == 2
    with pytest.raises(RollpoolError, match="was rewound"):
        revisions.publish(job, Revision("b", 0, 0.0, digest="b"), rewinds_at_start=0)


def test_weights_go_only_after_no_revision_or_engine_has_needed_them_for_the_grace():
    cluster, retention = Cluster(), Retention()
    node = cluster.node("a")
    publish(cluster.create("job"), "named")

    def removable_after(seconds):
        cluster.wait(seconds)
        return retention.removable(
            cluster.state, {"named", "needed", "late", "unused"}, cluster.now
        )

    node.run(needed_digests=["needed"])
    assert removable_after(0) == removable_after(UNUSED_GRACE_S - 1) == set()
    node.run(needed_digests=["needed", "late"])
    assert removable_after(2) == {"unused"}
    node.run()
    assert removable_after(0) == removable_after(UNUSED_GRACE_S - 1) == {"unused"}
    assert removable_after(2) == {"needed", "late", "unused"}


def test_no_weights_go_while_a_node_has_yet_to_reconnect():
    cluster, retention = Cluster(), Retention()
    cluster.node("a").silent = True
    cluster.restart()
    retention.removable(cluster.state, {"unknown"}, cluster.now)

    cluster.wait(UNUSED_GRACE_S + 1)

    assert retention.removable(cluster.state, {"unknown"}, cluster.now) == set()
