"""Programs that tests need, from conda-forge, kept in the user's cache."""

import asyncio
import fcntl
import os
from pathlib import Path

import rattler

CACHE = (
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollpool-tests" / "conda"
)


def program(name, package=None):
    """The path of `name`, which the package of the same name, or `package`, provides."""
    package = package or name
    prefix = CACHE / "".join(c if c.isalnum() else "-" for c in package)
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            asyncio.run(_install(package, prefix))
            (prefix / "installed").touch()
    return prefix / "bin" / name


async def _install(package, prefix):
    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=virtual)
    await rattler.install(records, target_prefix=prefix, show_progress=False)
