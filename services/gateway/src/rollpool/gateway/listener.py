"""The gateway's HTTP port, and the URL at which agents reach it."""

from __future__ import annotations

import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rollpool.common.access import Access
from rollpool.common.addresses import split_address
from rollpool.common.errors import invalid
from rollpool.common.host import allow_open_files

log = logging.getLogger(__name__)

_BACKLOG = 4096
# Each call holds a connection, so this must be above any --max-calls that one process can serve.
_OPEN_FILES = 2**20
# Running turns get this long to finish when the gateway stops. An SDK does not retry a stream.
_DRAIN_S = 10.0


class Listener:
    """Binds when it is made, so that `address` is known before anything is served."""

    def __init__(self, listen: str, access: Access, cert: Path | None, key: Path | None) -> None:
        self.host, port = split_address("--listen", listen)
        access.check_listen(self.host)
        self._tls = _tls(access, cert, key)
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            where = self.host.strip("[]"), port
            self._socket = socket.create_server(where, family=family, backlog=_BACKLOG)
        except (OSError, TypeError) as error:
            raise invalid(f"cannot listen on {listen}: {error}", "ADDRESS_IN_USE") from None
        host = socket.gethostname() if self.host in ("0.0.0.0", "[::]") else self.host
        self.address = f"{host}:{self._socket.getsockname()[1]}"

    def url(self, advertise: str | None) -> str:
        """Without the "/v1" that OpenAI's base URL has and Anthropic's has not."""
        url = advertise or self.address
        if "://" not in url:
            url = f"{'https' if self._tls else 'http'}://{url}"
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
            if parts.scheme in ("http", "https") and plain:
                return url.rstrip("/").removesuffix("/v1")
        raise invalid(f"--advertise must be HOST:PORT or an http(s) URL, not {advertise!r}")

    @contextlib.asynccontextmanager
    async def serving(self, app: web.Application) -> AsyncIterator[None]:
        allow_open_files(_OPEN_FILES)
        log.addFilter(_is_ours)
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=log,
            handler_cancellation=True,
            shutdown_timeout=_DRAIN_S / 2,
        )
        await runner.setup()
        try:
            await web.SockSite(
                runner, self._socket, ssl_context=self._tls, backlog=_BACKLOG
            ).start()
            yield
        finally:
            await runner.cleanup()  # it waits for its timeout twice


def _is_ours(record: logging.LogRecord) -> bool:
    """aiohttp's account of a malformed request quotes its lines, which may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _tls(access: Access, cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if bool(cert) != bool(key):
        raise invalid("--http-tls-cert and --http-tls-key go together")
    own = access.credentials
    if not (cert := cert or own.tls_cert):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key or own.tls_key, password="")
    except OSError as error:
        raise invalid(f"cannot use --http-tls-cert {cert} with its key: {error}") from None
    if access.mutual_tls:
        # An agent has a key and no certificate. Any other caller must show one.
        context.load_verify_locations(own.tls_ca)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context
