"""What becomes of a sequence when its attempt reports, ends, or is called back.

Tokens count only if the replica held the attempt's weights while making them. A sequence whose
attempt ends early goes on from the tokens that count, or starts again if it cannot continue.
"""

from __future__ import annotations

import grpc

from rollpool.common.errors import RollpoolError, invalid
from rollpool.dispatcher.admission import Admission
from rollpool.dispatcher.core.attempt import Attempt
from rollpool.dispatcher.core.breaker import Breaker
from rollpool.dispatcher.core.ledger import STRIKES_TO_ISOLATE, Ledger
from rollpool.dispatcher.core.outbox import Outbox
from rollpool.dispatcher.core.pace import Pace
from rollpool.dispatcher.core.queue import RUNNING_CHARGE_TOKENS
from rollpool.dispatcher.core.replica import Replica
from rollpool.dispatcher.core.request import Request, Sequence
from rollpool.dispatcher.core.tally import BAD_ANSWER, ENGINE_ERROR, REPLICA_LOST
from rollpool.internal.v1 import work_pb2 as work
from rollpool.v1 import sampling_pb2 as sampling

# A sequence's request fails once engines have given it this many errors or unusable answers.
MAX_FAILURES = 5
# The pause before a failed sequence is sent again; it doubles each time.
FIRST_RETRY_S = 0.1
# An isolated request fails at this many strikes: two engines have died with it alone.
STRIKES_TO_FAIL = STRIKES_TO_ISOLATE + 2
# An attempt that makes this many tokens clears its request of suspicion.
HEADWAY_TOKENS = 64
# A refusal means that our picture of the replica is stale. Its report is on the way.
REFUSAL_REST_S = 0.05
# A cancelled request waits this long for its last tokens.
CANCEL_GRACE_S = 5.0

_AT_LIMIT = sampling.Sequence(finish_reason=sampling.FINISH_REASON_LENGTH).SerializeToString()


class Answers:
    def __init__(self, ledger: Ledger, admission: Admission, pace: Pace, outbox: Outbox) -> None:
        self._pace = pace
        self._ledger, self._admission, self._outbox = ledger, admission, outbox
        self.resting: dict[Sequence, float] = {}  # failed sequences, and when they may go again
        self.generated_tokens = 0
        self.dropped_tokens = 0

    def on_progress(self, now_s: float, attempt: Attempt, progress: work.Progress) -> None:
        sequence, end, count = attempt.sequence, progress.end, progress.token_count
        request = sequence.request
        if count or end == work.ATTEMPT_END_FINISHED:
            if progress.load_id == attempt.load_id:
                self._take_tokens(now_s, attempt, progress.tokens, count)
            elif end != work.ATTEMPT_END_LOST:
                error = "the replica's weights changed under the attempt"
                return self._on_failure(now_s, attempt, error, spoiled=True)
        if not end:
            return self._pace.on_tokens(now_s, attempt) if count else None
        if end == work.ATTEMPT_END_FINISHED:
            if progress.prompt_logprobs:
                request.prompt_logprobs = progress.prompt_logprobs
            request.job.breakers.pop(attempt.replica.id, None)
            request.job.killers = 0
            self._pace.on_finish(now_s, attempt)
            self._detach(attempt, keep=True)
            return self._finish(now_s, sequence)
        if end == work.ATTEMPT_END_PREFILLED:
            return self._hand_over(now_s, attempt, progress)
        if end == work.ATTEMPT_END_REJECTED:
            return self.fail(now_s, request, invalid(progress.error))
        if end in (work.ATTEMPT_END_FAILED, work.ATTEMPT_END_SPOILED):
            spoiled = end == work.ATTEMPT_END_SPOILED
            return self._on_failure(now_s, attempt, progress.error, spoiled=spoiled)
        if end != work.ATTEMPT_END_STOPPED:
            replica = attempt.replica
            replica.rests_until_s = max(replica.rests_until_s, now_s + REFUSAL_REST_S)
        if end == work.ATTEMPT_END_LOST:
            self._outbox.tally.on_setback(REPLICA_LOST, attempt, progress.error)
            if self._strike(now_s, attempt, progress.error):
                return None
        self._detach(attempt, keep=True)
        return self._go_on(now_s, sequence)

    def on_replica_lost(self, now_s: float, replica: Replica) -> None:
        """Nothing more will be heard of its attempts."""
        for attempt in list(replica.attempts.values()):
            if attempt.id in replica.attempts and (current := attempt.sequence.attempt):
                self._outbox.tally.on_setback(REPLICA_LOST, attempt)
                self._detach(current, keep=False)
                self._go_on(now_s, attempt.sequence)

    def recall(self, now_s: float, sequence: Sequence) -> None:
        """Stops the sequence's attempt. It goes on from the tokens that come back."""
        attempt = sequence.attempt
        if attempt is None or attempt.stopping:
            return
        attempt.stopping = True
        if self._outbox.withdraw(attempt):
            self._detach(attempt, keep=False)
            self._go_on(now_s, sequence)
        else:
            self._outbox.stop(attempt)

    def cancel(self, now_s: float, request: Request) -> None:
        """Ends the request with its tokens so far, once its attempts have given their last."""
        if request.ended or request.cancelled:
            return
        request.cancelled = True
        self._ledger.queue.remove(request)
        if not request.running:
            return self._ledger.end(now_s, request)
        self._ledger.deadlines.remove(request)
        request.deadline_s = now_s + CANCEL_GRACE_S
        self._ledger.deadlines.add(request)
        for sequence in request.unfold()[0]:
            self.recall(now_s, sequence)
        return None

    def fail(self, now_s: float, request: Request, error: RollpoolError | None) -> None:
        """Ends the request at once: with the error or, given none, as cancelled."""
        if request.ended:
            return
        for sequence in request.sequences or ():
            if sequence.attempt:
                self._detach(sequence.attempt, keep=False)
        self._ledger.end(now_s, request, error)

    def wake_rested(self, now_s: float) -> None:
        for sequence in [s for s, until_s in self.resting.items() if until_s <= now_s]:
            del self.resting[sequence]
            if not (sequence.request.ended or sequence.request.cancelled):
                self._ledger.queue.put_back(now_s, sequence)

    def _take_tokens(self, now_s: float, attempt: Attempt, data: bytes, count: int) -> None:
        sequence = attempt.sequence
        request = sequence.request
        if request.streamed and count:
            self._outbox.show(sequence, sequence.made, data, attempt.revision.name)
        if sequence.made == attempt.start:
            self._pace.on_first_token(now_s, attempt)
            attempt.end_prefill()
        sequence.extend(data, count, attempt.revision.name)
        attempt.grow(count)
        request.job.charged_tokens += count
        self.generated_tokens += count
        self._admission.progress(request.ticket, sequence.index, sequence.made)
        if request.lane and request.lane.window:
            request.lane.window.touch(request)
        headway = request.continuable and sequence.made - attempt.start >= HEADWAY_TOKENS
        if request.strikes and headway:
            attempt.end_isolation()
            self._set_strikes(now_s, request, 0)

    def _drop_tokens(self, sequence: Sequence, length: int) -> None:
        before = sequence.made
        sequence.cut(length)
        if sequence.made == before:
            return
        self.dropped_tokens += before - sequence.made
        self._admission.progress(sequence.request.ticket, sequence.index, sequence.made)
        if sequence.request.streamed:
            self._outbox.show(sequence, sequence.made)

    def _detach(self, attempt: Attempt, *, keep: bool) -> None:
        """Gives back the attempt's room. Its agent holds on to its output only if `keep`."""
        sequence = attempt.sequence
        attempt.release()
        if attempt.decode_leg:
            attempt.decode_leg.release()
        self._ledger.fleet.openings += 1
        sequence.attempt = None
        sequence.request.running -= 1
        sequence.request.job.running -= 1
        if keep:
            if sequence.kept:
                self._outbox.forget(sequence.kept.replica.agent, sequence.kept.id)
            sequence.kept = attempt
        elif not self._outbox.withdraw(attempt):
            self._outbox.forget(attempt.replica.agent, attempt.id, urgent=True)

    def _finish(self, now_s: float, sequence: Sequence) -> None:
        request = sequence.request
        sequence.finished = True
        request.finished += 1
        self._admission.finish(now_s, request.ticket, sequence.index, sequence.made)
        if request.finished == request.n or (request.cancelled and not request.running):
            self._ledger.end(now_s, request)
        elif request.strikes:
            self._set_strikes(now_s, request, 0)

    def _go_on(self, now_s: float, sequence: Sequence, rest_s: float = 0.0) -> None:
        request = sequence.request
        context = self._ledger.view.max_context
        full = sequence.made in (request.max_tokens, context - request.prompt_tokens)
        if sequence.made and full and request.continuable:
            sequence.extend(_AT_LIMIT, 0, "")
            return self._finish(now_s, sequence)
        if request.cancelled:
            return None if request.running else self._ledger.end(now_s, request)
        if not request.continuable:
            self._drop_tokens(sequence, 0)
        if rest_s:
            self.resting[sequence] = now_s + rest_s
            return None
        return self._ledger.queue.put_back(now_s, sequence)

    def _hand_over(self, now_s: float, attempt: Attempt, progress: work.Progress) -> None:
        leg, sequence = attempt.decode_leg, attempt.sequence
        if leg is None or attempt.stopping or progress.load_id != attempt.load_id:
            self._detach(attempt, keep=False)
            return self._go_on(now_s, sequence)
        attempt.release()
        sequence.request.job.breakers.pop(attempt.replica.id, None)
        self._outbox.forget(attempt.replica.agent, attempt.id)
        leg.kv_source = attempt.replica
        attempt.replica.handovers += 1
        sequence.attempt = leg
        return self._outbox.start(leg, progress.kv_transfer_params)

    def _on_failure(self, now_s: float, attempt: Attempt, error: str, *, spoiled: bool) -> None:
        sequence, replica = attempt.sequence, attempt.replica
        self._outbox.tally.on_setback(BAD_ANSWER if spoiled else ENGINE_ERROR, attempt, error)
        # Even after a plain failure the last piece goes: it may end in a stop token whose finish
        # reason never came, and the sequence must not go on past that.
        self._drop_tokens(
            sequence, attempt.start if spoiled else max(attempt.start, sequence.made - 1)
        )
        self._detach(attempt, keep=False)
        job = sequence.request.job
        job.breakers.setdefault(replica.id, Breaker()).note_failure(
            now_s, sequence.request.entry_id
        )
        job.charged_tokens += RUNNING_CHARGE_TOKENS  # or a job that only fails always has the turn
        sequence.failures += 1
        sequence.failed_on = replica.id
        if sequence.failures < MAX_FAILURES or sequence.request.cancelled:
            return self._go_on(now_s, sequence, FIRST_RETRY_S * 2 ** (sequence.failures - 1))
        failure = RollpoolError(
            grpc.StatusCode.INTERNAL,
            "BAD_ENGINE_OUTPUT" if spoiled else "ENGINE_FAILED",
            f"sequence {sequence.index} failed {MAX_FAILURES} times, last on replica {replica.id}: "
            f"{error}",
        )
        return self.fail(now_s, sequence.request, failure)

    def _strike(self, now_s: float, attempt: Attempt, error: str) -> bool:
        """Counts an engine's death against the request. Returns whether that has failed it."""
        request = attempt.sequence.request
        counted = request.struck_under == attempt.load_id or request.strikes >= STRIKES_TO_ISOLATE
        if counted and not attempt.alone:
            return False
        request.struck_under = attempt.load_id
        self._set_strikes(now_s, request, request.strikes + 1)
        if request.strikes < STRIKES_TO_FAIL:
            return False
        failure = RollpoolError(
            grpc.StatusCode.ABORTED,
            "REQUEST_KILLS_ENGINES",
            f"{request.strikes} engines died while running this request, the last two with no "
            f"other work, so it is not tried again. The last: {error}",
        )
        self.fail(now_s, request, failure)
        if len(self._ledger.view.jobs) > 1:
            request.job.note_killer(now_s, (replica.id for replica in self._ledger.fleet.replicas))
        return True

    def _set_strikes(self, now_s: float, request: Request, strikes: int) -> None:
        request.strikes = self._outbox.strikes[request.entry_id] = strikes
        self._ledger.queue.refile(now_s, request)
