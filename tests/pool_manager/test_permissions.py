"""One pool-manager with tokens and --allow-path."""

import functools
import json
import shutil

import pytest
from click.testing import CliRunner

from rollpool.internal.v1 import work_pb2
from rollpool.pool_manager.command import command
from rollpool.v1 import resources_pb2 as pb
from tests.pool_manager.running import Peer, assigned, node_report, start_pool_manager
from tests.support.models import adapter, micro_model
from tests.support.redis import start_redis
from tests.support.waiting import wait_until

ROLES = {"ann": "trainer", "bob": "trainer", "ops": "operator", "node": "service"}
TOKENS = {name: f"{name}-0123456789abcdef" for name in ROLES}


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("permissions")
    callers = [{"name": name, "role": ROLES[name], "token": TOKENS[name]} for name in ROLES]
    (folder / "tokens.json").write_text(json.dumps(callers))
    for side in ("allowed", "allowed-not"):
        shutil.copytree(micro_model(), folder / side / "model")
        shutil.copytree(adapter(micro_model(), 1), folder / side / "adapter")
    flags = ["--tokens-file", folder / "tokens.json", "--allow-path", folder / "allowed"]
    with start_redis(folder / "redis") as redis, start_pool_manager(folder, redis, *flags) as pm:
        pm.inside, pm.outside = folder / "allowed", folder / "allowed-not"
        yield pm


@pytest.fixture
def pm(process):
    process.token = TOKENS["ann"]
    process.job = process.create("anns", process.inside / "model")
    yield process
    process.token = TOKENS["ops"]
    for job in process.call("ListJobs").jobs:
        process.call("DeleteJob", job_id=job.job_id)


@pytest.mark.parametrize(
    "method",
    [
        "CreateJob",
        "GetJob",
        "UpdateJob",
        "RenewJob",
        "RewindJob",
        "DeleteJob",
        "PublishRevision",
        "ListRevisions",
        "DeleteRevision",
        "AcquireDevices",
        "ReleaseDevices",
    ],
)
def test_a_trainer_cannot_reach_anothers_job(pm, method):
    same = {"base_model": pm.job.base_model, "tuning": pb.TUNING_LORA}
    pm.token = TOKENS["bob"]

    refusal = pm.refusal(method, job_id="anns", **(same if method == "CreateJob" else {}))

    assert refusal.reason == "PERMISSION_DENIED"
    pm.token = TOKENS["ops"]
    assert pm.call("GetJob", job_id="anns").job.owner == "ann"


def test_a_trainer_sees_only_its_own_part_of_a_shared_pool(pm):
    digest = pm.publish(pm.job, "secret", pm.inside / "adapter").digest
    pm.token = TOKENS["bob"]
    assert not pm.call("ListJobs").jobs
    assert not pm.call("ListPools").pools
    assert pm.refusal("GetPool", pool_id=pm.job.pool_id).reason == "POOL_NOT_FOUND"
    pm.create("bobs", pm.inside / "model")

    def seen_by(name):
        pm.token = TOKENS[name]
        (pool,) = pm.call("ListPools").pools
        return pool.job_ids, pool.replicas[0].revisions

    pm.token = TOKENS["node"]
    assert [job.owner for pool in pm.view().pools for job in pool.jobs] == ["ann", "bob"]
    with Peer(
        functools.partial(pm.control.SyncNode, metadata=pm.metadata), node_report("a")
    ) as node:
        (assignment,) = wait_until(lambda: assigned(node))
        replica = pb.Replica(replica_id=assignment.replica_id, pool_id=assignment.pool_id)
        report = work_pb2.ReplicaReport(replica=replica, digests=["", digest])
        node.report(node_report("a", replicas=[report]))

        wait_until(lambda: seen_by("ops") == (["anns", "bobs"], ["base", "anns/secret"]))
        assert seen_by("bob") == (["bobs"], ["base"])


def bad_path(pm, kind, how):
    outside, path = pm.outside / kind, pm.inside / f"{kind}-{how}"
    if how == "folder link":
        path.symlink_to(outside)
    elif how == "file link":
        file = next(shutil.copytree(outside, path).glob("*.safetensors"))
        file.unlink()
        file.symlink_to(outside / file.name)
    dots = f"{pm.inside}/../{pm.outside.name}/{kind}"
    return str({"outside": outside, "missing": outside / "no", "dots": dots}.get(how, path))


@pytest.mark.parametrize("how", ["outside", "missing", "dots", "folder link", "file link"])
def test_folders_that_lead_outside_the_allowed_paths_are_refused(pm, how):
    model, weights = bad_path(pm, "model", how), bad_path(pm, "adapter", how)

    create = pm.refusal("CreateJob", job_id="new", base_model=model, tuning=pb.TUNING_FULL)
    publish = pm.refusal("PublishRevision", job_id="anns", revision="r", path=weights, move=True)

    assert create.reason == publish.reason == "PERMISSION_DENIED"
    assert "--allow-path" in create.message
    assert (pm.outside / "adapter" / "adapter_model.safetensors").exists()


def test_a_hub_name_is_no_path_and_a_link_inside_is_resolved(pm):
    (pm.inside / "latest").symlink_to(pm.inside / "model")

    assert pm.create("hub", "nobody/nothing").base_model == "nobody/nothing"
    assert pm.create("linked", pm.inside / "latest").pool_id == pm.job.pool_id


def test_listening_off_loopback_needs_an_allowed_path(monkeypatch):
    monkeypatch.setattr("rollpool.pool_manager.command.Server", None)  # nothing may be bound

    result = CliRunner().invoke(command, ["--listen", "0.0.0.0:0", "--insecure"])

    assert result.exit_code == 1
    assert "without --allow-path" in result.output
