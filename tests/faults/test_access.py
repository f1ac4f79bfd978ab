"""Mutual TLS and tokens on every hop, and every RPC called by those who may not."""

import asyncio
import json
import subprocess
import sys

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory

from rollpool import Client, RollpoolError
from rollpool.agent.weights.sources import PoolManagerSource
from rollpool.cli.child import free_port
from rollpool.common.access import Access, check_owner, read_tokens
from rollpool.common.credentials import Credentials
from rollpool.common.weights.fetching import fetch, read_manifest
from rollpool.common.weights.stored import verify
from rollpool.internal.v1 import control_pb2, weights_pb2, work_pb2
from rollpool.v1 import pool_pb2, sampler_pb2, sampling_pb2
from tests.support import models, workload
from tests.support.certificates import make_certificates
from tests.support.redis import start_redis
from tests.support.stack import start_stack

ROLES = {"alice": "trainer", "bob": "trainer", "olga": "operator", "services": "service"}
TOKENS = {name: f"secret-token-of-{name}" for name in ROLES}
REDIS_PASSWORD = "secret-redis-password"

SERVED_BY = {
    "PoolService": "pool_manager",
    "ControlService": "pool_manager",
    "WeightsService": "pool_manager",
    "SamplingService": "dispatcher",
    "SamplerService": "agent",
    "WorkService": "agent",
}
METHODS = [
    method.full_name
    for module in (pool_pb2, sampling_pb2, sampler_pb2, control_pb2, weights_pb2, work_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def stack(tmp_path_factory, certificates):
    folder, port = tmp_path_factory.mktemp("stack"), free_port()
    tokens = folder / "tokens.json"
    tokens.write_text(
        json.dumps([{"name": n, "role": r, "token": TOKENS[n]} for n, r in ROLES.items()])
    )
    redis_flags = [
        *("--tls-port", port, "--tls-ca-cert-file", certificates.tls_ca),
        *("--tls-cert-file", certificates.tls_cert, "--tls-key-file", certificates.tls_key),
        *("--user", "rollpool", "on", f">{REDIS_PASSWORD}", "~rollpool:*", "&rollpool:*", "+@all"),
    ]
    flags = [
        *certificates.flags(),
        "--mutual-tls",
        "--tokens-file",
        tokens,
        "--token",
        TOKENS["services"],
    ]
    url = f"rediss://rollpool:{REDIS_PASSWORD}@127.0.0.1:{port}"
    with (
        start_redis(folder / "redis", *map(str, redis_flags)),
        start_stack(folder, flags=flags, redis_url=url, dispatchers=2) as started,
    ):
        yield started


@pytest.fixture(scope="module")
def job(stack, certificates):
    return workload.create_job(stack.client(token=TOKENS["alice"], **certificates._asdict()))


def call(stack, certificates, job, name, token):
    """Calls the RPC about Alice's job. Returns the status code's name and the answer."""
    method = descriptor_pool.Default().FindMethodByName(name)
    service = method.containing_service
    request = message_factory.GetMessageClass(method.input_type)()
    about = (
        request.requests.add() if method.name == "Submit" else getattr(request, "request", request)
    )
    values = {
        "job_id": job.job_id,
        "pool_id": job.info().pool_id,
        "revision": "one",
        "path": "/none",
    }
    values |= {"request_id": "r", "rollout_id": "r", "hold_id": "h", "node": "node-0"}
    values |= {"base_model": job.base_model, "tuning": 1}
    for field in about.DESCRIPTOR.fields:
        if field.name in values and not field.message_type:
            setattr(about, field.name, values[field.name])
    address = getattr(stack, SERVED_BY[service.name]).address
    with grpc.secure_channel(address, Credentials("", *certificates).for_channel()) as channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        stream = channel.stream_stream(f"/{service.full_name}/{method.name}")
        try:
            answer = next(stream(iter([request.SerializeToString()]), 20, metadata), b"")
        except grpc.RpcError as error:
            return error.code().name, None
    return "OK", message_factory.GetMessageClass(method.output_type).FromString(answer)


def test_the_owner_publishes_and_samples_through_every_hop(job):
    workload.finish(workload.start(job, 4, 8), 8)
    job.publish("one", models.adapter(models.micro_model(), 1))
    assert job.sample([20, 21], max_tokens=4).result(timeout=60).revision == "one"


async def test_a_node_fetches_weights_with_its_certificate_and_token(
    stack, certificates, job, tmp_path
):
    digest = job.publish("fetched", models.adapter(models.micro_model(), 2)).digest
    source = PoolManagerSource([stack.address], Credentials(TOKENS["services"], *certificates))
    try:
        manifest = await asyncio.to_thread(read_manifest, source, digest)
        await asyncio.to_thread(fetch, source, manifest, tmp_path, {}.get)
    finally:
        await source.close()
    verify(tmp_path, digest)


@pytest.mark.parametrize("name", METHODS)
def test_no_rpc_serves_a_caller_with_no_token_a_wrong_one_or_another_trainers(
    stack, certificates, job, name
):
    for token in ("", "not-a-token-that-anyone-has"):
        assert call(stack, certificates, job, name, token)[0] == "UNAUTHENTICATED"
    code, answer = call(stack, certificates, job, name, TOKENS["bob"])
    method = name.rpartition(".")[2]
    if method in ("ListJobs", "ListPools"):
        assert (code, answer.ByteSize()) == ("OK", 0)
    elif method == "Submit":
        assert answer.statuses[0].error.reason == "PERMISSION_DENIED"
    elif method == "GetPool":
        assert code in ("PERMISSION_DENIED", "NOT_FOUND")
    else:
        for_all = method in ("ListDispatchers", "ListGateways")
        assert code == ("OK" if for_all else "PERMISSION_DENIED")


@pytest.mark.parametrize("name", [name for name in METHODS if ".internal." in name])
def test_an_operator_cannot_pose_as_a_service(stack, certificates, job, name):
    assert call(stack, certificates, job, name, TOKENS["olga"])[0] == "PERMISSION_DENIED"


@pytest.mark.parametrize(
    "name", ["PoolService.GetJob", "PoolService.ListNodes", "SamplerService.ListReplicas"]
)
def test_an_operator_sees_every_job_and_node(stack, certificates, job, name):
    code, answer = call(stack, certificates, job, f"rollpool.v1.{name}", TOKENS["olga"])
    assert code == "OK" and answer.ByteSize()


@pytest.mark.parametrize("server", ["pool_manager", "dispatcher", "agent"])
def test_a_connection_needs_a_certificate_of_the_right_authority(
    stack, certificates, tmp_path, server
):
    def health(channel):
        with channel:
            try:
                channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=20)
            except grpc.RpcError as error:
                return error.code().name
        return "OK"

    address, stranger = getattr(stack, server).address, make_certificates(tmp_path)
    shown = {"own": certificates[1:], "none": (None, None), "foreign": stranger[1:]}
    codes = {
        name: health(
            grpc.secure_channel(address, Credentials("", certificates.tls_ca, *pair).for_channel())
        )
        for name, pair in shown.items()
    }
    assert codes == {"own": "OK", "none": "UNAVAILABLE", "foreign": "UNAVAILABLE"}
    assert health(grpc.insecure_channel(address)) == "UNAVAILABLE"


def test_the_client_says_that_its_token_is_wrong(stack, certificates):
    with Client(stack.address, token="a-token-that-nobody-has", **certificates._asdict()) as client:
        with pytest.raises(RollpoolError, match="token") as caught:
            client.get_job("job")
        assert caught.value.code == grpc.StatusCode.UNAUTHENTICATED


def test_secrets_and_prompts_stay_out_of_the_logs(stack, job):
    prompt = [417, 418, 419, 420]
    [url] = workload.engine_urls(job)
    workload.set_faults(url, http_500={"count": 1})
    job.sample(prompt, max_tokens=4).result(timeout=60)
    logs = [log.read_text() for log in stack.folder.rglob("*.log")]
    assert any("listening on" in log for log in logs)
    assert not any("secret-" in log or "417, 418" in log or "417,418" in log for log in logs)


@pytest.mark.parametrize("service", ["pool_manager", "dispatcher", "agent"])
def test_a_service_refuses_to_listen_off_loopback_without_credentials(tmp_path, service):
    command = [sys.executable, "-m", f"rollpool.{service}", "--listen", "0.0.0.0:0"]
    environment = {"ROLLPOOL_ENGINE": "sim", "ROLLPOOL_ALLOW_PATH": str(tmp_path)}
    environment["ROLLPOOL_WEIGHTS_DIR"] = str(tmp_path)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "--insecure" in done.stderr


def test_off_loopback_takes_tls_with_a_way_to_tell_callers_apart_or_else_insecure(certificates):
    tls = Credentials("", *certificates)
    for access in Access(tls, {}), Access(tls, mutual_tls=True), Access(insecure=True):
        access.check_listen("0.0.0.0")
    for access in Access(), Access(tls), Access(callers={}):
        with pytest.raises(RollpoolError, match="not loopback"):
            access.check_listen("0.0.0.0")


def test_where_no_caller_is_set_no_job_can_be_reached():
    with pytest.raises(RollpoolError, match="belongs to somebody else"):
        check_owner("a job of a server with no tokens", "")


ENTRY = "- name: a\n  role: trainer\n  token: secret-0123456789\n"


@pytest.mark.parametrize(
    "content",
    [
        ENTRY.replace("\n", "\r\n").encode("utf-8-sig"),
        ENTRY.encode("utf-16"),
        b'[\n\t{"name": "a",\n\t"role": "trainer",\n\t"token": "secret-0123456789"}\n]',
    ],
    ids=["bom-crlf", "utf-16", "json-with-tabs"],
)
def test_a_tokens_file_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "tokens").write_bytes(content)
    access = Access(callers=read_tokens(tmp_path / "tokens"))
    caller = access.admit("rollpool.v1.PoolService", "GetJob", "Bearer secret-0123456789")
    assert caller == ("a", "trainer")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must be a list"),
        ("- {name: a, role: trainer, token: secret}", "16 characters"),
        ("- {name: a, role: boss, token: secret-0123456789}", "trainer, operator, service"),
        ("- {name: a, token: secret-0123456789}", "exactly name, role and token"),
        ("- {name: a, role: trainer, token: secret-0123456789}\n" * 2, "entry 2"),
        ("- name: a\n  token: 'secret-0123456789\n", "not valid YAML: line 3"),
        (ENTRY + ENTRY.replace("-", " ", 1), "line 4: the key 'name' is given twice.*'- '"),
        ('[{"name": "a", "token": "secret-1", "token": "secret-2"}]', "the key 'token' twice"),
        ("- {name: a, role: trainer, token: *secret-0123456789}", "line 1.*alias"),
        ("- {name: a, role: trainer, token: !secret-0123456789 }", "line 1.*tag"),
    ],
)
def test_a_bad_tokens_file_is_refused_without_quoting_it(tmp_path, text, words):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(RollpoolError, match=words) as caught:
        read_tokens(tmp_path / "tokens")
    assert "secret" not in caught.value.message.replace(str(tmp_path), "")
