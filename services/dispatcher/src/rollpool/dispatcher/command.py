"""`rollpool dispatcher`: puts the service together and runs it until it is told to stop."""

from __future__ import annotations

import asyncio
import gc
import uuid
from typing import Any

import click

from rollpool.common import service
from rollpool.common.access import Access
from rollpool.common.addresses import pool_manager_targets
from rollpool.common.metrics import serve_metrics
from rollpool.common.redis_client import open_redis, wait_for_redis
from rollpool.common.server import health_flag
from rollpool.dispatcher.api.intake import Intake
from rollpool.dispatcher.api.listener import Listener
from rollpool.dispatcher.api.results import Results
from rollpool.dispatcher.api.service import SamplingService
from rollpool.dispatcher.cluster import Cluster
from rollpool.dispatcher.metrics import collect
from rollpool.dispatcher.reader.readers import Readers
from rollpool.dispatcher.store.requests import RequestStore
from rollpool.dispatcher.store.room import RedisRoom

# At the default of 700 the collector would walk a large backlog again and again.
_YOUNG_OBJECTS = 50_000


@click.command("dispatcher")
@service.listen_flag(7401)
@health_flag()
@service.advertise_flag()
@service.redis_flag()
@service.pool_manager_flag()
@service.telemetry_flags("dispatcher")
@service.access_flags
def command(**flags: Any) -> None:
    """Accept requests and send their sequences to replicas."""
    service.run_service(lambda: _serve(**flags))


async def _serve(
    listen: str,
    health_listen: str | None,
    advertise: str | None,
    redis_url: str,
    pool_manager: str,
    metrics_listen: str | None,
    access: Access,
) -> None:
    pool_managers = pool_manager_targets(pool_manager)
    listener = Listener(listen, access, health_listen)
    address, holder = advertise or listener.address, uuid.uuid4().hex
    redis = open_redis(redis_url, access.credentials)
    await wait_for_redis(redis)

    store, room = RequestStore(redis), RedisRoom(redis)
    cluster = Cluster(redis, pool_managers, address, access.credentials)
    intake, results = Intake(store, room, cluster), Results(redis, store, holder)
    readers = Readers(redis, cluster, results.on_saved, holder, address)
    cluster.listeners.append(lambda: room.on_jobs(cluster.jobs()))
    cluster.activity = readers.activity
    serve_metrics(metrics_listen, lambda: collect(readers.reading, intake.refusals))
    await cluster.load()
    await listener.start(SamplingService(cluster, store, intake, results, readers))
    service.announce("dispatcher", listener.address)
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        async with asyncio.TaskGroup() as tasks:
            for loop in cluster.run, readers.run, results.listen, room.measure, room.free:
                tasks.create_task(loop())
            tasks.create_task(listener.follow(cluster))
    finally:
        await listener.stop()
        await redis.aclose()
