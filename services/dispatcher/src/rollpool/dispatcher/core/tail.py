"""Calls running sequences back: from an engine out of KV, and to where they will end sooner.

Only sequences that can continue exactly are called back, so what is sampled does not change. A tick
looks at a bounded number of sequences, however large the pool.
"""

from __future__ import annotations

import math
import random

import numpy as np

from rollpool.dispatcher.core.answers import Answers
from rollpool.dispatcher.core.attempt import Attempt
from rollpool.dispatcher.core.fleet import Fleet
from rollpool.dispatcher.core.jobs import Job
from rollpool.dispatcher.core.moves import Floats, Layout, plan_moves
from rollpool.dispatcher.core.pace import SAME_SPEED, Pace, Terms
from rollpool.dispatcher.core.placement import Placement
from rollpool.dispatcher.core.queue import Queue
from rollpool.dispatcher.core.replica import Replica
from rollpool.dispatcher.core.sending import Sender

# Moves are planned this many times in the life that the longest sequence has left.
ROUNDS_PER_TAIL = 16
MAX_ROUND_INTERVAL_S = 2.0
# One tick plans among this many replicas or sequences; a larger pool is dealt into such hands.
HAND_REPLICAS = 32
HAND_SEQUENCES = 1024
# A sequence that was moved makes this many tokens before it may move again.
SETTLE_TOKENS = 64
# One with fewer left to make stays: half of these may be made already, and not yet reported.
LEAST_LEFT_TOKENS = 64
# Sequences are called back from a replica whose KV is this full by our count, which is up to date.
OVERFLOW_SHARE = 0.98
# But only if its engine last reported at least this: it may share KV that we count twice.
NEARLY_FULL_SHARE = 0.8


class Tail:
    def __init__(
        self,
        fleet: Fleet,
        queue: Queue,
        pace: Pace,
        placement: Placement,
        sender: Sender,
        answers: Answers,
        rng: random.Random,
    ) -> None:
        self._fleet, self._queue, self._pace, self._rng = fleet, queue, pace, rng
        self._placement, self._sender, self._answers = placement, sender, answers
        self._undealt: list[Replica] = []
        self._next_round_s = 0.0
        self._first_sends = 0
        self._arriving = False  # whether new work was sent during the last round

    def tick(self, now_s: float) -> None:
        fleet, terms = self._fleet, self._pace.terms
        if not self._placement.applies:
            return
        for replica in fleet.replicas if fleet.config.capacity_check else ():
            if replica.preempted and replica.kv_tokens:
                self._take_back(now_s, replica)
            if replica.load.kv_usage >= NEARLY_FULL_SHARE and replica.kv_tokens:
                self._make_room(now_s, replica)
        # With a backlog, whatever room a move freed would be filled at once.
        if terms is None or any(lane.wants_room for lane in self._queue.lanes()):
            return
        if not self._undealt and now_s >= self._next_round_s:
            self._undealt = self._rng.sample(fleet.replicas, len(fleet.replicas))
            self._arriving = self._sender.first_sends != self._first_sends
            self._first_sends = self._sender.first_sends
        if len(hand := self._deal()) > 1:
            self._rebalance(now_s, hand, terms)

    def _take_back(self, now_s: float, replica: Replica) -> None:
        """An engine preempts its newest sequences, and starts nothing that came after them."""
        count, replica.preempted = replica.preempted, 0
        for attempt in list(replica.attempts.values())[1:][-count:]:
            if attempt.sequence.request.continuable:
                self._answers.recall(now_s, attempt.sequence)

    def _make_room(self, now_s: float, replica: Replica) -> None:
        """Acts before the engine must, which would push out the newest however long they are."""
        excess = replica.kv_held - OVERFLOW_SHARE * replica.kv_tokens
        if excess <= 0:
            return

        def urgency(attempt: Attempt) -> tuple[int, float]:
            sequence = attempt.sequence
            return -sequence.request.job.running, self._placement.left_tokens(sequence)

        attempts = replica.attempts.values()
        leaving = [attempt for attempt in attempts if attempt.stopping]
        for attempt in (leaving + sorted(filter(_movable, attempts), key=urgency))[
            : len(attempts) - 1
        ]:
            self._answers.recall(now_s, attempt.sequence)
            excess -= attempt.sequence.request.prompt_tokens + attempt.sequence.made
            if excess <= 0:
                return

    def _deal(self) -> list[Replica]:
        hand: list[Replica] = []
        sequences = 0
        while self._undealt and len(hand) < HAND_REPLICAS:
            if sequences >= HAND_SEQUENCES and len(hand) > 1:
                break
            hand.append(self._undealt.pop())
            sequences += hand[-1].in_flight
        return hand

    def _rebalance(self, now_s: float, hand: list[Replica], terms: Terms) -> None:
        attempts = [attempt for replica in hand for attempt in replica.attempts.values()]
        slowness = np.array([replica.gauge.slowness for replica in hand])
        if not attempts or (self._arriving and slowness.max() < SAME_SPEED * slowness.min()):
            return
        layout = self._layout(now_s, hand, attempts, slowness)
        if self._arriving:
            # New work evens out crowding by itself, and would fill whatever a move had emptied.
            layout.allowed &= slowness[layout.replica][:, None] >= SAME_SPEED * slowness
        tail_s = float(layout.left_tokens.max()) * terms.base_s
        self._next_round_s = now_s + min(tail_s / ROUNDS_PER_TAIL, MAX_ROUND_INTERVAL_S)
        for index, target in plan_moves(layout, terms, self._pace.prefill_token_s):
            sequence = attempts[index].sequence
            sequence.bound_for = hand[target]
            self._answers.recall(now_s, sequence)

    def _layout(
        self, now_s: float, hand: list[Replica], attempts: list[Attempt], slowness: Floats
    ) -> Layout:
        kinds: dict[tuple[Job, str, str] | None, int] = {None: 0}  # with a digest and a partition
        jobs: dict[str, int] = {}
        kind, job, held, left = [], [], [], []
        for attempt in attempts:
            sequence = attempt.sequence
            request = sequence.request
            own = request.job, attempt.revision.digest, request.partition
            left.append(self._placement.left_tokens(sequence))
            may_move = left[-1] >= LEAST_LEFT_TOKENS and _movable(attempt)
            kind.append(kinds.setdefault(own if may_move else None, len(kinds)))
            job.append(jobs.setdefault(request.job.uid, len(jobs)))
            held.append(attempt.kv_tokens)
        allowed = np.zeros((len(kinds), len(hand)), bool)
        for key, row in kinds.items():
            if key:
                partition = key[2] if key[2] in self._fleet.partitions else ""
                allowed[row] = list(map(self._sender.usable(now_s, *key[:2], partition), hand))
        most = self._fleet.config.max_in_flight or math.inf
        return Layout(
            replica=np.repeat(np.arange(len(hand)), [len(r.attempts) for r in hand]),
            job=np.array(job),
            held_tokens=np.array(held, float),
            left_tokens=np.array(left),
            allowed=allowed[kind],
            slowness=slowness,
            free_kv_tokens=np.array(
                [
                    (r.kv_tokens or math.inf) - r.kv_reserved - r.kv_growth - r.foreign_kv
                    for r in hand
                ],
                float,
            ),
            free_places=np.array(
                [
                    min((r.max_sequences or math.inf) - r.sequences, most - r.in_flight)
                    for r in hand
                ],
                float,
            ),
        )


def _movable(attempt: Attempt) -> bool:
    sequence = attempt.sequence
    request = sequence.request
    return (
        request.continuable
        and sequence.made - attempt.start >= (SETTLE_TOKENS if attempt.start else 1)
        and not (attempt.stopping or request.strikes or sequence.failures)
    )
