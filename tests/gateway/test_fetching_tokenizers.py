"""What an agent is told when the pool-manager does not deliver a job's tokenizer."""

import asyncio

import grpc
import pytest

from rollpool import RollpoolError
from rollpool.common.credentials import NO_CREDENTIALS
from rollpool.gateway import models
from rollpool.gateway.cluster import Cluster, KnownJob
from rollpool.internal.v1 import weights_pb2_grpc
from rollpool.internal.v1.control_pb2 import JobView, PoolView
from rollpool.internal.v1.weights_pb2 import ListModelFilesResponse, ReadModelFileResponse


class Failing(weights_pb2_grpc.WeightsServiceServicer):
    """Sends a part of the file, and then fails with `code`, or stalls if that is None."""

    def __init__(self, code):
        self.code = code

    async def ListModelFiles(self, request, context):
        return ListModelFilesResponse(files=[{"name": "tokenizer.json", "size_bytes": 9}])

    async def ReadModelFile(self, request, context):
        yield ReadModelFileResponse(data=b"{")
        await (context.abort(self.code, "broke") if self.code else asyncio.Event().wait())


@pytest.mark.parametrize(
    ("code", "reason", "words"),
    [
        (grpc.StatusCode.INTERNAL, "POOL_MANAGER_UNAVAILABLE", "broke"),
        (None, "POOL_MANAGER_UNAVAILABLE", "did not arrive within"),
        (grpc.StatusCode.PERMISSION_DENIED, "TOKENIZER_UNAVAILABLE", "broke"),
    ],
)
async def test_a_fetch_that_breaks_or_stalls_may_be_tried_again(code, reason, words, monkeypatch):
    if code is None:
        monkeypatch.setattr(models, "FETCH_TIMEOUT_S", 0.1)
    server = grpc.aio.server()
    weights_pb2_grpc.add_WeightsServiceServicer_to_server(Failing(code), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    cluster = Cluster([address], "gateway", NO_CREDENTIALS)
    try:
        with pytest.raises(RollpoolError, match=words) as refused:
            await models.Models(cluster).get(KnownJob(JobView(uid="uid"), PoolView(pool_id="pool")))
    finally:
        await cluster.feed.channels()[0].close()
        await server.stop(0)
    assert refused.value.reason == reason
