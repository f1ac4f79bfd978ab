"""What a job tells about its revisions and its requests, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from rollpool.v1 import resources_pb2, sampling_pb2


@dataclass(frozen=True, slots=True)
class Revision:
    """Immutable weights of a job. `number` rises with each publish, and is 0 for "base"."""

    name: str
    number: int
    digest: str
    size_bytes: int
    keep: bool
    # How it travelled, which is no part of what it is.
    sent_bytes: int = field(default=0, compare=False)  # 0 if the pool-manager read a folder
    difference_bytes: int = field(default=0, compare=False)  # for each node; 0 if it goes whole
    copy_s: float = field(default=0.0, compare=False)  # known only to the call that published it
    send_s: float = field(default=0.0, compare=False)
    store_s: float = field(default=0.0, compare=False)
    # The numbers below its own that rewinds and resumes had skipped when it was published.
    skipped_numbers: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class RequestStatus:
    """How far a request is, and what it waits for. It is "unsent" until a dispatcher has it."""

    state: Literal["unsent", "waiting", "running", "done"]
    wait_reason: str = ""  # a stable name, such as "capacity"
    wait_detail: str = ""  # the same as a sentence
    running_sequences: int = 0
    finished_sequences: int = 0
    generated_tokens: int = 0

    def __str__(self) -> str:
        text: str = self.state
        if self.state == "running":
            text += (
                f" ({self.running_sequences} sequences on replicas, {self.finished_sequences} "
                f"finished, {self.generated_tokens} tokens so far)"
            )
        return f"{text}: {self.wait_detail}" if self.wait_detail else text


_STATES: dict[int, Literal["running", "done"]] = {
    sampling_pb2.REQUEST_STATE_RUNNING: "running",
    sampling_pb2.REQUEST_STATE_DONE: "done",
}


def read_revision(message: resources_pb2.Revision) -> Revision:
    return Revision(
        message.name,
        message.number,
        message.digest,
        message.size_bytes,
        message.keep,
        message.sent_bytes,
        message.difference_bytes,
        send_s=message.send_s,
        store_s=message.store_s,
        skipped_numbers=message.skipped_numbers,
    )


def read_status(message: sampling_pb2.GetRequestResponse) -> RequestStatus:
    return RequestStatus(
        _STATES.get(message.state, "waiting"),
        message.wait_reason,
        message.wait_detail,
        message.running_sequences,
        message.finished_sequences,
        message.generated_tokens,
    )
