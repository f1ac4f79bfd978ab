"""What a caller shows to a server, and whom it trusts. No secret appears in a repr or an error."""

from __future__ import annotations

import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from rollpool.common.errors import invalid


@dataclass(frozen=True, slots=True)
class Credentials:
    token: str = field(default="", repr=False)
    tls_ca: Path | None = None  # signs the other side's certificate
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_server_name: str = ""  # what the other side's certificate must name; empty for its host

    def __post_init__(self) -> None:
        if not (self.token.isascii() and self.token.isprintable()):
            raise invalid("the token must be printable ASCII, on one line")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise invalid("--tls-cert and --tls-key go together")
        if not self.uses_tls:
            return
        # gRPC would take bad files without a word, and then fail every connection.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            name = f"--tls-ca {self.tls_ca}"
            if self.tls_ca:
                context.load_verify_locations(self.tls_ca)
            name = f"--tls-cert {self.tls_cert} with --tls-key {self.tls_key}"
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise invalid(f"cannot use {name}: {error}") from None

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_ca or self.tls_cert)

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*map(_read, (self.tls_ca, self.tls_key, self.tls_cert)))

    def for_server(self, *, mutual: bool) -> grpc.ServerCredentials:
        pair = _read(self.tls_key) or b"", _read(self.tls_cert) or b""
        return grpc.ssl_server_credentials([pair], _read(self.tls_ca) if mutual else None, mutual)


NO_CREDENTIALS = Credentials()


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None
