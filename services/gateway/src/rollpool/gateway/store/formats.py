"""What is stored of an endpoint. A field may be added only with a default.

A reply is the answer to one call. It has a turn for each of the call's choices.

    rollpool:gateway:runs           the keys of the runs that have had endpoints
    rollpool:gateway:run:<uid>.<n>  a job's endpoints after n resumes, by when they expire
    rollpool:gateway:endpoint:<id>  a hash, whose id is made from the hash of the endpoint's key:
        spec, run                   an EndpointSpec, and the key of its run
        count, at:<place>           how many replies are saved, and the id of each
        turns:<reply>               its turns, with the tokens that are new in them
        result:<reply>              its rollpool.v1.Result
        unsent                      JSON: when each reply that may not have arrived was last tried,
                                    or 0 if that try has said that it could not write it
        writer:<reply>              that try, until it has said either
        call:<digest>               the Claim of the last call with this body
        running:<reply>             the try that waits for it
        started, turns, size        claims so far, and the turns and bytes that the limits judge
        refusal                     a rollpool.v1.Error
"""

from __future__ import annotations

import hashlib
import secrets

import grpc
import msgspec

from rollpool.common.errors import RollpoolError
from rollpool.gateway.chat.tree import Turn

FORMAT_VERSION = 1

KEY_PREFIX = "rollpool-endpoint-"
RUNS_KEY = "rollpool:gateway:runs"
_KEY_BYTES = 32
_ID_DIGITS = 32


class EndpointSpec(msgspec.Struct, frozen=True):
    owner: str
    settings: bytes  # a rollpool.v1.SampleRequest with its job_uid, resumes and session_id
    fixed_params: list[str]
    outlive_revision: bool
    version: int = FORMAT_VERSION


class Claim(msgspec.Struct, frozen=True):
    """All that makes two tries of a call send one request and give one answer."""

    id: str  # the reply's
    number: int
    created_s: int


class _Versioned(msgspec.Struct):
    version: int


encode = msgspec.msgpack.Encoder().encode
decode_turns = msgspec.msgpack.Decoder(list[Turn]).decode
decode_claim = msgspec.json.Decoder(Claim).decode
decode_unsent = msgspec.json.Decoder(dict[str, float]).decode


def decode_spec(data: bytes) -> EndpointSpec:
    if (version := msgspec.msgpack.decode(data, type=_Versioned).version) > FORMAT_VERSION:
        raise RollpoolError(
            grpc.StatusCode.UNAVAILABLE,
            "GATEWAY_TOO_OLD",
            f"the endpoint is stored in format {version}, and this gateway reads up to "
            f"{FORMAT_VERSION}; upgrade it",
        )
    return msgspec.msgpack.decode(data, type=EndpointSpec)


def new_key() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(_KEY_BYTES)


def endpoint_id(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:_ID_DIGITS]


def reply_of(turn_id: str) -> str:
    return turn_id.rpartition("-")[0]


def record_key(endpoint: str) -> str:
    return f"rollpool:gateway:endpoint:{endpoint}"


def run_key(job_uid: str, resumes: int) -> str:
    return f"rollpool:gateway:run:{job_uid}.{resumes}"
