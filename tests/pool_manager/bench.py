"""The leader, the publisher and the collector in this process, on a real store and a real Redis."""

import asyncio
import contextlib
import threading
from dataclasses import asdict

from rollpool.common.access import ANYONE, current_caller
from rollpool.common.config import Config
from rollpool.common.redis_client import open_redis
from rollpool.pool_manager import collecting, publishing
from rollpool.pool_manager.core import jobs, revisions, specs
from rollpool.pool_manager.core.records import ModelFacts
from rollpool.pool_manager.leader import Leader
from rollpool.pool_manager.permissions import AllowedPaths
from rollpool.pool_manager.redis_state import RedisState
from rollpool.pool_manager.weights.base_model import resolve_base_model
from rollpool.pool_manager.weights.bucket_store import BucketStore
from rollpool.pool_manager.weights.store import WeightsStore
from rollpool.v1 import pool_pb2
from tests.pool_manager.cluster import LORA
from tests.support.models import micro_model
from tests.support.waiting import async_wait_until

MODEL = micro_model()


class PausingStore(WeightsStore):
    """Can hold a publish between storing its weights and naming them, and a removal."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.may_return, self.adds, self.passes = threading.Event(), 0, 0
        self.may_remove, self.removals, self.claims = threading.Event(), 0, 0
        self.may_return.set()
        self.may_remove.set()

    def remove(self, digest):
        self.removals += 1
        assert self.may_remove.wait(20)
        super().remove(digest)

    def add(self, *arguments, claim, **options):
        def counted(digest):
            self.claims += 1
            claim(digest)

        stored = super().add(*arguments, claim=counted, **options)
        self.adds += 1
        assert self.may_return.wait(20)
        return stored

    def clear_unfinished(self):
        """The last step of each of the collector's passes."""
        super().clear_unfinished()
        self.passes += 1


class PausingBucketStore(PausingStore, BucketStore):
    pass


class Bench:
    def __init__(self, server, redis, store):
        self.server, self.redis, self.store = server, redis, store
        self.leader = Leader(RedisState(redis), Config(), lambda _: asyncio.sleep(0))
        self.collector = collecting.Collector(self.leader, self.store)
        self.publisher = publishing.Publisher(
            self.leader, self.store, self.collector, AllowedPaths()
        )

    async def create(self, job_id, keep_revisions=2):
        request = pool_pb2.CreateJobRequest(
            job_id=job_id, base_model=str(MODEL), tuning=LORA, keep_revisions=keep_revisions
        )
        spec = specs.read_spec(request, Config().limits)
        model = ModelFacts(**asdict(resolve_base_model(str(MODEL))))
        return await self.leader.apply(
            lambda state, now: jobs.create(state, job_id, spec, model, now)
        )

    def publish(self, job_id, name, path, **options):
        fields = {"job_id": job_id, "revision": name, "path": str(path), **options}

        async def publish():
            current_caller.set(ANYONE)
            published = await self.publisher.publish(pool_pb2.PublishRevisionRequest(**fields))
            return published.revision

        return asyncio.create_task(publish())

    async def pause(self, *arguments, **options):
        """Gives a publish that has stored its weights and waits for `may_return`."""
        self.store.may_return.clear()
        adds, call = self.store.adds, self.publish(*arguments, **options)
        await async_wait_until(lambda: self.store.adds > adds)
        return call

    async def rewind(self, job_id):
        def rewind(state, _):
            revisions.rewind(state.jobs[job_id], state.jobs[job_id].revisions[0])

        await self.leader.apply(rewind)

    async def collect_twice(self):
        passes = self.store.passes
        await async_wait_until(lambda: self.store.passes >= passes + 3)


@contextlib.asynccontextmanager
async def start_bench(server, folder, url=""):
    store = PausingBucketStore(url, folder) if url else PausingStore(folder)
    async with open_redis(server.url) as redis:
        bench = Bench(server, redis, store)
        await bench.leader.step()
        tasks = [asyncio.create_task(run()) for run in (bench.leader.run, bench.collector.run)]
        try:
            yield bench
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await bench.leader.resign()
