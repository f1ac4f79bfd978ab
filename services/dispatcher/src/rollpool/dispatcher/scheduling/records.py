"""The state that scheduling reads, and that the core keeps up to date."""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import msgspec

from rollpool.common.packed import TOKEN_BYTES
from rollpool.dispatcher.scheduling.breaker import Breaker
from rollpool.dispatcher.scheduling.buckets import Bucket
from rollpool.dispatcher.scheduling.lengths.group import GroupLengths
from rollpool.dispatcher.scheduling.target import Target
from rollpool.dispatcher.scheduling.window import Window

LATEST = -1  # a lane's revision number when its requests follow the latest weights


class Revision(NamedTuple):
    number: int
    name: str
    digest: str
    path: str


@dataclass(slots=True, eq=False)
class Job:
    uid: str
    # Empty while the view does not list the job: another dispatcher's view may be newer than ours.
    revisions: dict[int, Revision] = field(default_factory=dict)
    latest: Revision | None = None
    last_number: int = -1
    rewinds: int = 0
    resumes: int = 0
    run: int = 0  # the most resumes that the view or any request has told of
    requests: dict[str, Request] = field(default_factory=dict)  # by id, until saved
    rollouts: dict[str, set[Request]] = field(default_factory=dict)
    followers: set[Request] = field(default_factory=set)  # those with follow_latest
    lanes: dict[LaneKey, Lane] = field(default_factory=dict)
    breakers: dict[str, Breaker] = field(default_factory=dict)  # by replica id, until a success
    killers: int = 0  # requests failed for killing engines, since its last success or publish
    charged_tokens: float = 0.0
    running: int = 0
    sends: int = 0
    normal_streak: int = 0  # sequences sent since its last background one
    # Learned from its conversations:
    later_turns: int = 0  # those that were not a conversation's first
    log_pause: float = 0.0  # the mean logarithm of the seconds before such a turn
    turn_tokens: float = 0.0  # what such a turn adds

    def resting(self, now_s: float) -> list[str]:
        """The replicas that it keeps away from for now."""
        return [id for id, breaker in self.breakers.items() if breaker.rests_until_s > now_s]


class Standing(IntEnum):
    """What a request is to the conversations that have room kept for them."""

    RESIDENT = 0  # a turn of one of them
    OUTSIDE = 1  # a turn of a conversation that has yet to be given room
    SINGLE = 2  # not known to be a turn of any


class LaneKey(NamedTuple):
    revision_number: int
    background: bool
    isolated: bool
    standing: Standing
    partition: str
    prefill: tuple[Bucket, ...]
    decode: tuple[Bucket, ...]
    rollout_id: str = ""
    batch: int | None = None

    @property
    def source(self) -> tuple[str, bool]:
        """Batch numbers are compared only within one source, and a job's sources take turns."""
        return self.rollout_id, self.batch is None


@dataclass(slots=True, eq=False)
class Lane:
    """Waiting requests of one job that can all go to the same replicas. order.py changes it."""

    job: Job
    key: LaneKey
    moved_s: float  # when it last sent a sequence, or was made
    requests: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    turn: int = 0  # its job's count of sends when its source last had one, or began to wait
    unsent: int = 0
    wait_reason: str = "turn"
    passed_over_s: float | None = None  # since when others have gone ahead out of turn
    full_as_of: object = None  # how things stood when it last found no room
    window: Window[Request] | None = None  # while its oldest requests go in an order of their own

    @property
    def wants_room(self) -> bool:
        return self.wait_reason in ("capacity", "in_flight_limit", "pending_prefill", "residency")

    @property
    def revision(self) -> Revision | None:
        """None until the view lists it."""
        number = self.key.revision_number
        return self.job.latest if number == LATEST else self.job.revisions.get(number)

    @property
    def first(self) -> Request:
        return next(iter(self.requests))


class Request(msgspec.Struct, eq=False):
    entry_id: str
    order: int  # its place in the stream
    job: Job
    request_id: str
    prompt: bytes
    rest: bytes  # the SampleRequest without its prompt
    revision: str
    revision_number: int
    last_number: int  # the newest revision that it has been sent to
    rewinds: int  # its job's, when it was accepted
    resumes: int  # the same
    seed: int
    n: int
    max_tokens: int | None
    affordable_tokens: int
    accepted_s: float
    deadline_s: float
    background: bool
    follow_latest: bool
    continuable: bool
    scores_prompt: bool
    streamed: bool
    session: str
    partition: str
    rollout_id: str
    lengths: GroupLengths
    batch: int | None = None  # the trainer's batch that it is for
    # Made when the request first reaches a replica, so that a backlog costs nothing per sequence.
    sequences: list[Sequence] | None = None
    unsent: deque[Sequence] | None = None
    running_on: dict[Target, int] | None = None  # its attempts on each replica that has any
    lane: Lane | None = None  # set exactly while it has unsent sequences
    conversation: Conversation | None = None  # set while it is that conversation's turn
    sent_s: float = 0.0  # when this reader first sent a sequence of it
    finished: int = 0
    running: int = 0
    strikes: int = 0  # engines that died under it since it last made headway
    struck_under: int = 0  # the load_id of the last of them
    prompt_logprobs: bytes = b""
    cancelled: bool = False
    ended: bool = False  # its outcome is decided, though perhaps not yet saved

    @property
    def label(self) -> str:
        """Its name to agents. Redis may give an entry id again after it has lost data."""
        return f"{self.entry_id}/{self.job.uid}/{self.request_id}"

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES

    @property
    def unsent_count(self) -> int:
        return self.n if self.unsent is None else len(self.unsent)

    def is_needed_before(self, other: Request) -> bool:
        if self.batch is None or other.batch is None:
            return False
        same = self.job is other.job and self.rollout_id == other.rollout_id
        return same and self.batch < other.batch

    def unfold(self) -> tuple[list[Sequence], deque[Sequence]]:
        """Its sequences, and those of them that wait to be sent."""
        if self.sequences is None or self.unsent is None:
            self.sequences = [Sequence(self, index) for index in range(self.n)]
            self.unsent = deque(self.sequences)
        return self.sequences, self.unsent


class Piece(msgspec.Struct, gc=False):
    """Tokens from one report, kept as the agent sent them."""

    data: bytes  # a serialized Sequence; protobuf merges such strings when they are joined
    end: int  # the sequence's length after them


class Sequence(msgspec.Struct, eq=False):
    request: Request
    index: int
    # core/tokens.py alone changes these three. Every token is under a span.
    made: int = 0
    pieces: list[Piece] = []
    spans: list[tuple[str, int]] = []  # each revision and where it ends
    attempt: Attempt | None = None  # the one at work
    kept: Attempt | None = None  # the last one, whose output its agent holds for a new reader
    finished: bool = False
    failures: int = 0
    failed_on: str = ""  # the replica that last failed it or froze, which the next attempt avoids
    bound_for: Replica | None = None  # where it is being moved to

    @property
    def left_tokens(self) -> float:
        """How many more it is expected to make."""
        return max(1.0, self.request.lengths.expected_tokens(self.index) - self.made)


class Attempt(msgspec.Struct, eq=False):
    id: int
    sequence: Sequence
    replica: Replica
    load_id: int  # its agent refuses it under any other
    revision: Revision
    start: int  # the tokens that the sequence had before it
    kv_tokens: int
    kv_growth: int = 0  # set aside beyond `kv_tokens`, and used up as it grows
    cached_tokens: int = 0  # of its input, by our estimate
    prefill_tokens: int = 0  # counted against the replica until its first token
    decode_leg: Attempt | None = None  # reserved, and sent once this one has prefilled
    kv_source: Replica | None = None  # holds its KV until its first token
    stopping: bool = False
    alone: bool = False  # it has the replica to itself, so a death there is its doing
    sent_s: float = 0.0
    prefill_ahead: int = 0  # what its replica had to prefill when it was sent; 0 if not timed
    first_token_s: float = 0.0


@dataclass(slots=True, eq=False)
class Conversation:
    """Turns on a growing prompt, one at a time. conversations.py and residency.py change it."""

    job: Job
    session: str  # empty if it is known only by its prompts
    rollout_id: str
    tokens: int = 0  # its length when its last turn began or ended
    shared_tokens: int = 0  # the start of its first prompt, which its home had cached for others
    turn: Request | None = None  # None during a pause
    turns: int = 0
    background: bool = False  # as its last turn was
    batch: int | None = None  # the same
    paused_s: float = 0.0
    mark: tuple[int, bytes] | None = None  # how its last prompt ended, if it has no session
    group: list[Conversation] | None = None  # those that began with it, on the same prompt
    pulled: bool = False  # it went to the front of its lane for its group's sake
    home: Replica | None = None  # where its last turn ran
    admitted_s: float | None = None  # None while its turns must wait for room
    kv_paused: int = 0  # its parts of its home's sums
    kv_promised: int = 0


@dataclass(eq=False)
class Replica(Target):
    agent: str = ""
    reason: str = ""
    load_id: int = 0
    load_read_s: float | None = None
    load_errors: dict[str, tuple[str, float]] = field(default_factory=dict)  # and until when
    load_pauses_s: dict[str, float] = field(default_factory=dict)  # the last for each digest
    preempted: int = 0  # sequences that its engine has just reported as pushed out
    # The most of ours that it had in this period and the last: its engine's counts may be that old.
    peak_in_flight: int = 0
    earlier_peak: int = 0
    peak_since_s: float = 0.0

    attempts: dict[int, Attempt] = field(default_factory=dict)
    residents: dict[Conversation, None] = field(default_factory=dict)

    # The weights that it may be given work for, by digest, with their paths. In a full pool one.
    wanted: dict[str, str] = field(default_factory=dict)
    prepared: frozenset[str] | None = None  # what its node has fetched; None if that is not known
    told: dict[str, str] | None = None  # what its agent was last told
    switch_began_s: float | None = None
    settled_until_s: float = 0.0  # it is not taken from a revision with work before this
    told_s: float = 0.0  # when its agent was last told
    lull_until_s: float = 0.0  # the same while it is idle
    taken: bool = False  # its last switch took it from other work for background work
    seen_latest: int = -1  # the newest revision that it has been offered ahead of need

    held_for: Lane | None = None  # no other lane may fill it
    rests_until_s: float = 0.0  # after a refusal or a loss, until its report can be here
    silent_s: float = 0.0  # for how long it has had work and shown no token
    probe_id: int = 0  # while it is taken for frozen, the attempt that was left to say otherwise
