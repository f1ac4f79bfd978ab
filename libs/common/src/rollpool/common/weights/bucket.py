"""Objects under a prefix of an S3 bucket. Its address and keys come from the AWS_* variables."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from rollpool.common.errors import invalid
from rollpool.common.weights.stored import BUCKET_SCHEME

# S3 takes 10,000 parts, of at least 5 MiB each.
MIN_PART_BYTES = 8 << 20
MAX_PARTS = 9000
PARTS_AT_ONCE = 4
READ_BLOCK_BYTES = 1 << 20


class Listed(NamedTuple):
    size_bytes: int
    written_at: float


class ObjectBucket:
    """Every method blocks. One that fails raises FileNotFoundError, or else ConnectionError."""

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        name, _, prefix = self.location.removeprefix(BUCKET_SCHEME).partition("/")
        if not url.startswith(BUCKET_SCHEME) or not name or url == BUCKET_SCHEME:
            raise invalid(f"{url!r} is not of the form s3://BUCKET/PREFIX")
        try:
            self._store = S3Store(
                name,
                prefix=prefix or None,
                # A large object takes as long as it takes, so only silence ends a transfer. Plain
                # HTTP is used only for an endpoint that is given as such.
                client_options={"timeout": "24h", "read_timeout": "60s", "allow_http": True},
                # Callers wait and try again themselves, and can say what they wait for.
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError) as error:
            raise invalid(f"{url} cannot be used: {_cause(error)}") from None

    def read(self, key: str, offset: int = 0) -> Iterator[bytes]:
        with self._failures(key):
            if not offset:
                answer = obstore.get(self._store, key)
            elif offset < self.describe(key).size_bytes:
                answer = obstore.get(self._store, key, options={"range": {"offset": offset}})
            else:  # S3 refuses a range that is empty
                return
            yield from map(bytes, answer.stream(READ_BLOCK_BYTES))

    def write(self, key: str, blocks: Iterable[bytes], size_bytes: int) -> None:
        """The object appears whole or not at all."""
        part_bytes = max(MIN_PART_BYTES, size_bytes // MAX_PARTS)
        put = functools.partial(obstore.put, chunk_size=part_bytes, max_concurrency=PARTS_AT_ONCE)
        with self._failures(key):
            put(self._store, key, iter(blocks) if size_bytes > part_bytes else b"".join(blocks))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._failures(key):
            obstore.delete(self._store, key)

    def describe(self, key: str) -> Listed:
        with self._failures(key):
            found = obstore.head(self._store, key)
        return Listed(found["size"], found["last_modified"].timestamp())

    def list(self, prefix: str) -> set[str]:
        """All that lies under `prefix`, by the rest of its key."""
        with self._failures(prefix):
            found = obstore.list(self._store, prefix).collect()
        return {each["path"].removeprefix(f"{prefix}/") for each in found}

    @contextmanager
    def _failures(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            missing = "its bucket" if "NoSuchBucket" in str(error) else key
            raise FileNotFoundError(f"{self.location}: {missing} does not exist") from error
        except (BaseError, OSError) as error:
            raise ConnectionError(f"{self.location}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """obstore follows its message with a dump of the error's structure."""
    return " ".join(str(error).partition("Debug source:")[0].split())
