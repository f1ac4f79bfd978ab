"""Which folder a node gives its engines, with a real store in place of the pool-manager."""

import asyncio
import shutil

from rollpool.agent.weights.cache import Cache
from rollpool.agent.weights.supply import Supply, WeightsDemand
from rollpool.pool_manager.weights.base_model import resolve_base_model
from rollpool.pool_manager.weights.store import WeightsStore
from tests.support.models import checkpoint, micro_model


async def test_a_fetched_copy_gives_way_to_a_mounted_folder_that_shows_up_late(tmp_path):
    store, base = WeightsStore(tmp_path / "store"), resolve_base_model(str(micro_model()))
    stored = store.add(checkpoint(micro_model(), 1), base, adapter=False, max_lora_rank=0)
    mounted, arrivals = tmp_path / "mount" / stored.digest, asyncio.Queue()
    cache, demand = Cache(tmp_path / "cache", None), WeightsDemand({stored.digest}, set())
    supply = Supply(cache, store, lambda: demand, arrivals.put_nowait)

    async def folder():
        while not (check := await supply.look(stored.digest, str(mounted))):
            await arrivals.get()
        assert not check.fault
        return check.path

    assert await folder() == str(tmp_path / "cache" / stored.digest)
    shutil.copytree(stored.path, mounted)
    assert await folder() == str(mounted)
