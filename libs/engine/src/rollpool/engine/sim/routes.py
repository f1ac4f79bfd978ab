"""The routes that only `sim` has, for tests to steer and watch it, and the faults of HTTP."""

from collections import Counter, deque
from contextlib import suppress
from dataclasses import asdict
from typing import cast

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rollpool.engine.engine import Engine
from rollpool.engine.protocol import EngineError, reply
from rollpool.engine.sim.backend import SimBackend
from rollpool.engine.sim.faults import Faults

KEPT_BODIES = 32
GENERATING = ("/inference/v1/generate", "/v1/completions")
PROBES = ("/health", "/metrics")


class SimRoutes:
    def __init__(self, engine: Engine, sim: SimBackend) -> None:
        self._engine = engine
        self._sim = sim
        self._calls: Counter[str] = Counter()
        self._bodies: deque[bytes] = deque(maxlen=KEPT_BODIES)
        self._frozen_metrics: str | None = None

    def attach(self, app: web.Application) -> None:
        app.add_routes([web.post("/sim/faults", self.arm), web.get("/sim/stats", self.stats)])
        app.middlewares.append(self._watch)

    async def arm(self, http: web.Request) -> web.Response:
        try:
            self._sim.arm(Faults(await http.read()))
        except msgspec.DecodeError as error:
            raise EngineError(400, str(error)) from error
        self._frozen_metrics = None
        return reply(self._sim.faults.armed)

    async def stats(self, http: web.Request) -> web.Response:
        batch = self._sim.batch
        bodies = []
        for body in self._bodies:
            with suppress(msgspec.DecodeError):
                bodies.append(msgspec.json.decode(body))
        now = {
            "running": len(batch.running),
            "waiting": len(batch.waiting),
            "held_tokens": batch.held_tokens,
            "requests": sum(self._calls[path] for path in GENERATING),
            "weights": self._sim.fingerprint,
            "adapters": list(self._engine.adapters),
            "faults": self._sim.faults.armed,
            "calls": self._calls,
            "bodies": bodies,
        }
        return reply(now | asdict(batch.counters))

    @web.middleware
    async def _watch(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.http_exception is None:
            self._calls[request.path] += 1
        if request.path in GENERATING:
            self._bodies.append(await request.read())
            if fault := self._sim.faults.strike("http_500"):
                raise EngineError(500, fault.message)
        elif request.path in PROBES:
            await self._sim.delay("slow_probes")
        response = await handler(request)
        if request.path == "/metrics" and self._sim.faults.strike("frozen_metrics"):
            self._frozen_metrics = self._frozen_metrics or cast(web.Response, response).text
            return web.Response(text=self._frozen_metrics)
        return response
