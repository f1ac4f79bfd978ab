"""Reads the addresses that a service's flags give."""

from __future__ import annotations

from rollpool.common.errors import invalid


def split_address(what: str, address: str) -> tuple[str, int]:
    """The host and the port. `what` names the address in a refusal."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise invalid(f"{what} must be HOST:PORT, not {address!r}")
    return host, int(port)


def pool_manager_targets(text: str) -> list[str]:
    """The items of --pool-manager, each of which may be any target that gRPC takes."""
    if not (targets := [each.strip() for each in text.split(",") if each.strip()]):
        raise invalid("--pool-manager is empty")
    return targets
