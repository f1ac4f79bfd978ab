"""What a trainer is told of an endpoint when a gateway, Redis or the pool-manager has been away."""

import time

import grpc
import pytest

from rollpool import RollpoolError
from rollpool.cli.child import free_port
from rollpool.common.access import Caller, current_caller
from rollpool.common.credentials import NO_CREDENTIALS
from rollpool.common.redis_client import open_redis
from rollpool.gateway import endpoint_service
from rollpool.gateway.chat.tree import Turn
from rollpool.gateway.cluster import Cluster
from rollpool.gateway.endpoints import Endpoints
from rollpool.gateway.limits import GatewayLimits
from rollpool.gateway.store import formats
from rollpool.gateway.store.records import Records, Try
from rollpool.internal.v1.control_pb2 import View
from rollpool.v1.endpoint_pb2 import ListTurnsRequest, OpenEndpointRequest
from rollpool.v1.sampling_pb2 import Result, SampleRequest
from tests.support.redis import start_redis

SETTINGS = {"job_id": "job", "job_uid": "uid", "resumes": 0}
JOB = {"job_id": "job", "uid": "uid", "owner": "trainer", "revisions": [{"name": "base"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_redis(tmp_path_factory.mktemp("redis"), "--appendfsync", "no") as started:
        yield started


class Gateway:
    """Its parts, with one endpoint open. Its pool-manager has gone since the last view."""

    def __init__(self, redis):
        self.cluster = Cluster([f"127.0.0.1:{free_port()}"], "gateway", NO_CREDENTIALS)
        self.records = Records(redis, GatewayLimits())
        self.endpoints = Endpoints(self.records, self.cluster)
        parts = self.cluster, self.records, self.endpoints, None, None
        self.service = endpoint_service.EndpointService("", *parts)
        self.key = formats.new_key()
        self.endpoint = formats.endpoint_id(self.key)

    async def take_up(self, holder):
        """A try of the one call, up to where it would write the reply "first"."""
        attempt = Try(self.endpoint, "call", holder, 1)
        _, saved = await self.records.claim(attempt, joins=True, added_bytes=0)
        if saved is None:
            turn = Turn("first-0", "", "", b"", b"", (0, b""), (0, b""))
            await self.records.save(attempt, "first", [turn], Result(sequences=[{"index": 0}]))

    async def mark(self, holder, written):
        await self.records.mark(Try(self.endpoint, "call", holder, 1), "first", written=written)


@pytest.fixture
async def gateway(server, monkeypatch):
    monkeypatch.setattr(endpoint_service, "_SENDING_MS", 0)
    async with open_redis(server.url) as redis:
        made = Gateway(redis)
        await made.cluster._apply(View(version=1, pools=[{"jobs": [JOB]}]))
        spec = formats.EndpointSpec(
            "trainer", SampleRequest(**SETTINGS).SerializeToString(), [], False
        )
        await made.records.open(made.endpoint, formats.run_key("uid", 0), spec)
        yield made
        await made.cluster.feed.channels()[0].close()


@pytest.mark.parametrize(
    ("events", "turns"),
    [
        (["first"], 1),
        (["first", "first wrote"], 1),
        (["first", "first failed"], 0),
        (["first", "first failed", "retry"], 1),
        (["first", "retry", "first failed"], 1),
        (["first", "retry", "retry failed"], 0),
        (["first", "retry", "first wrote", "retry failed"], 1),
    ],
    ids=str,
)
async def test_a_saved_turn_counts_unless_its_last_try_failed_to_write_it(gateway, events, turns):
    current_caller.set(Caller("trainer", "trainer"))
    for holder, _, outcome in (event.partition(" ") for event in events):
        await (gateway.mark(holder, outcome == "wrote") if outcome else gateway.take_up(holder))
    listed = await gateway.service.ListTurns(ListTurnsRequest(endpoint_id=gateway.endpoint), None)
    assert len(listed.turns) == turns


async def test_a_retry_that_never_heard_of_its_claim_leaves_a_failed_turn_out(gateway):
    current_caller.set(Caller("trainer", "trainer"))
    await gateway.take_up("first")
    await gateway.mark("first", False)
    await gateway.take_up("retry")
    await gateway.records.mark(Try(gateway.endpoint, "call", "retry", 1), "", written=False)
    listed = await gateway.service.ListTurns(ListTurnsRequest(endpoint_id=gateway.endpoint), None)
    assert not listed.turns


@pytest.mark.parametrize("newer", [{"revision": "step-1"}, {"resumes": 1}, {"job_id": "other"}])
async def test_what_an_old_view_lacks_is_not_refused_for_good(gateway, newer):
    current_caller.set(Caller("trainer", "trainer"))
    with pytest.raises(RollpoolError) as refusal:
        await gateway.service.OpenEndpoint(OpenEndpointRequest(settings=SETTINGS | newer), None)
    assert refusal.value.reason == "POOL_MANAGER_UNAVAILABLE"


async def test_an_old_view_still_refuses_another_trainer(gateway):
    current_caller.set(Caller("other", "trainer"))
    with pytest.raises(RollpoolError) as refusal:
        await gateway.service.OpenEndpoint(OpenEndpointRequest(settings=SETTINGS), None)
    assert refusal.value.code == grpc.StatusCode.PERMISSION_DENIED


async def test_an_endpoint_that_nobody_asks_for_leaves_the_cache(gateway):
    first, _ = await gateway.endpoints.find(gateway.key)
    gateway.endpoints.forget_idle(first.used_s)
    assert (await gateway.endpoints.find(gateway.key))[0] is first
    gateway.endpoints.forget_idle(time.monotonic() + 61)
    assert (await gateway.endpoints.find(gateway.key))[0] is not first
