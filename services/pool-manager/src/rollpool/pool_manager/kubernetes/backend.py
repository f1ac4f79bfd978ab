"""Tells the core of this deployment's pods and carries out its stored orders, only while leading.

Whatever ends a watch, the pods are listed again. While Kubernetes is away, replicas keep serving.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.generic_resource import create_global_resource, create_namespaced_resource

from rollpool.common.errors import RollpoolError, invalid
from rollpool.pool_manager.core.pods import UNLABELLED, Order
from rollpool.pool_manager.core.state import Kubernetes, Pod
from rollpool.pool_manager.kubernetes import manifests
from rollpool.pool_manager.kubernetes.manifests import Manifest
from rollpool.pool_manager.leader import Leader, Term

log = logging.getLogger(__name__)

# A watch whose connection has died says nothing, just as one that has no news.
RELIST_S = 60.0
RECONNECT_DELAY_S = 1.0
# An order stands until the watch shows its effect, and is carried out again only after this.
REPEAT_AFTER_S = 5.0
PARALLEL_CALLS = 16

# Plain mappings, which keep fields of a template that are newer than lightkube's models.
_POD: Any = create_namespaced_resource("", "v1", "Pod", "pods")
_CONFIG_MAP: Any = create_namespaced_resource("", "v1", "ConfigMap", "configmaps")
_NODE: Any = create_global_resource("", "v1", "Node", "nodes")


class Backend:
    def __init__(self, namespace: str, owner: str, template: Path) -> None:
        self._template = manifests.read_template(template)
        self._owner, self._owner_uid = owner, ""
        self._products: dict[str, str] = {}  # by Kubernetes node
        try:
            named = os.environ.get("KUBECONFIG")  # as for kubectl, it wins over a service account
            config = KubeConfig.from_file(named) if named else None
            self._client: Any = AsyncClient(config, namespace=namespace)
        except (ConfigError, OSError) as error:
            raise invalid(
                f"--kubernetes-namespace needs a service account or a KUBECONFIG: {error}"
            ) from None

    async def run(self, leader: Leader) -> None:
        while True:
            if (term := _term_of(leader)) and (cluster := term.state.kubernetes):
                async with asyncio.TaskGroup() as tasks:
                    watching = tasks.create_task(self._watch_forever(leader, cluster))
                    await self._obey(leader, term, cluster)
                    watching.cancel()
            else:
                await leader.next_pass()

    async def _watch_forever(self, leader: Leader, cluster: Kubernetes) -> None:
        while True:
            try:
                await self._watch(leader, cluster)
            except Exception as error:  # the API's, HTTP's, TLS's, or a credential helper's
                expired = isinstance(error, ApiError) and error.status.code == 410
                if not expired and cluster.error != _words(error):
                    log.warning("cannot watch the pods: %s", _words(error))
                    cluster.error = _words(error)
                await asyncio.sleep(RECONNECT_DELAY_S)

    async def _watch(self, leader: Leader, cluster: Kubernetes) -> None:
        labels = {manifests.OWNER_LABEL: self._owner}
        self._owner_uid = (await self._client.get(_CONFIG_MAP, self._owner))["metadata"]["uid"]
        listing = self._client.list(_POD, labels=labels)
        listed = [pod async for pod in listing]
        used = {pod["spec"].get("nodeName") for pod in listed}
        self._products = {k: v for k, v in self._products.items() if k in used and v != UNLABELLED}
        pods = {pod["metadata"]["name"]: await self._summarize(pod) for pod in listed}
        cluster.pods, cluster.error = pods, ""
        leader.wake()
        events = self._client.watch(_POD, labels=labels, resource_version=listing.resourceVersion)
        with suppress(TimeoutError):
            async with asyncio.timeout(RELIST_S):
                async for event, pod in events:
                    if event == "DELETED":
                        pods.pop(pod["metadata"]["name"], None)
                    else:
                        pods[pod["metadata"]["name"]] = await self._summarize(pod)
                    leader.wake()

    async def _summarize(self, pod: Manifest) -> Pod:
        node = pod["spec"].get("nodeName", "")
        if node and node not in self._products:
            try:
                self._products[node] = manifests.product_of(await self._client.get(_NODE, node))
            except ApiError as error:
                if error.status.code != 404:  # Kubernetes removes the pods of a node that is gone
                    raise
        return manifests.summarize(pod, self._products.get(node, ""))

    async def _obey(self, leader: Leader, term: Term, cluster: Kubernetes) -> None:
        """Returns when the term ends."""
        done_at: dict[Order | str, float] = {}
        while _term_of(leader) is term:
            orders: list[Order | str] = [*term.pod_orders.delete, *term.pod_orders.create]
            now, missing = time.monotonic(), {order.name for order in term.pod_orders.create}
            done_at = {order: done_at.get(order, now - 2 * REPEAT_AFTER_S) for order in orders}
            cluster.refusals = {k: v for k, v in cluster.refusals.items() if k in missing}
            due = sorted(
                (o for o in orders if now - done_at[o] > REPEAT_AFTER_S), key=done_at.__getitem__
            )
            if batch := due[:PARALLEL_CALLS]:
                done_at |= dict.fromkeys(batch, now)
                await asyncio.gather(*(self._carry_out(cluster, order) for order in batch))
            else:
                await leader.next_pass()

    async def _carry_out(self, cluster: Kubernetes, order: Order | str) -> None:
        verb, name = ("delete", order) if isinstance(order, str) else ("create", order.name)
        try:
            if isinstance(order, str):
                await self._client.delete(_POD, name)
            else:
                pod = manifests.build(self._template, order, self._owner, self._owner_uid)
                await self._client.create(_POD(pod))
        except Exception as error:
            done_already = 404 if verb == "delete" else 409
            if not (isinstance(error, ApiError) and error.status.code == done_already):
                if cluster.refusals.get(name) != _words(error):
                    log.warning("cannot %s pod %s: %s", verb, name, _words(error))
                cluster.refusals[name] = _words(error)
                return
        cluster.refusals.pop(name, None)
        log.info("%sd pod %s", verb, name)


def _term_of(leader: Leader) -> Term | None:
    with suppress(RollpoolError):
        return leader.term()
    return None


def _words(error: Exception) -> str:
    return (str(error) or type(error).__name__)[: manifests.MAX_TROUBLE_CHARS]
