"""Chains, collection, ownership and repair, on a folder and on a real S3 server."""

import json
import shutil
import uuid

import obstore
import pytest
from click.testing import CliRunner

from rollpool.agent.weights.sources import Transfer
from rollpool.cli import store as store_command
from rollpool.common.access import Caller, current_caller
from rollpool.common.errors import RollpoolError
from rollpool.common.weights.fetching import fetch, read_manifest
from rollpool.common.weights.stored import DamagedWeights, verify
from rollpool.pool_manager import collecting
from rollpool.pool_manager.command import _open_store
from rollpool.pool_manager.core import jobs
from rollpool.pool_manager.weights import chains
from rollpool.pool_manager.weights.bucket_store import BucketStore
from rollpool.pool_manager.weights.spool import UploadBounds
from rollpool.v1 import pool_pb2
from tests.pool_manager.bench import MODEL, start_bench
from tests.pool_manager.running import start_pool_manager
from tests.support.models import adapter, read_safetensors
from tests.support.s3 import start_s3
from tests.support.waiting import async_wait_until, wait_until
from tests.weights.uploading import as_contents, contents, parts_of, stepped

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_grace")]

CONFIG = {"r": 16, "lora_alpha": 16}
START = read_safetensors(adapter(MODEL, 1, rank=16) / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with start_s3(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def url(s3, monkeypatch):
    monkeypatch.setattr(collecting, "COLLECT_EVERY_S", 0.02)
    return s3.new_url()


class Trainer:
    def __init__(self):
        self.tensors, self.digest, self.steps = START, "", 0

    async def step(self, bench, **options):
        before, self.steps = self.tensors, self.steps + 1
        self.tensors = stepped(before, self.steps)
        parts = parts_of(self.tensors, before if self.digest else None, adapter_config=CONFIG)
        revision = await self.send(bench, parts, self.digest, **options)
        self.digest = revision.digest
        return revision

    async def send(self, bench, parts, base="", **options):
        uid, upload_id = bench.leader.term().state.jobs["job"].uid, uuid.uuid4().hex
        with bench.store.uploads.begin(uid, upload_id, base) as spool:
            spool.append(0, parts, UploadBounds(100, 10**6))
        self.upload = {"upload_id": upload_id, "parts": len(parts)}
        return await bench.publish("job", f"step-{self.steps}", "", upload=self.upload, **options)


def join(source, revision, tmp_path):
    """What a node that holds nothing fetches."""
    (folder := tmp_path / uuid.uuid4().hex).mkdir()
    fetched = fetch(source, read_manifest(source, revision.digest), folder, {}.get)
    verify(folder, revision.digest)
    return fetched, contents(folder)


def stored(bench):
    return set().union(*chains.listed_objects(bench.store.objects).values())


async def delete_job(bench):
    await bench.leader.apply(lambda state, now: jobs.delete(state, "job", "", now))


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize(
    ("steps", "links"), [(14, 3), pytest.param(200, 32, marks=pytest.mark.matrix)]
)
async def test_the_store_levels_off_and_kept_and_newest_revisions_stay_whole(
    server, tmp_path, url, monkeypatch, in_bucket, steps, links
):
    monkeypatch.setattr(chains, "MAX_LINKS", links)
    async with start_bench(server, tmp_path / "weights", url if in_bucket else "") as bench:
        await bench.create("job")
        trainer = Trainer()
        for step in range(1, steps + 1):
            newest = await trainer.step(bench, keep=step == 3)
            if step == 3:
                kept, kept_tensors = newest, trainer.tensors

        # Three revisions have a manifest and a chain. The kept one is a whole and two differences,
        # and the other two share at most a chain's worth of differences and two wholes.
        await async_wait_until(lambda: len(stored(bench)) <= 6 + 3 + (links + 1) + 2)
        await async_wait_until(lambda: len(bench.store.digests()) == 3)
        await async_wait_until(
            lambda: len(bench.store.folders.digests()) == (1 if in_bucket else 3)
        )
        await async_wait_until(lambda: not bench.collector._sweep_due)
        source = bench.store.objects if in_bucket else bench.store
        fetched, tensors = join(source, kept, tmp_path)
        assert (fetched.differences, tensors) == (2 * in_bucket, as_contents(kept_tensors))
        fetched, tensors = join(source, newest, tmp_path)
        assert tensors == as_contents(trainer.tensors)
        assert fetched.differences <= links

        await delete_job(bench)
        await async_wait_until(lambda: not stored(bench) and not bench.store.objects.list("owners"))
        await async_wait_until(lambda: not bench.store.folders.digests())


async def test_a_leader_on_another_machine_takes_a_difference_from_the_bucket(
    server, tmp_path, url
):
    trainer = Trainer()
    async with start_bench(server, tmp_path / "first", url) as bench:
        await bench.create("job")
        for _ in range(3):
            await trainer.step(bench)

    async with start_bench(server, tmp_path / "second", url) as bench:
        revision = await trainer.step(bench)

        fetched, tensors = join(bench.store.objects, revision, tmp_path)
        assert (fetched.differences, tensors) == (3, as_contents(trainer.tensors))
        assert revision.path == f"{url}/{revision.digest}"


async def test_publishing_again_repairs_a_broken_chain(server, tmp_path, s3, url):
    async with start_bench(server, tmp_path / "cache", url) as bench:
        await bench.create("job")
        trainer = Trainer()
        first, second = await trainer.step(bench), await trainer.step(bench)
        obstore.put(s3.objects(url), f"wholes/{first.digest}", bytes(first.size_bytes))
        with pytest.raises(DamagedWeights, match="fails its checksum"):
            join(bench.store.objects, second, tmp_path)
        # Meanwhile the pool-manager's own copy serves a node, even one that reads the bucket.
        for source in bench.store, Transfer(second.path, bench.store):
            assert join(source, second, tmp_path)[1] == as_contents(trainer.tensors)

        assert await trainer.send(bench, parts_of(trainer.tensors, adapter_config=CONFIG)) == second

        assert join(bench.store.objects, second, tmp_path)[1] == as_contents(trainer.tensors)


async def test_an_empty_redis_leaves_a_buckets_weights_and_an_operator_recovers_them(
    server, tmp_path, url
):
    trainer = Trainer()
    async with start_bench(server, tmp_path / "cache", url) as bench:
        await bench.create("job")
        first, second = await trainer.step(bench), await trainer.step(bench)
    server.restart_empty()
    shutil.rmtree(tmp_path / "cache")

    async with start_bench(server, tmp_path / "cache", url) as bench:
        await bench.collect_twice()
        foreign = {each.revision: each.path for each in await bench.collector.foreign()}
        assert foreign == {"step-1": first.path, "step-2": second.path}
        await bench.collector.adopt([first.digest])
        await async_wait_until(lambda: bench.store.digests() == {second.digest})
        await async_wait_until(lambda: not bench.collector._sweep_due)

        job = await bench.create("job")
        job.owner = "ann"
        current_caller.set(Caller("ann", "trainer"))
        request = pool_pb2.PublishRevisionRequest(job_id="job", revision="r", path=second.path)
        with pytest.raises(RollpoolError, match="needs the operator role"):
            await bench.publisher.publish(request)
        assert (await bench.publish("job", "r", second.path)).digest == second.digest


@pytest.mark.matrix
def test_the_store_command_lists_adopts_and_clears_a_buckets_weights(server, tmp_path, s3, url):
    def run(*words):
        done = CliRunner().invoke(store_command.command, [*words, "--pool-manager", pm.address])
        assert done.exit_code == 0, done.output
        return done.stdout

    def listed():
        return {each["revision"]: each["path"] for each in json.loads(run("list", "--json"))}

    flags = "--weights-dir", url, "--weights-cache", tmp_path / "cache"
    with start_pool_manager(tmp_path, server, *flags) as pm:
        job = pm.create("job", MODEL)
        used, unused = (pm.publish(job, f"r{seed}", adapter(MODEL, seed)) for seed in (1, 2))
        pm.kill()
        server.restart_empty()
        pm.restart()
        pm.wait_leading()

        assert listed() == {"r1": f"{url}/{used.digest}", "r2": f"{url}/{unused.digest}"}
        assert pm.publish(pm.create("job", MODEL), "again", listed()["r1"]).digest == used.digest
        run("adopt", "--yes")
        assert listed().keys() == {"r2"}
        run("clear", "--yes")
        assert not listed()
        wait_until(lambda: f"chains/{unused.digest}" not in s3.sizes(url), 120)
        assert f"wholes/{used.digest}" in s3.sizes(url)


async def test_a_bucket_that_fails_in_mid_publish_loses_nothing(server, tmp_path, url, monkeypatch):
    async with start_bench(server, tmp_path / "cache", url) as bench:
        job, trainer, write = await bench.create("job"), Trainer(), bench.store.objects.write
        first = await trainer.step(bench)

        def failing(key, *arguments):
            if key.startswith("chains/"):
                raise ConnectionError("reset")
            write(key, *arguments)

        with monkeypatch.context() as patch, pytest.raises(RollpoolError) as raised:
            patch.setattr(bench.store.objects, "write", failing)
            await trainer.step(bench)
        assert raised.value.reason == "WEIGHTS_STORE_FAILED"
        assert (job.revisions[-1], bench.store.digests()) == (first, {first.digest})
        await async_wait_until(
            lambda: all(key.endswith(f"/{first.digest}") for key in stored(bench))
        )

        second = await bench.publish("job", "again", "", upload=trainer.upload)
        assert join(bench.store.objects, second, tmp_path)[1] == as_contents(trainer.tensors)


def test_an_object_of_several_parts_is_read_from_any_offset(url, tmp_path):
    bucket, blocks = BucketStore(url, tmp_path).objects, [bytes([n]) * 2**20 for n in range(9)]
    bucket.write("a/b", blocks, 9 * 2**20)

    for offset in (0, 2**23 - 1, 9 * 2**20):
        assert b"".join(bucket.read("a/b", offset)) == b"".join(blocks)[offset:]


def test_a_store_that_cannot_be_used_is_refused_at_start(s3, url, tmp_path, monkeypatch):
    obstore.put(s3.objects(url), "FORMAT", b"1\n")
    for place, words in (
        (url, "has format '1', and this release reads '2' there"),
        ("s3://", "not of the form"),
        ("gs://bucket", "must be a folder or s3://"),
    ):
        with pytest.raises(RollpoolError, match=words):
            _open_store(place, tmp_path)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(RollpoolError, match=r"cannot be used.*403"):
        _open_store(s3.new_url(), tmp_path)
