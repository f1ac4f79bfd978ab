"""The pool-manager's core with a clock and nodes that a test moves by hand."""

import json
from itertools import count
from random import Random

from rollpool.common.config import Config
from rollpool.internal.v1 import control_pb2, work_pb2
from rollpool.pool_manager.core import describe, jobs, nodes, specs, views
from rollpool.pool_manager.core.reconcile import reconcile
from rollpool.pool_manager.core.records import ModelFacts
from rollpool.pool_manager.core.state import State
from rollpool.v1 import pool_pb2
from rollpool.v1 import resources_pb2 as pb

LORA, FULL = pb.TUNING_LORA, pb.TUNING_FULL
RAW, PROCESSED = pb.LOGPROBS_MODE_RAW, pb.LOGPROBS_MODE_PROCESSED
PENDING, STARTING, READY = (
    pb.REPLICA_STATE_PENDING,
    pb.REPLICA_STATE_STARTING,
    pb.REPLICA_STATE_READY,
)
DRAINING, ASLEEP, FAILED = (
    pb.REPLICA_STATE_DRAINING,
    pb.REPLICA_STATE_ASLEEP,
    pb.REPLICA_STATE_FAILED,
)
MODEL = ModelFacts("org/model", "c0ffee", vocab_size=1000, max_context=4096, tied=False)


def config(**model):
    return Config.from_json(json.dumps({"models": [{"name": MODEL.name, **model}]}))


def engine(url, *, refusal="", lora_refusal="", full_refusal="", mode=0, **facts):
    defaults = {"served_name": MODEL.name, "model_path": MODEL.name, "logprobs_mode": PROCESSED}
    facts = {**defaults, "max_context": 2048, "max_lora_rank": 16, **facts}
    return control_pb2.AttachedEngine(
        url=url,
        facts=facts,
        refusal=refusal,
        lora_refusal=lora_refusal,
        full_refusal=full_refusal,
        mode=mode,
    )


class Node:
    def __init__(self, cluster, name, products, labels, attached, agent_id):
        self.cluster, self.name, self.stream = cluster, name, next(cluster.streams)
        devices = [pb.Device(index=index, product=each) for index, each in enumerate(products)]
        node = pb.Node(name=name, address=f"{name}:7402", labels=labels, devices=devices)
        self.request = control_pb2.SyncNodeRequest(node=node, agent_id=agent_id, attached=attached)
        self.silent = False

    @property
    def assignments(self):
        return list(views.assignments(self.cluster.state)[self.name].assignments)

    def report(self):
        request = control_pb2.SyncNodeRequest()
        request.CopyFrom(self.request)
        news = nodes.report(self.cluster.state, self.stream, request, self.cluster.now)
        self.cluster.reconcile()
        return news

    def run(self, state=READY, reason="", load=None, **fields):
        """Reports exactly the replicas that are assigned, all in one state."""
        del self.request.replicas[:]
        for each in self.assignments:
            replica = pb.Replica(
                replica_id=each.replica_id,
                pool_id=each.pool_id,
                devices=each.devices,
                engine_url=each.engine_url,
                state=state,
                reason=reason,
                load=load,
            )
            self.request.replicas.append(work_pb2.ReplicaReport(replica=replica, **fields))
        return self.report()

    def hang_up(self):
        self.silent = True
        nodes.disconnect(self.cluster.state, self.stream)
        self.cluster.reconcile()


class Cluster:
    def __init__(self, settings=None):
        self.now, self.streams, self.nodes = 1000.0, count(), []
        self.state = State(settings or Config(), Random(0))

    def node(self, name, devices=2, *, attached=(), agent_id="first", **labels):
        products = ["H100"] * devices if isinstance(devices, int) else devices
        node = Node(self, name, [] if attached else products, labels, attached, agent_id)
        node.report()
        self.nodes.append(node)
        return node

    def create(self, job_id, tuning=LORA, *, model=MODEL, **fields):
        fields = {"job_id": job_id, "base_model": MODEL.name, "tuning": tuning, **fields}
        spec = specs.read_spec(pool_pb2.CreateJobRequest(**fields), self.state.config.limits)
        self.now += 0.001
        job = jobs.create(self.state, job_id, spec, model, self.now)
        self.reconcile()
        return job

    def update(self, job, **fields):
        job.spec = specs.updated(job.spec, pool_pb2.UpdateJobRequest(**fields))
        self.reconcile()

    def delete(self, job):
        jobs.delete(self.state, job.job_id, job.uid, self.now)
        self.reconcile()

    def drain(self, name, undo=False):
        nodes.drain(self.state, name, undo=undo)
        self.reconcile()

    def reconcile(self):
        reconcile(self.state, self.now)

    def wait(self, seconds):
        """Nodes that are not silent keep reporting."""
        self.now += seconds
        for node in self.nodes:
            if not node.silent:
                nodes.report(self.state, node.stream, node.request, self.now)
        self.reconcile()

    def restart(self, down_s=0.0):
        self.now += down_s
        self.state = State.restore(self.state.records(), self.state.config, Random(1), self.now)
        self.reconcile()

    def pool(self, job):
        pool = self.state.pools[job.pool_id]
        return describe.pool(self.state, pool, self.state.jobs_of(pool))

    def places(self, job):
        """Each replica as "node:devices" or its engine's URL, and "" while it is pending."""
        return [
            each.engine_url or (each.node and f"{each.node}:{','.join(map(str, each.devices))}")
            for each in self.pool(job).replicas
        ]

    def reason(self, job):
        return self.pool(job).replicas[-1].reason

    def view(self):
        return views.view(self.state, self.now)

    def pool_view(self, job):
        return next(each for each in self.view().pools if each.pool_id == job.pool_id)
