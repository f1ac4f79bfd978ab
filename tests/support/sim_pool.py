"""Looks inside the `sim` engines of a job's pool, and changes a running stack's routing."""

import itertools
import os
import signal

import httpx

from rollpool.common.errors import RollpoolError
from rollpool.v1.resources_pb2 import REPLICA_STATE_READY
from tests.support.waiting import wait_until

_marks = itertools.count(2000)


class SimEngines:
    """The ready replicas' engines, all of them or those of one mode or label."""

    def __init__(self, job, *, mode=None, **labels):
        self.replicas = [
            replica
            for replica in job.pool().replicas
            if replica.state == REPLICA_STATE_READY
            and mode in (None, replica.mode)
            and labels.items() <= dict(replica.labels).items()
        ]
        self.urls = [replica.engine_url for replica in self.replicas]
        self._http = httpx.Client(
            verify=False, trust_env=False, timeout=20, headers={"Connection": "close"}
        )

    def stat(self, name):
        """One entry of /sim/stats, for each engine."""
        return [self._http.get(f"{url}/sim/stats").json()[name] for url in self.urls]

    def counter(self, name):
        """A function that gives how far a stat has risen since now, for each engine."""
        before = self.stat(name)
        return lambda: [now - then for now, then in zip(self.stat(name), before, strict=True)]

    def faults(self, **faults):
        for url in self.urls:
            self._http.post(f"{url}/sim/faults", json=faults).raise_for_status()


def set_routing(stack, job, *, hang_up=True, **routing):
    """Rewrites the config file, and returns once the dispatcher goes by it."""
    mark = next(_marks)  # a limit, which a refusal quotes, travels with the routing
    models = [{"name": job.base_model, "routing": routing}]
    stack.write_config({"models": models, "limits": {"max_n": mark}})
    if hang_up:
        os.kill(stack.pool_manager.pid, signal.SIGHUP)

    def applied():
        try:
            job.sample([20], n=100_000, max_tokens=1).result(20)
        except RollpoolError as error:
            return str(mark) in error.message.replace(",", "")

    wait_until(applied, what="the dispatcher has the new config")
