"""Logs as text or JSON. Whatever users have written, a record cannot pass for two."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime
from typing import Any


def fields(**values: str | int) -> dict[str, Any]:
    """The `extra` of a record that has these fields. Empty ones are left out."""
    return {"fields": {name: value for name, value in values.items() if value != ""}}


def configure(log_format: str, service: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(service) if log_format == "json" else _Text())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("httpx").setLevel(logging.WARNING)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        pairs = "".join(f" {name}={value!r}" for name, value in _fields(record).items())
        line = f"{self.formatTime(record)} {record.levelname} {record.name} {record.getMessage()}"
        lines = [line + pairs]
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        return "\n    ".join(map(_printable, lines))


class _Json(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "service": self._service,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _fields(record: logging.LogRecord) -> dict[str, str | int]:
    return getattr(record, "fields", {})


def _printable(line: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
