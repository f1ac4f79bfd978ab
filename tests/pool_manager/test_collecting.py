"""The publisher with a real store and a real Redis, in this process and with no grace."""

import asyncio
import shutil
import threading
from dataclasses import asdict

import pytest

from rollpool.common.config import Config
from rollpool.common.errors import RollpoolError
from rollpool.common.redis_client import open_redis
from rollpool.pool_manager import publishing
from rollpool.pool_manager.core import jobs, retention, specs
from rollpool.pool_manager.core.records import Model
from rollpool.pool_manager.leader import Leader
from rollpool.pool_manager.permissions import AllowedPaths
from rollpool.pool_manager.redis_state import RedisState
from rollpool.pool_manager.weights.base_model import resolve_base_model
from rollpool.pool_manager.weights.store import WeightsStore
from rollpool.v1 import pool_pb2
from tests.pool_manager.cluster import LORA
from tests.support.models import adapter, micro_model
from tests.support.redis import start_redis
from tests.support.waiting import async_wait_until

MODEL = micro_model()


class PausingStore(WeightsStore):
    """Can hold a publish between storing its weights and naming them."""

    def __init__(self, root):
        super().__init__(root)
        self.may_return, self.adds, self.listings = threading.Event(), 0, 0
        self.may_return.set()

    def add(self, *arguments, **options):
        stored = super().add(*arguments, **options)
        self.adds += 1
        assert self.may_return.wait(20)
        return stored

    def digests(self):
        self.listings += 1
        return super().digests()


class Bench:
    def __init__(self, server, redis, folder):
        self.server, self.redis, self.store = server, redis, PausingStore(folder)
        self.leader = Leader(RedisState(redis), Config(), lambda _: asyncio.sleep(0))
        self.publisher = publishing.Publisher(self.leader, self.store, AllowedPaths())

    async def create(self, job_id):
        request = pool_pb2.CreateJobRequest(
            job_id=job_id, base_model=str(MODEL), tuning=LORA, keep_revisions=2
        )
        spec = specs.read_spec(request, Config().limits)
        model = Model(**asdict(resolve_base_model(str(MODEL))))
        return await self.leader.apply(
            lambda state, now: jobs.create(state, job_id, spec, model, now)
        )

    def publish(self, job_id, name, path, move=False):
        fields = {"job_id": job_id, "revision": name, "path": str(path), "move": move}
        return asyncio.create_task(
            self.publisher.publish(pool_pb2.PublishRevisionRequest(**fields))
        )


@pytest.fixture
async def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "UNUSED_GRACE_S", 0.0)
    monkeypatch.setattr(publishing, "COLLECT_EVERY_S", 0.01)
    with start_redis(tmp_path / "redis") as server:
        async with open_redis(server.url) as redis:
            bench = Bench(server, redis, tmp_path / "weights")
            await bench.leader.step()
            tasks = [
                asyncio.create_task(run()) for run in (bench.leader.run, bench.publisher.collect)
            ]
            yield bench
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def test_disk_and_redis_level_off_and_a_pinned_revision_stays(bench):
    job = await bench.create("job")
    first = await bench.publish("job", "early", adapter(MODEL, 0))
    (catalog,) = await bench.redis.keys("*catalog*")
    await bench.redis.hset(catalog, "pins:1", 1)

    for step in range(60):
        await bench.publish("job", f"step-{step}", adapter(MODEL, 1 + step % 6))

    assert [each.name for each in job.revisions] == ["base", "early", "step-58", "step-59"]
    named = {each.digest for each in job.revisions[1:]}
    await async_wait_until(lambda: bench.store.digests() == named)
    assert first.digest in named
    assert (await bench.redis.hlen(catalog), await bench.redis.dbsize()) == (10, 3)


@pytest.mark.parametrize("overdue_s", [0.0, 60.0])
async def test_weights_that_a_publish_is_about_to_name_stay(bench, monkeypatch, overdue_s):
    monkeypatch.setattr(publishing, "COLLECT_OVERDUE_S", overdue_s)
    await bench.create("job")
    bench.store.may_return.clear()
    slow = bench.publish("job", "r", adapter(MODEL, 1))
    await async_wait_until(lambda: bench.store.adds)
    listings = bench.store.listings
    collecting = bench.publisher._collecting
    await async_wait_until(lambda: bench.store.listings > listings + 2 or collecting.locked())

    bench.store.may_return.set()

    assert bench.store.digests() == {(await slow).digest}


async def test_files_that_were_moved_as_redis_failed_are_published_by_the_retry(bench, tmp_path):
    await bench.create("job")
    folder = shutil.copytree(adapter(MODEL, 1), tmp_path / "step")
    bench.store.may_return.clear()
    attempt = bench.publish("job", "r", folder, move=True)
    await async_wait_until(lambda: bench.store.adds)
    bench.server.kill()
    await bench.leader.step()
    bench.store.may_return.set()
    with pytest.raises(RollpoolError) as raised:
        await attempt
    assert raised.value.reason == "REDIS_UNAVAILABLE"
    bench.server.restart()
    await bench.leader.step()

    revision = await bench.publish("job", "r", folder, move=True)

    assert (revision.number, bench.store.digests()) == (1, {revision.digest})


async def test_a_publish_finishes_after_its_caller_has_hung_up(bench):
    job = await bench.create("job")
    bench.store.may_return.clear()
    call = bench.publish("job", "r", adapter(MODEL, 1))
    await async_wait_until(lambda: bench.store.adds)

    call.cancel()
    bench.store.may_return.set()

    await async_wait_until(lambda: job.revisions[-1].name == "r")
