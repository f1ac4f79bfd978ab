import shutil

import pytest

from rollpool.pool_manager.weights.base_model import resolve_base_model
from rollpool.pool_manager.weights.store import WeightsStore
from tests.support import models


@pytest.fixture
def store(tmp_path):
    return WeightsStore(tmp_path / "store")


@pytest.fixture
def add(store):
    """Adds a folder to the store, against the micro model unless told otherwise."""

    def add(folder, *, model=None, adapter=False, **options):
        base = resolve_base_model(str(model or models.micro_model()))
        return store.add(folder, base, adapter=adapter, max_lora_rank=8, **options)

    return add


@pytest.fixture
def own(tmp_path):
    """Copies a shared folder, so that a test can change it."""
    return lambda folder, name="checkpoint": shutil.copytree(folder, tmp_path / name)
