"""The dispatcher's Redis keys, format 1. A caller's text only ever ends a key.

Under a pool's prefix:

    stream                  pending requests and cancellations (stream.proto)
    lease                   hash: the reader's holder, address, epoch and until_ms
    strikes                 hash: engines that died under each entry
    budget, admitted        hashes: what admission allows, and what it has decided
    staged:<epoch>:<entry>  a large result, while it is written in pieces
    usage:<run>             hash: requests, prompt_bytes, and stored:<minute> for results
    request:<run>:<id>      a RequestRecord, or "c" if only a cancel has come. It has no expiry
                            while the request is pending, and then outlives the result.
    result:<run>:<id>       a serialized Result
    closed:<run>:<rollout>  marks a closed rollout
    marks:<run>             counts this hour's closed rollouts and cancels of unknown ids
    unfinished:<run>        counts the sequences that cancels cut short and nothing has continued

A run is a job between two resumes; see `run_name`. Scripts take the current one from the job's
catalog, so a resume puts everything of the abandoned run out of reach in one step, whatever a
dispatcher's view says.

A request's stream entry has the fields e (its Entry), v and r (its revision's number and name),
c (1 if a cancel overtook it) and w (its job's rewinds). It may also have s (its job's resumes) and
b (the bytes reserved for it), which are otherwise 0.
"""

from __future__ import annotations

from importlib import resources
from typing import NamedTuple

import msgspec

from rollpool.common.limits import MIB
from rollpool.v1.sampling_pb2 import Acceptance

POOLS_KEY = "rollpool:dispatcher:pools"  # every pool that has a lease, so that none is left behind
# Messages on it say that results were saved; see Notice.
SAVED_CHANNEL = "rollpool:dispatcher:saved"
# Messages on it are lists of a run, a request id and a Chunk of that streamed request.
CHUNKS_CHANNEL = "rollpool:dispatcher:chunks"
# By run, the bytes that pending requests may yet add. It is kept only under a maxmemory.
RESERVED_KEY = "rollpool:dispatcher:reserved"

# Redis makes several copies of whatever passes through a script, so a result that is larger than
# this is written and read in pieces.
PIECE_BYTES = 2 * MIB
# The outcomes that are saved after their job has ended stay only until its watchers have had them.
ENDED_JOB_TTL_MS = 10_000


def script(name: str, *helpers: str) -> str:
    """A script, with the source of the Lua functions that it calls put after its line of flags."""
    flags, _, body = _source(name).partition("\n")
    return "\n".join([flags, *helpers, body])


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.lua").read_text()


RUNS_LUA = _source("runs")


def run_name(job_uid: str, resumes: int) -> str:
    return f"{job_uid}.{resumes}" if resumes else job_uid


class JobRef(NamedTuple):
    pool_id: str
    uid: str
    resumes: int = 0  # as a view says, so its catalog may have more

    @property
    def run(self) -> str:
        return run_name(self.uid, self.resumes)


class Notice(NamedTuple):
    origin: str  # the reader's dispatcher, which has told its own callers
    pool_id: str
    # Job uids and request ids. None when a reader starts, since Redis may have lost anything.
    requests: list[tuple[str, str]] | None


class RequestRecord(msgspec.Struct, gc=False):
    """What was chosen for a request: `<fingerprint>:<seed>:<deadline_ms>:<number>:<revision>`."""

    fingerprint: str
    seed: int
    deadline_ms: int
    revision_number: int
    revision: str
    resumes: int  # of the run that it is stored under

    @staticmethod
    def head(fingerprint: str, seed: int, deadline_ms: int) -> str:
        """The start of a record, which the accept script completes."""
        return f"{fingerprint}:{seed}:{deadline_ms}:"

    @staticmethod
    def parse(data: bytes, resumes: int) -> RequestRecord:
        fingerprint, seed, deadline_ms, number, revision = data.decode().split(":", 4)
        return RequestRecord(
            fingerprint, int(seed), int(deadline_ms), int(number), revision, resumes
        )

    def acceptance(self, request_id: str) -> Acceptance:
        acceptance = Acceptance(
            request_id=request_id,
            revision=self.revision,
            revision_number=self.revision_number,
            seed=self.seed,
            resumes=self.resumes,
        )
        time = acceptance.deadline_time
        time.seconds, time.nanos = self.deadline_ms // 1000, self.deadline_ms % 1000 * 1_000_000
        return acceptance
