"""The pool-manager's core with a Kubernetes that a test moves by hand."""

from dataclasses import replace

from rollpool.pool_manager.core import pods
from rollpool.pool_manager.core.state import Kubernetes, Pod
from tests.pool_manager.cluster import Cluster


class WithPods(Cluster):
    def __init__(self):
        super().__init__()
        self.pods = {}
        self.state.kubernetes = Kubernetes(self.pods)

    @property
    def orders(self):
        return pods.orders(self.state)

    def see(self, name, **changes):
        self.pods[name] = replace(self.pods.get(name, Pod()), **changes)
        self.reconcile()

    def schedule(self, product="H100"):
        """Creates and schedules the first pod that is ordered."""
        name = self.orders.create[0].name
        self.see(name, node="gpu-1", product=product)
        return name

    def serve(self, name, **report):
        agent = self.node(name, 1, **{pods.REPLICA_LABEL: name})
        agent.run(**report)
        return agent

    def states(self, job):
        return [each.state for each in self.pool(job).replicas]
