"""A pool-manager process, and scripted peers that speak its control protocol over real gRPC."""

import contextlib
import queue
import sys
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollpool.cli.child import free_port
from rollpool.common.errors import from_rpc
from rollpool.internal.v1 import control_pb2, control_pb2_grpc
from rollpool.v1 import pool_pb2, pool_pb2_grpc
from rollpool.v1 import resources_pb2 as pb
from tests.support.processes import Process
from tests.support.waiting import wait_until


class PoolManager(Process):
    def __init__(self, folder, redis, *flags):
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.token = ""  # of whoever calls next
        self.weights = folder / "weights"
        command = ["env", "HF_HUB_OFFLINE=1", sys.executable, "-m", "rollpool.pool_manager"]
        command += ["--listen", self.address, "--redis-url", redis.url]
        command += ["--weights-dir", str(self.weights), *map(str, flags)]
        super().__init__("pool-manager", command, folder / f"pool-manager-{port}.log")
        backoff = [
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
        ]
        self.channel = grpc.insecure_channel(
            self.address, [*backoff, ("grpc.enable_http_proxy", 0)]
        )
        self.control = control_pb2_grpc.ControlServiceStub(self.channel)

    def wait_ready(self):
        self.wait_for_address()
        self.wait_until(self.health)

    def health(self):
        with contextlib.suppress(grpc.RpcError):
            check = health_pb2_grpc.HealthStub(self.channel).Check
            status = check(health_pb2.HealthCheckRequest(), timeout=5).status
            return health_pb2.HealthCheckResponse.ServingStatus.Name(status)
        return None

    def wait_leading(self):
        wait_until(lambda: self.health() == "SERVING")

    def call(self, method, timeout=20, **fields):
        request = getattr(pool_pb2, f"{method}Request")(**fields)
        rpc = getattr(pool_pb2_grpc.PoolServiceStub(self.channel), method)
        return rpc(request, timeout=timeout, metadata=self.metadata)

    @property
    def metadata(self):
        return [("authorization", f"Bearer {self.token}")] if self.token else []

    def refusal(self, method, **fields):
        with pytest.raises(grpc.RpcError) as raised:
            self.call(method, **fields)
        return from_rpc(raised.value)

    def create(self, job_id, model, tuning=pb.TUNING_LORA, **fields):
        fields |= {"job_id": job_id, "base_model": str(model), "tuning": tuning}
        return self.call("CreateJob", **fields).job

    def publish(self, job, name, path, **fields):
        fields |= {"job_id": job.job_id, "revision": name, "path": str(path)}
        return self.call("PublishRevision", **fields).revision

    def names(self, job):
        return [each.name for each in self.call("ListRevisions", job_id=job.job_id).revisions]

    def view(self):
        return self.control.GetView(
            control_pb2.GetViewRequest(), timeout=20, metadata=self.metadata
        ).view


@contextlib.contextmanager
def start_pool_manager(folder, redis, *flags, leading=True):
    process = PoolManager(folder, redis, *flags)
    try:
        process.restart()
        if leading:
            process.wait_leading()
        yield process
    finally:
        process.channel.close()
        if process.alive:
            process.thaw()
        process.stop()


class Peer:
    """Repeats its last report every half second, and keeps every answer."""

    def __init__(self, method, report):
        self.answers, self.error = [], None
        self._reports = queue.Queue()
        self._reports.put(report)
        self._call = method(self._repeat())
        threading.Thread(target=self._listen, daemon=True).start()

    def report(self, report):
        self._reports.put(report)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call.cancel()
        self._reports.put(None)

    def _repeat(self):
        report = self._reports.get()
        while report is not None:
            yield report
            with contextlib.suppress(queue.Empty):
                report = self._reports.get(timeout=0.5)

    def _listen(self):
        try:
            for answer in self._call:
                self.answers.append(answer)
        except grpc.RpcError as error:
            self.error = from_rpc(error)


def node_report(name, devices=2, agent_id="first", replicas=()):
    node = pb.Node(name=name, address=f"{name}:7402")
    node.devices.extend(pb.Device(index=index, product="cpu") for index in range(devices))
    return control_pb2.SyncNodeRequest(node=node, agent_id=agent_id, replicas=replicas)


def assigned(agent):
    return list(agent.answers[-1].assignments) if agent.answers else []
