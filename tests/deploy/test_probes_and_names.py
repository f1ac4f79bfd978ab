"""What pods need of a server: plain health checks, and a certificate that names no address."""

import subprocess
import sys

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from rollpool import RollpoolError
from rollpool.cli.child import free_port
from rollpool.common.access import Access
from rollpool.common.channels import open_channel
from rollpool.common.credentials import Credentials
from rollpool.common.server import Server
from tests.support.certificates import make_certificates


@pytest.fixture
async def served(tmp_path):
    tls, health = make_certificates(tmp_path), f"127.0.0.1:{free_port()}"
    server = Server("127.0.0.1:0", Access(Credentials("", *tls)), health)
    await server.start()
    yield server, health, tls
    await server.stop(0)


async def serves(address, service="", **credentials):
    async with open_channel(address, Credentials(**credentials)) as channel:
        answer = await HealthStub(channel).Check(HealthCheckRequest(service=service))
    return answer.status == HealthCheckResponse.SERVING


async def test_a_standby_is_live_but_not_serving_on_the_plain_port(served):
    server, health, _ = served
    assert await serves(health)
    await server.set_serving(False)
    assert (await serves(health), await serves(health, "live")) == (False, True)


async def test_the_plain_port_serves_nothing_else(served):
    method = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    async with open_channel(served[1]) as channel:
        call = channel.stream_stream(method)(iter([b""]))
        assert await call.code() == grpc.StatusCode.UNIMPLEMENTED


async def test_a_certificate_must_have_the_name_that_the_caller_expects(served):
    server, _, tls = served
    assert await serves(server.address, tls_ca=tls.tls_ca, tls_server_name="localhost")
    with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
        await serves(server.address, tls_ca=tls.tls_ca, tls_server_name="another")


async def test_a_health_address_without_a_host_is_refused():
    with pytest.raises(RollpoolError, match="--health-listen must be HOST:PORT"):
        Server("127.0.0.1:0", health_listen="7410")


def test_the_kubernetes_flags_go_together(tmp_path):
    flags = [f"--weights-dir={tmp_path}", f"--redis-url=unix://{tmp_path}/none"]
    command = [sys.executable, "-m", "rollpool.pool_manager", *flags, "--kubernetes-namespace=rl"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "go together" in result.stderr
