import pytest
from redis import Redis

from tests.support.admission import Gate
from tests.support.redis import start_redis


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with (
        start_redis(tmp_path_factory.mktemp("redis")) as server,
        Redis.from_url(server.url, decode_responses=True) as client,
    ):
        yield client


@pytest.fixture
def gate(redis):
    return Gate(redis)
