"""Puts the service together and runs it until it is cancelled."""

from __future__ import annotations

import asyncio
import contextlib
import gc
from pathlib import Path

from rollpool.common import service
from rollpool.common.access import Access
from rollpool.common.addresses import pool_manager_targets
from rollpool.common.metrics import serve_metrics
from rollpool.common.redis_client import open_redis, wait_for_redis
from rollpool.common.server import Server
from rollpool.gateway.callers import Callers
from rollpool.gateway.cluster import Cluster
from rollpool.gateway.dispatchers import Dispatchers
from rollpool.gateway.endpoint_service import EndpointService
from rollpool.gateway.endpoints import Endpoints
from rollpool.gateway.limits import GatewayLimits
from rollpool.gateway.listener import Listener
from rollpool.gateway.metrics import Counts
from rollpool.gateway.models import Models
from rollpool.gateway.routes import Routes
from rollpool.gateway.store.records import Records
from rollpool.gateway.turns import Turns
from rollpool.v1.endpoint_pb2_grpc import add_EndpointServiceServicer_to_server

# At the default of 700 the collector would walk thousands of open streams again and again.
_YOUNG_OBJECTS = 50_000
# An endpoint's settings hold at most a constraint of 256 KiB and a few short lists.
_MAX_RPC_BYTES = 2**20


async def serve(
    limits: GatewayLimits,
    listen: str,
    advertise: str | None,
    rpc_listen: str | None,
    rpc_advertise: str | None,
    http_tls_cert: Path | None,
    http_tls_key: Path | None,
    health_listen: str | None,
    redis_url: str,
    pool_manager: str,
    metrics_listen: str | None,
    access: Access,
) -> None:
    pool_managers = pool_manager_targets(pool_manager)
    listener = Listener(listen, access, http_tls_cert, http_tls_key)
    url = listener.url(advertise)
    server = Server(rpc_listen or f"{listener.host}:0", access, health_listen, _MAX_RPC_BYTES)
    redis = open_redis(redis_url, access.credentials)
    await wait_for_redis(redis)

    cluster = Cluster(pool_managers, rpc_advertise or server.address, access.credentials)
    records, counts, models = Records(redis, limits), Counts(), Models(cluster)
    endpoints, dispatchers = Endpoints(records, cluster), Dispatchers(cluster, access.credentials)
    turns = Turns(records, dispatchers, models, counts)
    routes = Routes(Callers(access, cluster, endpoints), turns, counts, limits)
    servicer = EndpointService(url, cluster, records, endpoints, dispatchers, models)
    server.add("rollpool.v1.EndpointService", add_EndpointServiceServicer_to_server, servicer)
    serve_metrics(metrics_listen, counts.collect)
    await server.start()
    async with contextlib.AsyncExitStack() as cleanup:
        for close in redis.aclose, dispatchers.close, turns.close, server.stop:
            cleanup.push_async_callback(close)
        async with asyncio.TaskGroup() as tasks, listener.serving(routes.application()):
            tasks.create_task(cluster.run())
            tasks.create_task(endpoints.sweep())
            service.announce("gateway", listener.address)
            gc.freeze()
            gc.set_threshold(_YOUNG_OBJECTS)
            try:
                await asyncio.Event().wait()
            finally:
                await server.set_serving(False)
