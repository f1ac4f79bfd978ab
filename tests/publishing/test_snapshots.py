import sys
from itertools import accumulate

import numpy as np
import pytest

from rollpool.client.publishing.options import PublishSettings
from rollpool.client.publishing.progress import Progress
from rollpool.client.publishing.snapshot import Held, Snapshot, SnapshotCache
from rollpool.client.publishing.tensors import Cast, read_values
from rollpool.client.publishing.upload import _Stream
from rollpool.common.weights.hashing import CHUNK_BYTES
from rollpool.common.weights.tensor_file import TensorType


def fill(copier, value):
    copier.add("weight", read_values("weight", np.full(4, value, "u1"), Cast()), lambda _: None)


@pytest.mark.parametrize("switch_at", range(2, 8))
def test_two_copies_that_begin_together_share_no_buffer(switch_at):
    """The second begins at one of the calls and returns where Python may switch threads."""
    cache, settings = SnapshotCache(), PublishSettings({})
    for value in 1, 2:  # which leaves spare buffers
        fill(cache.copier(published := Snapshot(), settings), value)
        cache.keep(published, "digest")
    first, second, events, rivals = Snapshot(), Snapshot(), [], []

    def switch(*_):
        events.append(None)
        if len(events) == switch_at:
            rivals.append(cache.copier(second, settings))

    sys.setprofile(switch)
    try:
        copier = cache.copier(first, settings)
    finally:
        sys.setprofile(None)
    fill(copier, 3)
    fill(rivals[0], 4)
    held = [bytes(each.tensors["weight"].read(0, 4)) for each in (published, first, second)]
    assert held == [b"\2" * 4, b"\3" * 4, b"\4" * 4]


@pytest.mark.parametrize(
    ("first_part", "has_base", "sizes"), [(1, True, [32, 2]), (32, False, [1] * 3)]
)
async def test_small_differences_share_a_message_and_whole_chunks_do_not(
    first_part, has_base, sizes
):
    snapshot, chunk = Snapshot(), memoryview(bytes(CHUNK_BYTES))
    snapshot.tensors["weight"] = Held(TensorType("U8", (34, CHUNK_BYTES)), lambda *_: chunk)
    stream = _Stream({}, snapshot, snapshot if has_base else None, first_part, Progress())
    messages = [message async for message in stream]
    assert [len(each.parts) for each in messages] == sizes
    assert [each.first_part for each in messages] == [*accumulate(sizes[:-1], initial=first_part)]
