"""The `rollpool agent` command. Bad flags fail before anything is served or started."""

from __future__ import annotations

import asyncio
import gc
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from rollpool.agent.devices import find_devices, warn_if_gpus_are_missing
from rollpool.agent.metrics import collect
from rollpool.agent.node import Node
from rollpool.agent.services import SamplerService, WorkService
from rollpool.agent.supervisor import end_tasks
from rollpool.agent.sync import sync_forever
from rollpool.agent.vllm.control import EngineAccess
from rollpool.agent.vllm.launch import Launcher, choose_engine
from rollpool.agent.weights.cache import Cache
from rollpool.agent.weights.sources import PoolManagerSource
from rollpool.common.access import Access
from rollpool.common.addresses import pool_manager_targets
from rollpool.common.errors import invalid
from rollpool.common.host import allow_open_files
from rollpool.common.metrics import serve_metrics
from rollpool.common.server import Server, health_flag
from rollpool.common.service import (
    F,
    access_flags,
    advertise_flag,
    announce,
    flag,
    listen_flag,
    pool_manager_flag,
    run_service,
    telemetry_flags,
)
from rollpool.internal.v1.work_pb2_grpc import add_WorkServiceServicer_to_server
from rollpool.v1 import resources_pb2
from rollpool.v1.sampler_pb2_grpc import add_SamplerServiceServicer_to_server

# Each attempt holds a connection, and the usual limit is 1,024.
WANTED_OPEN_FILES = 65_536
# With the default of 700, the collector would walk the open connections again and again.
YOUNG_OBJECTS = 20_000


def engine_flags(function: F) -> F:
    """The flags that say which engines run where. `rollpool up` takes them too."""
    options: list[Callable[[F], F]] = [
        flag(
            "--engine",
            type=click.Choice(["auto", "vllm", "local", "sim"]),
            default="auto",
            help="The engine to start. auto takes vLLM if it is installed, else local.",
        ),
        flag(
            "--engine-url",
            "engine_urls",
            multiple=True,
            metavar="URL",
            help="Use this running vLLM server and start none. Repeatable.",
        ),
        flag(
            "--devices",
            metavar="N|LIST",
            help='A number of slots, or their products, as in "H100,H100,A100". '
            "By default the visible GPUs, or two CPU slots.",
        ),
        flag(
            "--engine-arg",
            "engine_args",
            multiple=True,
            metavar="FLAG",
            help="One more argument for every engine, as in --engine-arg=--enforce-eager. "
            "Repeatable.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


@click.command("agent")
@listen_flag(7402)
@health_flag()
@advertise_flag()
@pool_manager_flag()
@flag("--node", metavar="NAME", help="This node's name; by default its host name.")
@engine_flags
@flag(
    "--engine-api-key",
    default="",
    help="The --api-key of attached engines. Its variable keeps it out of `ps`.",
)
@flag("--label", "labels", multiple=True, metavar="KEY=VALUE", help="Labels the node. Repeatable.")
@flag(
    "--log-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep each engine's output in a file here.",
)
@flag(
    "--stall-timeout-s",
    type=click.FloatRange(min=0, min_open=True),
    default=120.0,
    help="Restart an engine that has work and makes no token for this long.",
)
@flag(
    "--weights-cache",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where weights that the node does not mount are fetched to. "
    "By default a folder under ~/.cache/rollpool.",
)
@flag(
    "--weights-cache-size",
    metavar="SIZE",
    help="The most that it holds, as in 500GB or 1TiB. By default four fifths of its disk's room.",
)
@telemetry_flags("agent")
@access_flags
def command(**flags: Any) -> None:
    """Run the engines of one node."""
    run_service(lambda: _serve(**flags))


async def _serve(
    *,
    listen: str,
    health_listen: str | None,
    advertise: str | None,
    pool_manager: str,
    node: str | None,
    engine: str,
    engine_urls: tuple[str, ...],
    devices: str | None,
    engine_args: tuple[str, ...],
    labels: tuple[str, ...],
    log_dir: Path | None,
    stall_timeout_s: float,
    weights_cache: Path | None,
    weights_cache_size: str | None,
    engine_api_key: str,
    access: Access,
    metrics_listen: str | None,
) -> None:
    addresses = pool_manager_targets(pool_manager)
    urls = [_checked_url(url) for url in dict.fromkeys(engine_urls)]
    identity = resources_pb2.Node(
        name=node or socket.gethostname(), labels=dict(map(_split_label, labels))
    )
    slots = [] if urls else find_devices(devices)
    identity.devices.extend(slot.device for slot in slots)
    allow_open_files(WANTED_OPEN_FILES)
    if log_dir:
        _make_log_dir(log_dir)
    cache = await _open_cache(weights_cache, weights_cache_size)

    server = Server(listen, access, health_listen)
    identity.address = advertise or server.address
    launcher = None
    if not urls:
        host = identity.address.rpartition(":")[0].strip("[]")
        launcher = Launcher(*choose_engine(engine), slots, engine_args, host, log_dir)
        warn_if_gpus_are_missing(slots, devices, launcher.kind)
    engine_access = EngineAccess.of(urls, access.credentials, engine_api_key.strip())
    pool_managers = PoolManagerSource(addresses, access.credentials)
    state = Node(identity, launcher, urls, engine_access, stall_timeout_s, cache, pool_managers)
    serve_metrics(metrics_listen, lambda: collect(state))
    server.add(
        "rollpool.internal.v1.WorkService", add_WorkServiceServicer_to_server, WorkService(state)
    )
    server.add(
        "rollpool.v1.SamplerService", add_SamplerServiceServicer_to_server, SamplerService(state)
    )
    await server.start()
    announce("agent", identity.address)
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    tasks = [
        asyncio.create_task(state.run()),
        asyncio.create_task(sync_forever(state, pool_managers, access.credentials)),
    ]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        # The readers and the pool-manager hear of the last tokens and the departure first.
        await state.leave()
        await end_tasks(tasks)
        await server.stop()


def _split_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise invalid(f"--label must be KEY=VALUE, not {text!r}")
    return key, value


def _checked_url(url: str) -> str:
    if "@" in url:  # not quoted, since that part is a secret
        raise invalid("--engine-url must not hold a user or a password; use --engine-api-key")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise invalid(f"--engine-url must look like http://HOST:PORT, not {url!r}")


def _make_log_dir(log_dir: Path) -> None:
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise invalid(f"cannot make --log-dir {log_dir}: {error.strerror}") from None


async def _open_cache(folder: Path | None, size: str | None) -> Cache:
    cache = Cache(folder, parse_size(size) if size else None)
    try:
        if folder:
            await cache.open()
    except OSError as error:
        raise invalid(f"--weights-cache {folder} cannot be used: {error}") from None
    return cache


def parse_size(text: str) -> int:
    """Bytes, or a number with a unit as people write it (500GB) or as Kubernetes does (500Gi)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower(), re.ASCII)
    if match:
        power = " kmgt".index(match[2] or " ")
        if size_bytes := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power):
            return size_bytes
    raise invalid(f"--weights-cache-size must be a size such as 500GB or 1TiB, not {text!r}")
