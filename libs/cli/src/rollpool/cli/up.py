"""`rollpool up`: keeps Redis and the services running until it is interrupted."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from rollpool.agent.command import engine_flags
from rollpool.cli.child import Child
from rollpool.cli.local_stack import ANY_PORT, StackSettings, run_stack
from rollpool.common.access import Access
from rollpool.common.errors import RollpoolError, invalid
from rollpool.common.retries import RestartDelays
from rollpool.common.service import access_flags, flag, log_format_flag
from rollpool.gateway.extra import missing_extra

_ACCESS_FLAGS = (
    "token",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "tls_server_name",
    "tokens_file",
    "mutual_tls",
    "insecure",
)
_POLL_S = 0.2


@dataclass
class _Restarts:
    child: Child
    started_at: float
    delays: RestartDelays = field(default_factory=RestartDelays)
    due_at: float | None = None

    def check(self, now: float) -> None:
        self.child.rotate_log()
        if self.child.alive:
            return
        if self.due_at is None:
            delay_s = self.delays.delay_s(now - self.started_at)
            click.echo(
                f"{self.child.name} ended with status {self.child.wait()}; restarting it in "
                f"{delay_s:g} s (see {self.child.log})",
                err=True,
            )
            self.due_at = now + delay_s
        elif now >= self.due_at:
            self.child.start()
            self.started_at, self.due_at = now, None


@click.command("up")
@flag(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keeps Redis's data, the weights and the logs. By default ~/.local/share/rollpool/up.",
)
@flag("--redis-url", metavar="URL", help="Use this Redis and start none.")
@flag(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Models and limits, in YAML or JSON.",
)
@flag(
    "--weights-dir",
    type=click.Path(file_okay=False),
    metavar="DIR|s3://BUCKET/PREFIX",
    help="The store of published weights, if not in --data-dir.",
)
@flag(
    "--listen",
    default="127.0.0.1:7400",
    metavar="HOST:PORT",
    help="The pool-manager's address. Port 0 takes a free one.",
)
@flag(
    "--dispatcher-listen",
    default="127.0.0.1:7401",
    metavar="HOST:PORT",
    help="The dispatcher's address. Port 0 takes a free one.",
)
@flag(
    "--gateway-listen",
    metavar="HOST:PORT",
    help="The gateway's address. By default a free port on loopback.",
)
@flag(
    "--allow-path",
    "allow_paths",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Published folders and model folders must lie under one of these. Repeatable, and "
    "required off loopback.",
)
@flag(
    "--metrics-listen",
    metavar="HOST:PORT",
    help="Serve the pool-manager's metrics here, and the other services' on the next three ports.",
)
@log_format_flag()
@engine_flags
@access_flags
def command(
    data_dir: Path | None, access: Access, gateway_listen: str | None, **flags: Any
) -> None:
    """Run Redis and the services on this machine until interrupted."""
    if data_dir is None:
        shared = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
        data_dir = Path(shared) / "rollpool" / "up"
    if missing := missing_extra():
        if gateway_listen:
            raise invalid(f"--gateway-listen cannot be used: {missing}")
    else:
        flags["gateway_listen"] = gateway_listen or ANY_PORT
    settings = StackSettings(data_dir.absolute(), _environment(access), **flags)
    with contextlib.suppress(KeyboardInterrupt), run_stack(settings) as stack:
        click.echo(f"pool-manager listening on {stack.pool_manager}")
        click.echo(f"dispatcher listening on {stack.dispatcher}")
        if stack.gateway:
            click.echo(f"gateway listening on {stack.gateway}")
        click.echo(f"Rollpool is up, with its logs in {stack.logs}. Ctrl-C stops it.")
        watched = [_Restarts(child, time.monotonic()) for child in stack.children]
        while True:
            time.sleep(_POLL_S)
            for each in watched:
                each.check(time.monotonic())


def _environment(access: Access) -> dict[str, str]:
    """Passes the access flags on out of sight of `ps`, if the services can work with them."""
    credentials = access.credentials
    if credentials.tls_ca and not credentials.tls_cert:
        raise invalid("with --tls-ca the services call each other over TLS, which needs --tls-cert")
    try:
        access.admit("rollpool.internal.v1.ControlService", "", f"Bearer {credentials.token}")
    except RollpoolError:
        raise invalid("--token must be one of --tokens-file that has the service role") from None
    given = click.get_current_context().params
    passed = {f"ROLLPOOL_{name.upper()}": str(given[name]) for name in _ACCESS_FLAGS if given[name]}
    return {**os.environ, **passed}
