"""`rollpool dispatcher`: puts the service together and runs it until it is told to stop."""

from __future__ import annotations

import asyncio
import gc
import uuid

import click

from rollpool.common import service
from rollpool.common.access import Access
from rollpool.common.redis_client import open_redis, wait_for_redis
from rollpool.common.server import Server
from rollpool.dispatcher.cluster import Cluster
from rollpool.dispatcher.intake import Intake
from rollpool.dispatcher.readers import Readers
from rollpool.dispatcher.results import Results
from rollpool.dispatcher.service import SamplingService
from rollpool.dispatcher.store.requests import RequestStore
from rollpool.v1.sampling_pb2_grpc import add_SamplingServiceServicer_to_server

# At the default of 700 the collector would walk a large backlog again and again.
_YOUNG_OBJECTS = 50_000


@click.command("dispatcher")
@service.listen_flag(7401)
@service.advertise_flag()
@service.redis_flag()
@service.pool_manager_flag()
@service.access_flags
def command(
    listen: str, advertise: str | None, redis_url: str, pool_manager: str, access: Access
) -> None:
    """Accept requests and send their sequences to replicas."""
    pool_managers = [address.strip() for address in pool_manager.split(",")]
    service.run_service(lambda: _serve(listen, advertise, redis_url, pool_managers, access))


async def _serve(
    listen: str, advertise: str | None, redis_url: str, pool_managers: list[str], access: Access
) -> None:
    server = Server(listen, access)
    address, holder = advertise or server.address, uuid.uuid4().hex
    redis = open_redis(redis_url, access.credentials)
    await wait_for_redis(redis)

    store = RequestStore(redis)
    cluster = Cluster(redis, pool_managers, address, access.credentials)
    intake, results = Intake(redis, store, cluster), Results(redis, store, holder)
    readers = Readers(redis, cluster, results, holder, address)
    cluster.activity = readers.activity
    await cluster.load()
    server.add(
        "rollpool.v1.SamplingService",
        add_SamplingServiceServicer_to_server,
        SamplingService(cluster, store, intake, results, readers),
    )
    await server.start()
    service.announce("dispatcher", server.address)
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        async with asyncio.TaskGroup() as tasks:
            for loop in cluster.run, readers.run, results.listen, intake.watch_memory:
                tasks.create_task(loop())
    finally:
        await server.stop()
        await redis.aclose()
