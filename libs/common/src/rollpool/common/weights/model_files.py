"""Copies a pool's base model from the pool-manager: all of it, or its config and its tokenizer."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from rollpool.common.errors import RollpoolError, from_rpc
from rollpool.internal.v1 import weights_pb2 as api

if TYPE_CHECKING:
    from rollpool.internal.v1.weights_pb2_grpc import WeightsServiceAsyncStub

# The pool-manager may first have to fetch a tokenizer from the Hub.
LIST_TIMEOUT_S = 120.0
# After these the same call may work.
PASSING_CODES = (
    *(grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED),
    *(grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN),  # a stream that breaks may end so
)


async def list_model(
    stub: WeightsServiceAsyncStub, pool_id: str, *, without_weights: bool = False
) -> api.ListModelFilesResponse:
    request = api.ListModelFilesRequest(pool_id=pool_id, without_weights=without_weights)
    try:
        return await stub.ListModelFiles(request, timeout=LIST_TIMEOUT_S)
    except grpc.RpcError as error:
        raise from_rpc(error) from None


async def fetch_model(
    stub: WeightsServiceAsyncStub, pool_id: str, listed: api.ListModelFilesResponse, folder: Path
) -> None:
    """Writes the files into `folder`, which is for this listing's stamp alone.

    After a RollpoolError with one of PASSING_CODES, the same call goes on from where it broke.
    """
    for file in listed.files:
        path = folder / file.name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise _damaged(f"{file.name!r} is not a file of the model's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as copy:
            if copy.tell() < file.size_bytes:
                request = api.ReadModelFileRequest(pool_id=pool_id, file=file, offset=copy.tell())
                call = stub.ReadModelFile(request)
                try:
                    async for block in call:
                        await asyncio.to_thread(copy.write, block.data)
                except grpc.RpcError as error:
                    raise from_rpc(error) from None
                finally:
                    call.cancel()
            if copy.tell() != file.size_bytes:
                raise _damaged(f"{file.name} has {copy.tell()} bytes, not {file.size_bytes}")


def _damaged(fault: str) -> RollpoolError:
    message = f"The base model could not be copied: {fault}"
    return RollpoolError(grpc.StatusCode.DATA_LOSS, "BASE_MODEL_UNREADABLE", message)
