"""The open uploads: few for each job, none for long, and never the last of the disk.

An upload's file is named after its job's uid, so no job can reach another's. Every method blocks.
"""

import errno
import hashlib
import math
import shutil
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rollpool.common.errors import RollpoolError, not_found
from rollpool.common.limits import GIB
from rollpool.pool_manager.weights.base_model import Layout
from rollpool.pool_manager.weights.spool import Spool, UploadBounds

# A trainer has one at a time. The rest is for those that crashed trainers have left.
MAX_UPLOADS_PER_JOB = 4
MAX_IDLE_S = 3600.0
# Uploads leave this much of the disk to everything else, or this share of a small one.
RESERVE_BYTES = GIB
RESERVE_SHARE = 0.02
# With this much slack a small mistake reaches the checks, whose refusals name it better.
SPARE_TENSORS = 4096
SPARE_VALUES = 1 << 24


class Uploads:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._writers: dict[Path, Spool] = {}

    def begin(self, job_uid: str, upload_id: str, base_digest: str) -> Spool:
        with suppress(RollpoolError):
            return self.open(job_uid, upload_id)
        self._root.mkdir(exist_ok=True)
        with self._lock:
            written = self._written_at(f"{job_uid}-*")
            for path in sorted(written, key=written.__getitem__)[: 1 - MAX_UPLOADS_PER_JOB]:
                self._drop(path)
            return Spool.create(self._path(job_uid, upload_id), base_digest)

    def open(self, job_uid: str, upload_id: str, *, writing: bool = False) -> Spool:
        """Ends the stream that is writing it, which may not know yet that its caller has gone."""
        path = self._path(job_uid, upload_id)
        with self._lock:
            self._end_writer(path)
            try:
                spool = Spool(path)
            except FileNotFoundError:
                raise not_found(
                    "UPLOAD_NOT_FOUND",
                    f"This pool-manager has no upload {upload_id!r} of the job; begin it again",
                ) from None
            if writing:
                self._writers[path] = spool
            return spool

    def has(self, job_uid: str, upload_id: str) -> bool:
        return self._path(job_uid, upload_id).exists()

    def stop_writing(self, job_uid: str, upload_id: str, spool: Spool) -> None:
        spool.close()
        with self._lock:
            if self._writers.get(path := self._path(job_uid, upload_id)) is spool:
                del self._writers[path]

    def drop(self, job_uid: str, upload_id: str) -> None:
        with self._lock:
            self._drop(self._path(job_uid, upload_id))

    def clear(self, ended_job_uids: Collection[str]) -> None:
        for path, written_at in self._written_at("*").items():
            if path.name.partition("-")[0] in ended_job_uids or (
                time.time() - written_at > MAX_IDLE_S
            ):
                with self._lock:
                    self._drop(path)

    def check_disk(self) -> None:
        disk = shutil.disk_usage(self._root)
        if disk.free < min(RESERVE_BYTES, RESERVE_SHARE * disk.total):
            raise OSError(errno.ENOSPC, f"Only {disk.free} bytes are free")

    def _path(self, job_uid: str, upload_id: str) -> Path:
        return self._root / f"{job_uid}-{hashlib.sha256(upload_id.encode()).hexdigest()[:32]}"

    def _written_at(self, pattern: str) -> dict[Path, float]:
        found = {}
        for path in self._root.glob(pattern):
            with suppress(FileNotFoundError):  # it ended meanwhile
                found[path] = path.stat().st_mtime
        return found

    def _drop(self, path: Path) -> None:
        self._end_writer(path)
        path.unlink(missing_ok=True)

    def _end_writer(self, path: Path) -> None:
        if writer := self._writers.pop(path, None):
            writer.close()


def room_for(layout: Layout, *, adapter: bool, max_lora_rank: int) -> UploadBounds:
    shapes = [each.shape for each in layout.tensors.values()]
    sizes = [math.prod(shape) for shape in shapes]
    # Fused experts may come one by one, and an adapter has two tensors for each matrix.
    tensors = 2 * sum(2 * shape[0] if len(shape) == 3 else 1 for shape in shapes)
    # A tied head may be spelt out, and an adapter may repeat the embedding and the head.
    values = 2 * max(sizes, default=0)
    if adapter:
        edges = (math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)
        values += 2 * max_lora_rank * sum(edges)
    else:
        values += sum(sizes)
    return UploadBounds(tensors + SPARE_TENSORS, values + SPARE_VALUES)
