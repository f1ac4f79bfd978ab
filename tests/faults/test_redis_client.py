"""A command to Redis can always be cancelled, and always ends."""

import asyncio

import pytest

from rollpool.common import redis_client
from tests.support.redis import start_redis


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_redis(tmp_path_factory.mktemp("redis")) as started:
        yield started


async def test_a_cancel_is_never_lost_whichever_turn_of_the_loop_it_lands_in(server):
    cancelled = []
    async with redis_client.open_redis(server.url) as redis:
        for turns in range(12):
            await redis.ping()
            task = asyncio.create_task(redis.ping())
            for _ in range(turns):
                await asyncio.sleep(0)
            if task.cancel():
                await asyncio.wait([task])
                cancelled.append(task.cancelled())
    assert cancelled and all(cancelled)


async def test_a_command_to_a_frozen_redis_fails_and_its_answer_reaches_no_other(
    server, monkeypatch
):
    async with redis_client.open_redis(server.url) as redis:
        await redis.ping()
        server.freeze()
        with monkeypatch.context() as patch:
            patch.setattr(redis_client, "_COMMAND_TIMEOUT_S", 0.05)
            with pytest.raises(redis_client.REDIS_DOWN, match="no answer"):
                await redis.echo("first")
        server.thaw()
        assert await redis.echo("second") == b"second"
