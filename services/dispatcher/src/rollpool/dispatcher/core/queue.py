"""Whose sequence goes next: jobs take turns charged in tokens, oldest first within a job.

A job's requests wait in lanes. All of a lane's requests can go to the same replicas, so when its
first is held back the whole lane is passed over at no cost, and other lanes go on.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rollpool.dispatcher.core.jobs import Job, Revision
from rollpool.dispatcher.core.request import Request, Sequence
from rollpool.dispatcher.core.window import Window
from rollpool.dispatcher.routing import Bucket

# A running sequence counts as this many tokens that its job is about to be charged. Without it a
# job that is behind would take every free place, and overshoot by the length of its outputs.
RUNNING_CHARGE_TOKENS = 256
# Background work gets one send after this many normal ones of its job, so that it finishes.
NORMAL_SENDS_PER_BACKGROUND = 15

LATEST = -1  # a lane's revision number when its requests follow the latest weights


class LaneKey(NamedTuple):
    revision_number: int
    background: bool
    isolated: bool
    partition: str
    prefill: tuple[Bucket, ...]
    decode: tuple[Bucket, ...]


@dataclass(slots=True, eq=False)
class Lane:
    job: Job
    key: LaneKey
    moved_s: float  # when it last sent a sequence, or was made
    requests: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    unsent: int = 0
    wait_reason: str = "turn"
    passed_over_s: float | None = None  # since when others have gone ahead out of turn
    full_at: int | None = None  # the fleet's `openings` when it found no room, until it changes
    window: Window | None = None  # while its oldest requests go in an order of their own

    @property
    def wants_room(self) -> bool:
        return self.wait_reason in ("capacity", "in_flight_limit", "pending_prefill")

    @property
    def revision(self) -> Revision | None:
        """None until the view lists it."""
        number = self.key.revision_number
        return self.job.latest if number == LATEST else self.job.revisions.get(number)

    @property
    def first(self) -> Request:
        return next(iter(self.requests))


class Queue:
    def __init__(self, key_of: Callable[[Request], LaneKey]) -> None:
        self._key_of = key_of
        self._backlogged: dict[Job, None] = {}

    def __bool__(self) -> bool:
        return bool(self._backlogged)

    def lanes(self) -> Iterator[Lane]:
        for job in self._backlogged:
            yield from job.lanes.values()

    def add(self, now_s: float, request: Request, key: LaneKey) -> None:
        """Queues the request's unsent sequences."""
        job = request.job
        if job not in self._backlogged:
            # Turns are owed only while jobs compete: one that comes back has no credit or debt.
            job.charged_tokens = min((j.charged_tokens for j in self._backlogged), default=0.0)
            self._backlogged[job] = None
        lane = job.lanes.get(key)
        if lane is None:
            lane = job.lanes[key] = Lane(job, key, now_s)
        request.lane = lane
        lane.requests[request] = lane.full_at = None
        lane.unsent += request.unsent_count
        if lane.window:
            lane.window.offer(request)

    def put_back(self, now_s: float, sequence: Sequence) -> None:
        """Queues a sequence again, ahead of those that have never been sent."""
        request = sequence.request
        request.unfold()[1].appendleft(sequence)
        if request.lane:
            request.lane.unsent += 1
        else:
            self.add(now_s, request, self._key_of(request))
        assert request.lane
        request.lane.requests.move_to_end(request, last=False)
        request.lane.full_at = None
        if request.lane.window:
            request.lane.window.add(request)

    def take(self, sequence: Sequence) -> None:
        request = sequence.request
        unsent = request.unfold()[1]
        assert request.lane
        unsent.remove(sequence)
        request.lane.unsent -= 1
        if not unsent:
            self.remove(request)
        elif request.lane.window:
            request.lane.window.touch(request)

    def remove(self, request: Request) -> None:
        lane, job = request.lane, request.job
        if lane is None:
            return
        request.lane = lane.full_at = None
        del lane.requests[request]
        lane.unsent -= request.unsent_count
        if lane.window:
            lane.window.discard(request)
        if not lane.requests:
            del job.lanes[lane.key]
            if not job.lanes:
                del self._backlogged[job]

    def refile(self, now_s: float, request: Request) -> None:
        """Moves a request to the lane that it now belongs in."""
        if request.lane and request.lane.key != (key := self._key_of(request)):
            self.remove(request)
            self.add(now_s, request, key)


def next_lane(lanes: list[Lane]) -> Lane:
    """The one whose turn it is."""
    return lanes[0] if len(lanes) == 1 else min(lanes, key=_turn)


def _turn(lane: Lane) -> tuple[float, bool, int]:
    job = lane.job
    background_due = job.normal_streak >= NORMAL_SENDS_PER_BACKGROUND
    return (
        job.charged_tokens + job.running * RUNNING_CHARGE_TOKENS,
        lane.key.background != background_due,
        lane.first.order,
    )
