"""Serves Prometheus metrics. They are read from the service's own state when somebody scrapes, so
the hot path pays nothing and a series ends with the pool or replica that it describes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rollpool.common.addresses import split_address
from rollpool.common.errors import invalid

log = logging.getLogger(__name__)

# Prometheus's own default; it has given up by then.
_SCRAPE_TIMEOUT_S = 10.0


class Sample(NamedTuple):
    metric: Metric
    value: float
    labels: dict[str, str]


class Metric(NamedTuple):
    name: str  # without "rollpool_". One that ends in "_total" is a counter, any other a gauge.
    help: str

    def __call__(self, value: float, **labels: str) -> Sample:
        return Sample(self, value, labels)


Collect = Callable[[], Iterable[Sample]]


def serve_metrics(listen: str | None, collect: Collect) -> None:
    """Serves until the process ends, if `listen` is given. `collect` runs on this event loop."""
    if not listen:
        return
    import prometheus_client as prometheus

    host, port = split_address("--metrics-listen", listen)
    registry = prometheus.CollectorRegistry()
    registry.register(_Collector(collect))
    prometheus.ProcessCollector(registry=registry)
    try:
        server, _ = prometheus.start_http_server(port, host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise invalid(f"cannot serve metrics on {listen}: {error}", "ADDRESS_IN_USE") from None
    log.info("metrics are at http://%s:%d/metrics", host, server.server_port)


class _Collector:
    def __init__(self, collect: Collect) -> None:
        self._collect, self._loop = collect, asyncio.get_running_loop()

    async def _read(self) -> list[Sample]:
        return list(self._collect())

    def collect(self) -> Iterable[Any]:
        """Runs on a thread of the HTTP server."""
        from prometheus_client import Metric as Family

        families: dict[Metric, Family] = {}
        reading = asyncio.run_coroutine_threadsafe(self._read(), self._loop)
        for metric, value, labels in reading.result(_SCRAPE_TIMEOUT_S):
            name = f"rollpool_{metric.name}"
            if metric not in families:
                kind = "counter" if name.endswith("_total") else "gauge"
                families[metric] = Family(name.removesuffix("_total"), metric.help, kind)
            families[metric].add_sample(name, labels, value)
        return families.values()
