"""Connects to Redis, and refuses one that could drop requests or holds data of a newer format."""

from __future__ import annotations

import asyncio
import logging

import grpc
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from rollpool.common.errors import RollpoolError, invalid, unavailable

log = logging.getLogger(__name__)

FORMAT_KEY = "rollpool:format"
FORMAT_VERSION = 1

# Redis is down, still loading, or no longer the primary. Whether a write took effect is unknown.
REDIS_DOWN = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    OSError,
)

# Longer than any blocking read that the services make, and than writing the largest result.
_SOCKET_TIMEOUT_S = 30.0
# Each pool's reader holds two connections. Callers beyond this wait; the stock pool would raise.
_MAX_CONNECTIONS = 1024


def open_redis(url: str) -> Redis:
    """Commands are never repeated behind the caller's back, since only it knows if that is safe."""
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=_MAX_CONNECTIONS,
            timeout=_SOCKET_TIMEOUT_S,
            socket_timeout=_SOCKET_TIMEOUT_S,
            socket_connect_timeout=5.0,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
        )
    except ValueError as error:
        raise invalid(f"--redis-url is not valid: {error}") from None
    return Redis.from_pool(pool)


def redis_unavailable(error: Exception) -> RollpoolError:
    return unavailable("REDIS_UNAVAILABLE", f"Redis does not answer ({error}); try again")


async def wait_for_redis(redis: Redis) -> None:
    """Returns once Redis answers and is fit to hold our data."""
    warned = False
    while True:
        try:
            return await _check(redis)
        except exceptions.AuthenticationError as error:
            raise _unfit(f"Redis refused the credentials in --redis-url: {error}") from None
        except REDIS_DOWN as error:
            if not warned:
                log.warning("waiting for Redis: %s", error)
            warned = True
            await asyncio.sleep(0.2)


async def _check(redis: Redis) -> None:
    memory = await redis.info("memory")
    policy = memory.get("maxmemory_policy", "noeviction")
    if policy != "noeviction" and memory.get("maxmemory"):
        raise _unfit(
            f"Redis has maxmemory-policy {policy}, which could drop requests and results; "
            "set it to noeviction"
        )
    await redis.set(FORMAT_KEY, FORMAT_VERSION, nx=True)
    found = int(await redis.get(FORMAT_KEY) or FORMAT_VERSION)
    if found > FORMAT_VERSION:
        raise _unfit(
            f"Redis holds data of format {found}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Rollpool"
        )


def _unfit(message: str) -> RollpoolError:
    return RollpoolError(grpc.StatusCode.FAILED_PRECONDITION, "REDIS_UNFIT", message)
