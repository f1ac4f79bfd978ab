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


def run_and_resume(published, name, digest):
    """Capitals are kept, two others stay, and the pool-manager restarts before the resume."""
    cluster = Cluster()
    job = cluster.create("job", keep_revisions=2)
    for each in published:
        publish(job, each, keep=each.isupper())
        revisions.forget(job, {surplus.number for surplus in revisions.surplus(job)})
    cluster.restart()
    job = cluster.state.jobs["job"]
    return job, revisions.resume(job, Revision(name, 0, 0.0, digest=digest))


@pytest.mark.parametrize(
    ("published", "name", "digest", "left", "number", "warns"),
    [
        ("", "a", "a", "a", 1, False),
        ("abc", "b", "b", "b", 2, False),
        ("Abc", "b", "other", "Ab", 4, False),
        ("AbCdef", "b", "b", "Ab", 7, False),
        ("AbCdef", "d", "d", "ACd", 7, False),
        ("aBcdaEfg", "a", "a", "Ba", 9, False),
        ("AbCde", "x", "x", "ACx", 6, True),
        ("abc", "x", "x", "x", 4, False),
    ],
)
def test_a_resume_leaves_nothing_that_came_after_its_name(
    published, name, digest, left, number, warns
):
    job, warnings = run_and_resume(published, name, digest)

    assert "".join(each.name for each in job.revisions[1:]) == left
    assert (job.revisions[-1].number, job.revisions[-1].digest) == (number, digest)
    assert (job.resumes, job.rewinds, bool(warnings)) == (1, 1, warns)


@pytest.mark.parametrize(
    ("name", "digest", "step"),
    [("g", "g", 7), ("g", "other", 7), ("d", "d", 4), ("unknown", "unknown", 9)],
    ids=["listed", "with other weights", "retired", "unknown, so as late as it could be"],
)
def test_the_steps_from_an_older_revision_stay_the_same_across_a_resume(name, digest, step):
    job, _ = run_and_resume("aBcdefgh", name, digest)
    publish(job, "next")

    steps = {each.name: each.number - each.skipped_numbers for each in job.revisions}
    assert (steps["B"], steps[name], steps["next"]) == (2, step, step + 1)


def test_a_kept_name_that_is_resumed_with_other_weights_is_still_kept():
    job, _ = run_and_resume("Abc", "A", "other")

    assert [(each.digest, each.keep) for each in job.revisions[1:]] == [("other", True)]


def test_a_job_remembers_a_bounded_number_of_retired_names(monkeypatch):
    monkeypatch.setattr(revisions, "MAX_PAGES", 2)

    job, warnings = run_and_resume(["first", "KEPT", *map(str, range(100))], "first", "first")

    assert len(job.retired) == 2
    assert [each.name for each in job.revisions] == ["base", "KEPT", "first"]
    assert "up to 'KEPT'" in warnings[0]
