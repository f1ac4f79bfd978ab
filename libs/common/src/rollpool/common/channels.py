"""Opens gRPC channels that carry big results, stay alive when quiet and reconnect quickly."""

from __future__ import annotations

import grpc

KEEPALIVE_MS = 10_000

TRANSPORT_OPTIONS = (
    # The 4 MiB default is only 16 sequences of 32k tokens. Our own limits refuse with a reason.
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", 2 * KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", 2 * KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
)

_CHANNEL_OPTIONS = (
    *TRANSPORT_OPTIONS,
    # The default backoff grows to two minutes, long after a restarted service is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # A proxy that is set for downloads is no way to reach our own services.
    ("grpc.enable_http_proxy", 0),
)


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
