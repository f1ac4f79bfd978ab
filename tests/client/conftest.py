"""Jobs on the module's stack."""

import pytest

from tests.support.models import micro_model


@pytest.fixture(scope="module")
def client(stack):
    """It keeps one job, so that the pool's engine is started once."""
    client = stack.client()
    client.create_job("anchor", micro_model(), "lora").wait_ready(timeout=60)
    return client


@pytest.fixture
def job(client, request):
    job = client.create_job(request.node.name[-100:], micro_model(), "lora")
    yield job
    job.delete()
