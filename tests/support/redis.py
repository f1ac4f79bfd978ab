"""A real Redis for a test, on a free loopback port, with its append-only file on."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rollpool.cli import redis_server
from rollpool.cli.child import free_port
from tests.support.processes import Process


class RedisProcess(Process):
    def __init__(self, folder, *flags):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = redis_server.server_url(self.port)
        # Fetching the server runs an event loop of its own, and the test may be inside one.
        with ThreadPoolExecutor(1) as thread:
            command = thread.submit(redis_server.server_command, self.folder, self.port).result()
        super().__init__("redis", [*command, *flags], self.folder / "redis.log")

    def wait_ready(self):
        self.wait_until(lambda: redis_server.answers(self.url))

    def restart_empty(self):
        """Restarts it with all of its data lost."""
        if self.alive:
            self.kill()
        shutil.rmtree(self.folder / "appendonlydir")
        self.restart()


@contextlib.contextmanager
def start_redis(folder, *flags):
    """`flags` go to the server, as in `start_redis(tmp_path, "--maxmemory", "8mb")`."""
    redis = RedisProcess(folder, *flags)
    try:
        redis.restart()
        yield redis
    finally:
        if redis.alive:
            redis.kill()
        redis.stop()
