"""`rollpool pool-manager`: serves until a signal, then gives up the lease for a standby."""

from __future__ import annotations

import asyncio
import hashlib
import importlib.util
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click
from redis.asyncio import Redis

from rollpool.common.access import Access, is_loopback
from rollpool.common.config import load_config
from rollpool.common.errors import invalid
from rollpool.common.host import cache_folder
from rollpool.common.limits import MIB
from rollpool.common.metrics import serve_metrics
from rollpool.common.redis_client import REDIS_DOWN, open_redis, wait_for_redis
from rollpool.common.server import Server, health_flag
from rollpool.common.service import (
    access_flags,
    announce,
    flag,
    listen_flag,
    redis_flag,
    run_service,
    telemetry_flags,
)
from rollpool.common.weights.stored import BUCKET_SCHEME
from rollpool.internal.v1.control_pb2_grpc import add_ControlServiceServicer_to_server
from rollpool.internal.v1.weights_pb2_grpc import add_WeightsServiceServicer_to_server
from rollpool.pool_manager.collecting import Collector
from rollpool.pool_manager.config_watch import watch_config
from rollpool.pool_manager.control_service import ControlService
from rollpool.pool_manager.leader import Leader
from rollpool.pool_manager.metrics import collect
from rollpool.pool_manager.permissions import AllowedPaths
from rollpool.pool_manager.pool_service import PoolService
from rollpool.pool_manager.publishing import Publisher
from rollpool.pool_manager.redis_state import LEASE_S, RedisState
from rollpool.pool_manager.weights.bucket_store import BucketStore
from rollpool.pool_manager.weights.store import WeightsStore
from rollpool.pool_manager.weights_service import WeightsService
from rollpool.v1.pool_pb2_grpc import add_PoolServiceServicer_to_server

if TYPE_CHECKING:
    from rollpool.pool_manager.kubernetes.backend import Backend

log = logging.getLogger(__name__)

# Weights come in small messages, so a larger one is refused before it is buffered.
MAX_CALL_BYTES = 64 * MIB
# Time for another pool-manager to give up on a dead connection, and for a standby to give way.
NEWCOMER_WAITS_S = 2 * LEASE_S


@click.command("pool-manager")
@listen_flag(7400)
@health_flag()
@redis_flag()
@flag(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Models and limits, in YAML or JSON. It is reloaded when it changes.",
)
@flag(
    "--weights-dir",
    metavar="DIR|s3://BUCKET/PREFIX",
    help="The store of published weights. By default a folder under ~/.local/share/rollpool.",
)
@flag(
    "--weights-cache",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Beside a bucket, where uploads and each job's newest revision are kept. "
    "By default a folder under ~/.cache/rollpool.",
)
@flag(
    "--allow-path",
    "allow_paths",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Folders that it reads, published ones and models, must lie under one of these, links "
    "resolved. Repeatable, and required off loopback.",
)
@flag(
    "--kubernetes-namespace",
    metavar="NAME",
    help="Run a replica that fits on no node agent as a pod in this namespace.",
)
@flag(
    "--kubernetes-owner",
    metavar="NAME",
    help="A ConfigMap there. Its name marks this deployment's pods, and they go when it does.",
)
@flag(
    "--kubernetes-pod-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The pod to start from, in YAML. Its first container is the agent.",
)
@telemetry_flags("pool-manager")
@access_flags
def command(**settings: Any) -> None:
    """Own jobs, revisions, pools and placement. Further ones on the same Redis stand by."""
    run_service(lambda: _serve(**settings))


async def _serve(
    listen: str,
    redis_url: str,
    config_path: Path | None,
    weights_dir: str | None,
    weights_cache: Path | None,
    allow_paths: tuple[Path, ...],
    access: Access,
    metrics_listen: str | None,
    health_listen: str | None,
    kubernetes_namespace: str | None,
    kubernetes_owner: str | None,
    kubernetes_pod_template: Path | None,
) -> None:
    host = listen.rpartition(":")[0]
    if host and not is_loopback(host) and not allow_paths:
        access.check_listen(host)
        raise invalid(
            f"refusing to listen on {host}, which is not loopback, without --allow-path: callers "
            "could have any folder of this machine read"
        )
    config = load_config(config_path)
    redis = open_redis(redis_url, access.credentials)
    store = _open_store(weights_dir or str(_default_weights_dir(redis_url)), weights_cache)
    backend = _open_kubernetes(kubernetes_namespace, kubernetes_owner, kubernetes_pod_template)
    server = Server(listen, access, health_listen, max_message_bytes=MAX_CALL_BYTES)
    leader = Leader(RedisState(redis), config, server.set_serving, kubernetes=bool(backend))
    serve_metrics(metrics_listen, lambda: collect(leader))
    paths = AllowedPaths(allow_paths)
    collector = Collector(leader, store)
    publisher = Publisher(leader, store, collector, paths)
    server.add(
        "rollpool.v1.PoolService",
        add_PoolServiceServicer_to_server,
        PoolService(leader, publisher, collector, paths),
    )
    server.add(
        "rollpool.internal.v1.ControlService",
        add_ControlServiceServicer_to_server,
        ControlService(leader),
    )
    server.add(
        "rollpool.internal.v1.WeightsService",
        add_WeightsServiceServicer_to_server,
        WeightsService(leader, store, paths),
    )
    tasks = [asyncio.create_task(watch_config(config_path, leader))]
    await server.start()
    try:
        await server.set_serving(False)
        await _await_redis(redis)
        await leader.step()
        announce("pool-manager", server.address)
        tasks += [asyncio.create_task(leader.run()), asyncio.create_task(collector.run())]
        if backend:
            tasks.append(asyncio.create_task(backend.run(leader)))
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await leader.resign()
        await server.stop()
        await redis.aclose()


async def _await_redis(redis: Redis) -> None:
    """A Redis that was down may be back empty, and only a running pool-manager can refill it."""
    was_down = False
    try:
        await redis.ping()
    except REDIS_DOWN:
        was_down = True
    await wait_for_redis(redis)
    if was_down:
        log.info("Redis is up; letting a running pool-manager lead first")
        await asyncio.sleep(NEWCOMER_WAITS_S)


def _open_kubernetes(
    namespace: str | None, owner: str | None, template: Path | None
) -> Backend | None:
    if not (namespace or owner or template):
        return None
    if not (namespace and owner and template):
        raise invalid(
            "--kubernetes-namespace, --kubernetes-owner and --kubernetes-pod-template go together"
        )
    if not importlib.util.find_spec("lightkube"):
        raise invalid("--kubernetes-namespace needs lightkube: pip install 'rollpool[kubernetes]'")
    from rollpool.pool_manager.kubernetes.backend import Backend

    logging.getLogger("httpx2").setLevel(logging.WARNING)
    return Backend(namespace, owner, template)


def _open_store(place: str, cache: Path | None) -> WeightsStore:
    try:
        if place.startswith(BUCKET_SCHEME):
            return BucketStore(place, cache or cache_folder())
        if "://" in place:
            raise invalid(f"--weights-dir must be a folder or s3://BUCKET/PREFIX, not {place}")
        if cache:
            log.warning("--weights-cache is not used, since --weights-dir is a folder")
        return WeightsStore(Path(place))
    except OSError as error:
        raise invalid(f"--weights-dir {place} cannot be used: {error}") from None


def _default_weights_dir(redis_url: str) -> Path:
    """One for each Redis, so that deployments on one machine do not see each other's weights."""
    url = urlsplit(redis_url)
    place = url.netloc.rpartition("@")[2] + url.path.removesuffix("/0").rstrip("/")
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data / "rollpool" / f"weights-{hashlib.sha256(place.encode()).hexdigest()[:8]}"
