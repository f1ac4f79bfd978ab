"""The images are built in the background while the other tests here run."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.images import Images


@pytest.fixture(scope="session", autouse=True)
def building(request, tmp_path_factory):
    if not any("images" in item.fixturenames for item in request.session.items):
        yield None
        return
    folder = tmp_path_factory.mktemp("images")
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(Images(folder).build)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def images(building):
    return building.result()
