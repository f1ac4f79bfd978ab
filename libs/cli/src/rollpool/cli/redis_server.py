"""Finds a Redis server, or fetches one once per user, and says how to run it durably."""

from __future__ import annotations

import asyncio
import fcntl
import shutil
import sys
from pathlib import Path
from urllib.parse import quote

import grpc
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rollpool.common.errors import RollpoolError
from rollpool.common.host import cache_folder

_PROGRAMS = ("redis-server", "valkey-server")
_PACKAGE = "valkey-server"
_PING_TIMEOUT_S = 1.0
_ALTERNATIVES = "install redis-server or valkey-server, or pass --redis-url"


def server_on_path() -> Path | None:
    return next((Path(found) for name in _PROGRAMS if (found := shutil.which(name))), None)


def find_server() -> Path:
    """A server on PATH, else conda-forge's in the user's cache."""
    if found := server_on_path():
        return found
    cache = cache_folder()
    prefix = cache / "valkey"
    program, complete = prefix / "bin" / _PACKAGE, prefix / ".complete"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "valkey.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and program.exists()):
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_fetch(prefix, cache / "packages"))
            complete.touch()
    return program


async def _fetch(prefix: Path, packages: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise _missing(
            f"found no Redis on PATH: {_ALTERNATIVES}, or `pip install py-rattler` so that "
            "Rollpool can fetch one"
        ) from None
    print(f"No Redis on PATH: fetching conda-forge's {_PACKAGE} into {prefix}", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [_PACKAGE],
            gateway=rattler.Gateway(cache_dir=packages / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=packages, show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        cause = " ".join(str(error).split())
        raise _missing(f"could not fetch {_PACKAGE} ({cause}): {_ALTERNATIVES}") from None


def _missing(message: str) -> RollpoolError:
    return RollpoolError(grpc.StatusCode.FAILED_PRECONDITION, "REDIS_MISSING", message)


def server_command(folder: Path, where: int | Path) -> list[str]:
    """Keeps an append-only file in `folder`, and serves on a loopback port or a Unix socket."""
    if isinstance(where, int):
        listen = ["--bind", "127.0.0.1", "--port", str(where)]
    else:
        listen = ["--port", "0", "--unixsocket", str(where), "--unixsocketperm", "700"]
    durable = ["--appendonly", "yes", "--appendfsync", "everysec", "--save", ""]
    return [str(find_server()), *listen, "--dir", str(folder), *durable]


def server_url(where: int | Path) -> str:
    return f"redis://127.0.0.1:{where}" if isinstance(where, int) else f"unix://{quote(str(where))}"


def answers(url: str) -> bool:
    """Whether the server is up and has loaded its data."""
    once = Retry(NoBackoff(), 0)
    try:
        with redis.Redis.from_url(url, socket_timeout=_PING_TIMEOUT_S, retry=once) as connection:
            return bool(connection.ping())
    except (redis.ConnectionError, redis.TimeoutError):
        return False
