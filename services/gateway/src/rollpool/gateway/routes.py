"""The HTTP routes. A caller is known before its body is read, and errors have its API's shape."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from rollpool.common import tracing
from rollpool.common.errors import RollpoolError, invalid, not_found, unavailable
from rollpool.common.limits import Limits
from rollpool.gateway import apis, settings
from rollpool.gateway.callers import Callers, KeyHolder
from rollpool.gateway.chat.messages import Ask
from rollpool.gateway.limits import GatewayLimits
from rollpool.gateway.metrics import Counts
from rollpool.gateway.turns import ApiCall, Turns, compute
from rollpool.v1.sampling_pb2 import SampleRequest

log = logging.getLogger(__name__)

# A stream's status is held back this long. Until then a failure is one that an SDK retries.
_HOLD_STATUS_S = 1.0
_KEEP_ALIVE_S = 5.0
_BODY_TIMEOUT_S = 120.0
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_JSON_HEADERS = {"Content-Type": "application/json"}
_HEALTH = "/health"
_MAX_ID_LENGTH = Limits().max_id_length
_CLIENT_GONE = 499  # as in nginx's logs


class Routes:
    def __init__(
        self, callers: Callers, turns: Turns, counts: Counts, limits: GatewayLimits
    ) -> None:
        self._callers, self._turns, self._counts, self._limits = callers, turns, counts, limits
        self._tracer = tracing.tracer()
        self._open_calls: Counter[str] = Counter()  # by endpoint
        self._started_s = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(
            middlewares=[self._guard], client_max_size=self._limits.max_body_bytes
        )
        app.add_routes([web.post(path, self._generate) for path in apis.ROUTES])
        app.router.add_post("/v1/messages/count_tokens", self._count_tokens)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._show_model)
        app.router.add_get(_HEALTH, self._health)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource, status = request.match_info.route.resource, _CLIENT_GONE
        route = resource.canonical if resource else "unknown"
        self._counts.open_calls += 1
        try:
            try:
                if resource is None:
                    message = f"the gateway has no route {request.method} {request.path!r:.200}"
                    raise not_found("ROUTE_NOT_FOUND", message)
                if self._counts.open_calls > self._limits.max_calls and route != _HEALTH:
                    message = f"the gateway has {self._limits.max_calls} calls open (--max-calls)"
                    raise unavailable("GATEWAY_FULL", message, 1.0)
                response = await handler(request)
            except ConnectionError:
                raise asyncio.CancelledError from None
            except Exception as error:
                response = _refusal(request.path, _as_error(error))
            status = response.status
            return response
        finally:
            self._counts.open_calls -= 1
            self._counts.requests[route, status] += 1

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _list_models(self, http: web.Request) -> web.Response:
        caller = await self._callers.identify(http)
        if isinstance(caller, KeyHolder):
            names, context = [caller.job.view.job_id], caller.job.pool.max_context
        else:
            names, context = self._callers.models(caller), 0
        return _json(apis.models.listing(names, self._started_s, context))

    async def _show_model(self, http: web.Request) -> web.Response:
        caller, name = await self._callers.identify(http), http.match_info["name"]
        if isinstance(caller, KeyHolder):
            job = caller.job
        else:
            job, chosen = await self._callers.find_model(caller, name)
            if chosen.revision and all(r.name != chosen.revision for r in job.view.revisions):
                raise not_found("REVISION_NOT_FOUND", f"there is no model {name!r:.300}")
        return _json(apis.models.one(name, self._started_s, job.pool.max_context))

    async def _count_tokens(self, http: web.Request) -> web.Response:
        call = await self._read(http, apis.ROUTES["/v1/messages"], apis.messages.read_count)
        try:
            tokens = (await self._turns.prompt(call, call.job.pool.max_context)).tokens
        except RollpoolError as error:
            if error.reason != "CONTEXT_FULL":
                raise
            # Far over the context it is an estimate: tokenizing a whole body can take gigabytes.
            tokens = int(error.metadata["prompt_tokens"])
        return _json(apis.messages.count(tokens))

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        api = apis.ROUTES[http.path]
        call = await self._read(http, api, api.read)
        if not (tracer := self._tracer):
            return await self._answer(http, call)
        attributes: tracing.Attributes = {
            "job_id": call.settings.job_id,
            "route": api.name,
            "stream": call.ask.stream,
        }
        span, failure = (
            tracer.start("gateway call", call.settings.traceparent, attributes),
            "dropped",
        )
        call.settings.traceparent = tracer.traceparent(span)
        try:
            response, failure = await self._answer(http, call), ""
            return response
        except RollpoolError as error:
            failure = error.reason
            raise
        finally:
            tracer.end(span, {"endpoint_id": call.endpoint.id} if call.endpoint else {}, failure)

    async def _read(
        self, http: web.Request, api: apis.Api, parse: Callable[[bytes], Ask]
    ) -> ApiCall:
        caller = await self._callers.identify(http)
        if isinstance(caller, KeyHolder):
            self._count_call(caller.endpoint.id)
        try:
            body = await self._body(http)
            ask, digest = await compute(len(body), lambda: (parse(body), _digest(http, body)))
        except RollpoolError as error:
            if isinstance(caller, KeyHolder):
                # With its `fields`, a rollout would blame its own options for the agent's values.
                own_fault = RollpoolError(error.code, error.reason, error.message)
                await self._turns.note_refusal(caller.endpoint, own_fault)
            raise
        if isinstance(caller, KeyHolder):
            call = ApiCall(
                api, ask, caller.job, SampleRequest(), len(body), caller.endpoint, digest
            )
            call.settings.CopyFrom(caller.endpoint.settings)
            call.is_retry = _is_retry(http)
            settings.lay_over(ask.params, call.settings, caller.endpoint.spec.fixed_params)
        else:
            call = ApiCall(api, ask, *await self._callers.find_model(caller, ask.model), len(body))
        if ask.user:
            call.settings.tags.setdefault("user", ask.user[:_MAX_ID_LENGTH])
        call.settings.partition = call.settings.partition or _name(http, "Rollpool-Partition")
        if tracing.is_traceparent(parent := http.headers.get("traceparent", "")):
            call.settings.traceparent = parent
        return call

    def _count_call(self, endpoint: str) -> None:
        """Holds a place for the handler's task, so that one agent cannot take all --max-calls."""
        if self._open_calls[endpoint] >= (most := self._limits.max_endpoint_calls):
            message = f"the endpoint has {most} calls open (--max-endpoint-calls)"
            raise RollpoolError(grpc.StatusCode.RESOURCE_EXHAUSTED, "TOO_MANY_CALLS", message, 1.0)

        def leave(_: object) -> None:
            self._open_calls[endpoint] -= 1
            if not self._open_calls[endpoint]:
                del self._open_calls[endpoint]

        self._open_calls[endpoint] += 1
        cast("asyncio.Task[Any]", asyncio.current_task()).add_done_callback(leave)

    async def _body(self, http: web.Request) -> bytes:
        limit = self._limits.max_body_bytes
        try:
            if (http.content_length or 0) <= limit:
                async with asyncio.timeout(_BODY_TIMEOUT_S):
                    return await http.read()
        except TimeoutError:
            message = f"the body did not arrive within {_BODY_TIMEOUT_S:g} s"
            raise unavailable("BODY_TIMEOUT", message) from None
        except web.HTTPRequestEntityTooLarge:
            pass
        except web.RequestPayloadError:
            raise invalid("the body is not encoded as its headers say") from None
        message = f"the body is over the limit of {limit} bytes (the gateway's --max-body-bytes)"
        raise invalid(message, "BODY_TOO_LARGE")

    async def _answer(self, http: web.Request, call: ApiCall) -> web.StreamResponse:
        response = web.StreamResponse(headers=_STREAM_HEADERS if call.ask.stream else _JSON_HEADERS)
        written = False
        try:
            if call.ask.stream:
                body = await self._keeping_alive(http, response, call)
            else:
                body = await self._turns.take(call)
            if not response.prepared:
                response.content_length = len(body)
                await response.prepare(http)
            await response.write_eof(body)
            written = True
        except ConnectionError:
            raise
        except Exception as error:
            if not response.prepared:
                raise
            await response.write_eof(call.api.error_event(_as_error(error)))
        finally:
            self._turns.end(call, written=written)
        return response

    async def _keeping_alive(
        self, http: web.Request, response: web.StreamResponse, call: ApiCall
    ) -> bytes:
        """The stream begins only once the request is accepted, so that a refusal is a 429."""
        turn = asyncio.create_task(self._turns.take(call))
        try:
            while True:
                pause_s = _KEEP_ALIVE_S if response.prepared else _HOLD_STATUS_S
                await asyncio.wait([turn], timeout=pause_s)
                if turn.done():
                    return turn.result()
                if call.accepted:
                    await response.prepare(http)
                    await response.write(call.api.keep_alive)
        finally:
            turn.cancel()


def _digest(http: web.Request, body: bytes) -> str:
    state = hashlib.sha256(repr((http.path, http.headers.get("Idempotency-Key", ""))).encode())
    state.update(body)
    return state.hexdigest()[:32]


def _is_retry(http: web.Request) -> bool:
    count = http.headers.get("X-Stainless-Retry-Count", "")
    return bool(http.headers.get("Idempotency-Key")) or count.lstrip("0").isdecimal()


def _name(http: web.Request, header: str) -> str:
    """The header's value, or "" if it is too long or not printable."""
    text = http.headers.get(header, "")
    return text if text.isprintable() and len(text) <= _MAX_ID_LENGTH else ""


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, headers=_JSON_HEADERS)


def _as_error(error: Exception) -> RollpoolError:
    if isinstance(error, RollpoolError):
        return error
    log.error("a call failed", exc_info=error)
    return RollpoolError(grpc.StatusCode.INTERNAL, "INTERNAL", "the gateway failed; see its log")


def _refusal(path: str, error: RollpoolError) -> web.Response:
    status, body = apis.error_for(path, error)
    headers = dict(_JSON_HEADERS)
    if (delay_s := error.retry_delay_s) is not None:
        headers["Retry-After"] = str(max(1, math.ceil(delay_s)))
        headers["Retry-After-Ms"] = str(max(1, round(delay_s * 1000)))
    elif error.code is not grpc.StatusCode.UNAVAILABLE:
        headers["X-Should-Retry"] = "false"
    return web.Response(status=status, body=body, headers=headers)
