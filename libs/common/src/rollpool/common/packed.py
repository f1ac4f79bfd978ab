"""Moves token ids and logprobs between messages and bytes without making a Python number each."""

from __future__ import annotations

from rollpool.internal.v1.packed_pb2 import Packed
from rollpool.v1.sampling_pb2 import Chunk, SampleRequest, Sequence

TOKEN_DTYPE = "<u4"
LOGPROB_DTYPE = "<f4"
TOKEN_BYTES = 4


def unpack(message: SampleRequest | Sequence | Chunk) -> Packed:
    """The message's token ids (of a request, its prompt) and logprobs, as bytes."""
    return Packed.FromString(message.SerializeToString())


def append(
    message: SampleRequest | Sequence | Chunk, token_ids: bytes, logprobs: bytes = b""
) -> None:
    """Adds token ids (to a request, prompt ids) and logprobs, given as bytes."""
    message.MergeFromString(Packed(token_ids=token_ids, logprobs=logprobs).SerializeToString())
