"""The images are built in the background while the other tests here run."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.deploy.images import Images

MEMORY = "/dev/shm"
# Every layer and container is a whole copy. On a slow disk, just deleting them takes a minute.
ROOM_BYTES = 4 * 2**30


@pytest.fixture(scope="session", autouse=True)
def building(request):
    if not any("images" in item.fixturenames for item in request.session.items):
        yield None
        return
    fits = shutil.disk_usage(MEMORY).free > ROOM_BYTES
    in_memory = fits and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC
    with (
        tempfile.TemporaryDirectory(dir=MEMORY if in_memory else None) as folder,
        ThreadPoolExecutor(1) as thread,
    ):
        yield thread.submit(Images(Path(folder)).build)


@pytest.fixture(scope="session")
def images(building):
    return building.result()
