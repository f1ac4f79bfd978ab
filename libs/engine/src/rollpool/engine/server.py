"""Serves an engine until it dies or is told to stop."""

import asyncio
import logging
import signal

from aiohttp import web
from aiohttp.typedefs import Handler

from rollpool.engine.control import ControlRoutes
from rollpool.engine.engine import Engine
from rollpool.engine.generation import GenerationRoutes
from rollpool.engine.protocol import EngineError, reply
from rollpool.engine.status import StatusRoutes

log = logging.getLogger("rollpool.engine")

# Room for a prompt of a million tokens.
MAX_BODY_BYTES = 16 << 20
# A step of RL opens thousands of connections at once.
BACKLOG_CONNECTIONS = 4096
# Long enough to tell the open calls that the engine is gone.
SHUTDOWN_S = 0.25


def application(engine: Engine) -> web.Application:
    app = web.Application(middlewares=[_errors], client_max_size=MAX_BODY_BYTES)
    for routes in (GenerationRoutes(engine), ControlRoutes(engine), StatusRoutes(engine)):
        app.add_routes(routes.table())
    return app


async def serve(engine: Engine, app: web.Application) -> None:
    """Returns normally even after the engine's death, since vLLM then exits with 0."""
    settings = engine.settings
    stepping = asyncio.create_task(engine.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stepping.cancel)
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_S
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=BACKLOG_CONNECTIONS).start()
        log.info(
            "%s serves %s on %s:%d", settings.backend, settings.model, *runner.addresses[0][:2]
        )
        await asyncio.wait([stepping])
        if not stepping.cancelled():
            log.error("EngineCore encountered a fatal error.", exc_info=stepping.exception())
    finally:
        await runner.cleanup()


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except EngineError as error:
        return reply(error.body(), error.status)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        return reply({"detail": error.reason}, error.status)
    except ConnectionError:  # the caller hung up during a write
        return web.Response(status=499)
