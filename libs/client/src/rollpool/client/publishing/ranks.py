"""The ranks that shard a model publish it together: all gather, one sends, all learn the outcome.

Collectives run only while the trainer waits in its call. The outcome of the send goes through the
process group's store instead, so that it may take long and arrive while the trainer computes.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import sys
import time
import uuid
from typing import Any

import grpc

from rollpool.common.errors import RollpoolError

_POLL_S = 0.02
# The store may live in the sender's process, so the sender waits this long for the others to read.
_READ_PATIENCE_S = 30.0


def in_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def own_stream() -> contextlib.AbstractContextManager[Any]:
    """Lets another thread read tensors on this thread's GPU, after the work that it has queued."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    stream = torch.cuda.current_stream()

    @contextlib.contextmanager
    def entered() -> Any:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield

    return entered()


class Ranks:
    """Until it has met a sharded tensor, this process is on its own."""

    def __init__(self) -> None:
        self._mesh: Any = None
        self._store: Any = None
        self._key = ""

    @property
    def sends(self) -> bool:
        return self._mesh is None or not any(self._mesh.get_coordinate())

    def meet(self, tensor: Any) -> bool:
        """Whether the tensor is sharded."""
        sharded = sys.modules.get("torch.distributed.tensor")
        if sharded is None or not isinstance(tensor, sharded.DTensor):
            return False
        if self._mesh is None:
            self._mesh = tensor.device_mesh
        return True

    def gather(self, tensor: Any) -> Any:
        if not self.meet(tensor):
            return tensor
        # An offloaded shard goes back to the device that its group's backend works on.
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()

    def agree(self, failure: Exception | None) -> None:
        """Ends the gathering. If any rank has failed, all raise."""
        if self._mesh is not None:
            distributed = sys.modules["torch.distributed"]
            reports = [(uuid.uuid4().hex, failure and for_others(failure))]
            for group in self._mesh.get_all_groups():
                rows: list[Any] = [None] * group.size()
                distributed.all_gather_object(rows, reports, group)
                reports = [report for row in rows for report in row]
            failure = failure or next((error for _, error in reports if error), None)
            if failure is None:
                self._store = distributed.group.WORLD.get_group_store()
                self._key = f"rollpool/{reports[0][0]}"
        if failure:
            raise failure

    async def tell(self, outcome: Any) -> None:
        """The sender gives the others its answer or its error."""
        if not self._key:
            return
        if isinstance(outcome, BaseException):
            outcome = for_others(outcome)
        await asyncio.to_thread(self._store.set, self._key, pickle.dumps(outcome))
        readers, give_up_at = f"{self._key}/readers", time.monotonic() + _READ_PATIENCE_S
        while await asyncio.to_thread(self._store.add, readers, 0) < self._mesh.size() - 1:
            if time.monotonic() > give_up_at:
                return
            await asyncio.sleep(_POLL_S)
        for key in self._key, readers:
            await asyncio.to_thread(self._store.delete_key, key)

    async def hear(self) -> Any:
        while not await asyncio.to_thread(self._store.check, [self._key]):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        outcome = pickle.loads(await asyncio.to_thread(self._store.get, self._key))
        await asyncio.to_thread(self._store.add, f"{self._key}/readers", 1)
        if isinstance(outcome, RollpoolError):
            raise outcome
        return outcome


def for_others(error: BaseException) -> RollpoolError:
    if isinstance(error, RollpoolError):
        return error
    rank = sys.modules["torch.distributed"].get_rank()
    message = f"rank {rank} failed: {error!r}"
    return RollpoolError(grpc.StatusCode.ABORTED, "RANK_FAILED", message)
