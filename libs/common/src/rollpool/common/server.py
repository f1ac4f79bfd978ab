"""A gRPC server with reflection and health, which admits callers and reports RollpoolErrors."""

from __future__ import annotations

import functools
import inspect
import logging
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rollpool.common.access import OPEN, Access, current_caller
from rollpool.common.addresses import split_address
from rollpool.common.channels import KEEPALIVE_MS, TRANSPORT_OPTIONS
from rollpool.common.errors import UNEXPECTED_EXCEPTION, RollpoolError, invalid, to_status
from rollpool.common.limits import check_known_fields
from rollpool.common.service import F, flag
from rollpool.common.tracing import server_interceptors

log = logging.getLogger(__name__)

# By default gRPC starts to cancel calls once 1,000 await a handler.
_MAX_WAITING_CALLS = 200_000

_SERVER_OPTIONS = (
    *TRANSPORT_OPTIONS,
    ("grpc.server.max_pending_requests", _MAX_WAITING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_WAITING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 600),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    # Otherwise a second server shares a taken port without a word.
    ("grpc.so_reuseport", 0),
)
_RECEIVE_OPTION = "grpc.max_receive_message_length"
_MAX_HEALTH_MESSAGE_BYTES = 4096

# The name to check for a process that answers, even if it stands by.
_LIVE = "live"

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def health_flag() -> Callable[[F], F]:
    return flag(
        "--health-listen",
        metavar="HOST:PORT",
        help="Also answer health checks here, without TLS, as a kubelet's probes need.",
    )


class Server:
    """Binds when it is made, so that `address` is known before anything is served."""

    def __init__(
        self,
        listen: str,
        access: Access = OPEN,
        health_listen: str | None = None,
        max_message_bytes: int | None = None,
    ) -> None:
        """gRPC refuses a message over `max_message_bytes` by its header, and buffers none of it."""
        host, _ = split_address("--listen", listen)
        access.check_listen(host)
        self._access = access
        options = dict(_SERVER_OPTIONS)
        if max_message_bytes:
            options[_RECEIVE_OPTION] = min(max_message_bytes, options[_RECEIVE_OPTION])
        self._server = grpc.aio.server(
            options=list(options.items()), interceptors=server_interceptors()
        )
        bound_port = _bind(self._server, listen, access)
        self.bound = f"{host}:{bound_port}"  # `listen`, with the port that a 0 stood for
        self._servers = [self._server]
        if health_listen:
            split_address("--health-listen", health_listen)
            options[_RECEIVE_OPTION] = _MAX_HEALTH_MESSAGE_BYTES
            self._servers.append(grpc.aio.server(options=list(options.items())))
            _bind(self._servers[-1], health_listen, OPEN)
        if host in ("0.0.0.0", "[::]"):
            host = socket.gethostname()
        self.address = f"{host}:{bound_port}"  # where others reach it, unless --advertise says
        self._health: Any = health.aio.HealthServicer()
        self._names = [health.SERVICE_NAME, reflection.SERVICE_NAME]

    def add(self, name: str, register: Callable[[Any, Any], None], servicer: object) -> None:
        """Serves the service of this full name; `register` is its `add_…Servicer_to_server`."""
        register(_Guarded(name, servicer, self._access), self._server)
        self._names.append(name)

    async def start(self) -> None:
        reflection.enable_server_reflection(self._names, self._server)
        await self.set_serving(True)
        await self._health.set(_LIVE, health_pb2.HealthCheckResponse.SERVING)
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            await server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self, grace_s: float = 0.5) -> None:
        await self._health.enter_graceful_shutdown()
        for server in self._servers:
            await server.stop(grace_s)


def _bind(server: grpc.aio.Server, listen: str, access: Access) -> int:
    try:
        if access.credentials.tls_cert:
            tls = access.credentials.for_server(mutual=access.mutual_tls)
            return server.add_secure_port(listen, tls)
        return server.add_insecure_port(listen)
    except RuntimeError:
        raise invalid(
            f"cannot listen on {listen}: the port is taken or the host is not this machine's",
            "ADDRESS_IN_USE",
        ) from None


def metadata_value(context: Context, key: str) -> str:
    return next((str(v) for k, v in context.invocation_metadata() or () if k == key), "")


async def _abort(context: Context, method: str, error: Exception) -> None:
    if isinstance(error, grpc.aio.BaseError):  # gRPC has ended the call already
        raise error
    if not isinstance(error, RollpoolError):
        log.error("%s failed", method, exc_info=error)
        # The code and the words are gRPC's own for this. The client of 0.1.0 goes by the words.
        error = RollpoolError(
            grpc.StatusCode.UNKNOWN,
            "UNKNOWN",
            f"Unexpected {type(error)}: {error}",
            metadata={UNEXPECTED_EXCEPTION: type(error).__name__},
        )
    status = to_status(error)
    await context.abort(status.code, status.details, status.trailing_metadata)


class _Guarded:
    """A servicer whose handlers run only for admitted callers, and may raise RollpoolError."""

    def __init__(self, service: str, servicer: object, access: Access) -> None:
        self._service, self._servicer, self._access = service, servicer, access

    def _admit(self, method: str, request: object, context: Context) -> None:
        has_tokens = self._access.callers is not None
        authorization = metadata_value(context, "authorization") if has_tokens else ""
        current_caller.set(self._access.admit(self._service, method, authorization))
        # The services of two releases do ignore each other's fields, so that they can be upgraded.
        if isinstance(request, Message) and self._service.startswith("rollpool.v1."):
            check_known_fields(request)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        handler = getattr(self._servicer, name)

        @functools.wraps(handler)
        async def answer(request: Any, context: Any) -> Any:
            try:
                self._admit(name, request, context)
                return await handler(request, context)
            except Exception as error:
                await _abort(context, name, error)

        @functools.wraps(handler)
        async def stream(request: Any, context: Any) -> AsyncIterator[Any]:
            responses = handler(request, context)
            try:
                self._admit(name, request, context)
                async for response in responses:
                    yield response
            except Exception as error:
                await _abort(context, name, error)
            finally:
                await responses.aclose()

        return stream if inspect.isasyncgenfunction(handler) else answer
