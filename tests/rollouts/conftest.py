"""The real services around one `sim` engine, which a test can stall and look into."""

import uuid

import pytest

from tests.support.engines import start_engine
from tests.support.models import micro_model
from tests.support.stack import start_stack
from tests.support.waiting import wait_until

FLAGS = ["--sim-instant", "--enable-lora", "--max-loras", "4", "--sim-length-median", "20"]


@pytest.fixture(scope="package")
def shared_engine():
    with start_engine("sim", micro_model(), *FLAGS) as started:
        yield started


@pytest.fixture(scope="package")
def services(tmp_path_factory, shared_engine):
    with start_stack(tmp_path_factory.mktemp("stack"), engine_urls=[shared_engine.url]) as started:
        yield started


@pytest.fixture(scope="package")
def client(services):
    """Its first job keeps the pool alive between tests."""
    client = services.client()
    client.create_job("anchor", base_model=micro_model(), tuning="lora").wait_ready(timeout=60)
    return client


@pytest.fixture
def engine(shared_engine):
    wait_until(lambda: not shared_engine.stats()["running"])
    yield shared_engine
    shared_engine.faults()


@pytest.fixture
def job(client, engine):
    job = client.create_job(uuid.uuid4().hex, base_model=micro_model(), tuning="lora")
    yield job
    client.create_job(job.job_id, base_model=micro_model(), tuning="lora").delete()


@pytest.fixture
async def async_job(services, job):
    """The same job, through an AsyncClient."""
    async with services.async_client() as client:
        yield await client.get_job(job.job_id)
