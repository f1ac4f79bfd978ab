"""The dispatcher's Redis keys, format 1. A caller's text only ever ends a key.

Under a pool's prefix:

    stream                  pending requests and cancellations (stream.proto)
    lease                   hash: the reader's holder, address, epoch and until_ms
    strikes                 hash: engines that died under each entry
    budget, admitted        hashes: what admission allows, and what it has decided
    usage:<job>             hash: requests, prompt_bytes, and stored:<minute> for results
    request:<job>:<id>      a request's Record, or "c" if only a cancel has come. It has no expiry
                            while the request is pending, and then outlives the result.
    result:<job>:<id>       a serialized Result
    closed:<job>:<rollout>  marks a closed rollout
    marks:<job>             counts this hour's closed rollouts and cancels of unknown ids
"""

from __future__ import annotations

from importlib import resources
from typing import NamedTuple

import msgspec

from rollpool.v1.sampling_pb2 import Acceptance

POOLS_KEY = "rollpool:dispatcher:pools"  # every pool that has a lease, so that none is left behind
# Messages on it say that results were saved; see Notice.
SAVED_CHANNEL = "rollpool:dispatcher:saved"
# Messages on it are lists of a job uid, a request id and a Chunk of that streamed request.
CHUNKS_CHANNEL = "rollpool:dispatcher:chunks"


def script(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.lua").read_text()


class JobRef(NamedTuple):
    pool_id: str
    uid: str


class Notice(NamedTuple):
    origin: str  # the reader's dispatcher, which has told its own callers
    pool_id: str
    # Job uids and request ids. None when a reader starts, since Redis may have lost anything.
    requests: list[tuple[str, str]] | None


class Record(msgspec.Struct, gc=False):
    """What was chosen for a request: `<fingerprint>:<seed>:<deadline_ms>:<number>:<revision>`."""

    fingerprint: str
    seed: int
    deadline_ms: int
    revision_number: int
    revision: str

    @staticmethod
    def head(fingerprint: str, seed: int, deadline_ms: int) -> str:
        """The start of a record, which the accept script completes."""
        return f"{fingerprint}:{seed}:{deadline_ms}:"

    @staticmethod
    def parse(data: bytes) -> Record:
        fingerprint, seed, deadline_ms, number, revision = data.decode().split(":", 4)
        return Record(fingerprint, int(seed), int(deadline_ms), int(number), revision)

    def acceptance(self, request_id: str) -> Acceptance:
        acceptance = Acceptance(
            request_id=request_id,
            revision=self.revision,
            revision_number=self.revision_number,
            seed=self.seed,
        )
        time = acceptance.deadline_time
        time.seconds, time.nanos = self.deadline_ms // 1000, self.deadline_ms % 1000 * 1_000_000
        return acceptance
