"""Redis and the services on this machine, with their state in a folder of their own."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import grpc

from rollpool.cli import redis_server
from rollpool.cli.child import Child, free_port
from rollpool.common.addresses import split_address
from rollpool.common.errors import RollpoolError, invalid

ANY_PORT = "127.0.0.1:0"
# The shortest limit on a Unix socket's path is macOS's.
_MAX_SOCKET_PATH_BYTES = 103
# A Redis whose `up` was killed keeps the folder for a moment, while it saves and exits.
_LOCK_WAIT_S = 2.0
_LOCK_POLL_S = 0.05
# In the order of their metrics ports.
_SERVICES = ("pool-manager", "dispatcher", "agent", "gateway")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class StackSettings:
    data_dir: Path
    env: Mapping[str, str]
    engine: str = "auto"
    engine_urls: tuple[str, ...] = ()
    devices: str | None = None
    engine_args: tuple[str, ...] = ()
    redis_url: str | None = None
    config: Path | None = None
    weights_dir: str | None = None
    allow_paths: tuple[Path, ...] = ()
    listen: str = ANY_PORT
    dispatcher_listen: str = ANY_PORT
    gateway_listen: str | None = None  # None runs no gateway
    metrics_listen: str | None = None
    log_format: str = "text"


@dataclass(frozen=True)
class LocalStack:
    children: list[Child]
    pool_manager: str
    dispatcher: str
    gateway: str | None
    logs: Path


@contextlib.contextmanager
def run_stack(settings: StackSettings) -> Iterator[LocalStack]:
    """Inside, everything serves, and SIGTERM and SIGHUP act like Ctrl-C. Leaving stops it all."""
    logs = settings.data_dir / "logs"
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise invalid(f"--data-dir {settings.data_dir} cannot be used: {error.strerror}") from None
    children: list[Child] = []
    with contextlib.ExitStack() as cleanup:

        def start(name: str, command: list[str], *fds: int) -> Child:
            children.append(Child(name, command, logs / f"{name}.log", env, fds))
            children[-1].start()
            return children[-1]

        def serve(name: str, listen: str, *flags: str) -> Child:
            module = f"rollpool.{name.replace('-', '_')}"
            # -P keeps a script in the working folder from standing in for a library.
            python = [sys.executable, "-P", "-m", module]
            telemetry = _telemetry_flags(settings, name)
            return start(name, [*python, "--listen", _fix_port(listen), *flags, *telemetry])

        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, _interrupt)
        lock = cleanup.enter_context(_locked(settings.data_dir))
        where = None if settings.redis_url else cleanup.enter_context(_socket(settings.data_dir))
        cleanup.callback(_stop, children)

        # One address cannot be right for every service, and a URL may hold a password.
        env = {name: text for name, text in settings.env.items() if name != "ROLLPOOL_ADVERTISE"}
        env["ROLLPOOL_REDIS_URL"] = url = settings.redis_url or redis_server.server_url(where or 0)
        if where:
            folder = settings.data_dir / "redis"
            folder.mkdir(exist_ok=True)
            redis = start("redis", redis_server.server_command(folder, where), lock)
            redis.wait_until(lambda: redis_server.answers(url))
        # It goes first: if its port is another stack's, nothing of ours must join that stack.
        address = serve("pool-manager", settings.listen, *_store_flags(settings)).wait_for_address()
        joining = ("--pool-manager", address)
        dispatcher = serve("dispatcher", settings.dispatcher_listen, *joining)
        agent = serve("agent", ANY_PORT, *joining, f"--log-dir={logs}", *_engine_flags(settings))
        listen = settings.gateway_listen
        gateway = serve("gateway", listen, *joining).wait_for_address() if listen else None
        agent.wait_for_address()
        yield LocalStack(children, address, dispatcher.wait_for_address(), gateway, logs)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def _stop(children: list[Child]) -> None:
    """The gateway and the agent first, and Redis last, so that the last tokens are saved."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for child in reversed(children):
        child.stop()


def _fix_port(listen: str) -> str:
    """Chooses a free port now, so that a service keeps its address when it is restarted."""
    host, _, port = listen.rpartition(":")
    return f"{host}:{free_port()}" if host and port == "0" else listen


def _store_flags(settings: StackSettings) -> list[str]:
    flags = [f"--weights-dir={settings.weights_dir or settings.data_dir / 'weights'}"]
    if (settings.weights_dir or "").startswith("s3://"):
        flags.append(f"--weights-cache={settings.data_dir / 'weights-cache'}")
    flags += [f"--allow-path={path}" for path in settings.allow_paths]
    return [*flags, f"--config={settings.config}"] if settings.config else flags


def _telemetry_flags(settings: StackSettings, service: str) -> list[str]:
    listen = ""  # which also overrides the variable, since they cannot share a port
    if settings.metrics_listen:
        host, port = split_address("--metrics-listen", settings.metrics_listen)
        listen = f"{host}:{port and port + _SERVICES.index(service)}"
    return [f"--log-format={settings.log_format}", f"--metrics-listen={listen}"]


def _engine_flags(settings: StackSettings) -> list[str]:
    return [
        f"--engine={settings.engine}",
        f"--weights-cache={settings.data_dir / 'node-cache'}",
        *([f"--devices={settings.devices}"] if settings.devices else []),
        *(f"--engine-url={url}" for url in settings.engine_urls),
        *(f"--engine-arg={argument}" for argument in settings.engine_args),
    ]


@contextlib.contextmanager
def _locked(data_dir: Path) -> Iterator[int]:
    with (data_dir / "lock").open("w") as lock:
        give_up_at = time.monotonic() + _LOCK_WAIT_S
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > give_up_at:
                raise RollpoolError(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    "DATA_DIR_IN_USE",
                    f"another `rollpool up` uses {data_dir}; stop it, or pass another --data-dir",
                )
            time.sleep(_LOCK_POLL_S)
        yield lock.fileno()


@contextlib.contextmanager
def _socket(data_dir: Path) -> Iterator[Path]:
    """Redis has no password, so it listens where only this user can reach it."""
    path = data_dir / "redis.sock"
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="rollpool-", dir="/tmp") as folder:
        yield Path(folder) / path.name
