"""What a process needs of the machine that it runs on."""

from __future__ import annotations

import os
import resource
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    """Rollpool's folder among the user's caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "rollpool"


def allow_open_files(wanted: int) -> None:
    """Raises the limit on open files to `wanted`, or as near to it as is allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        wanted = min(hard, wanted)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
