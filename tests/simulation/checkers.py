"""One checker for each promise. Each yields what is wrong, judging by what really happened."""

import itertools
import traceback
from math import inf
from typing import NamedTuple

from rollpool.agent.core.holdings import MAX_LOAD_TRIES
from rollpool.dispatcher.core.endings import CANCEL_GRACE_S, MAX_FAILURES, STRIKES_TO_FAIL
from rollpool.v1 import sampling_pb2 as sampling
from tests.simulation.engine import SLOTS
from tests.simulation.scenario import KEEP_REVISIONS, MAX_SKEW_S, MOST_EVENTS, Scenario

# After the last fault: a slow message, a lease, the wait for agents, and a slow tick after each.
RECOVERY_S = 10.0
# One dispatcher's clock sets a deadline, and another's notices it at its next tick.
DEADLINE_SLACK_S = 2 * MAX_SKEW_S + 1.5
# Other jobs' sequences that may start before a job's only request: about one round of the pool.
MOST_OVERTAKERS = 10


class Violation(NamedTuple):
    promise: str
    what: str


def _accepted(history):
    return [asked for asked in history.asked.values() if asked.accepted_s < inf]


def _results(history):
    for asked in history.asked.values():
        for at_s, data in asked.outcomes:
            yield asked, at_s, sampling.Result.FromString(data)


def one_outcome(world):
    history = world.history
    for asked in _accepted(history):
        if len(asked.outcomes) != 1:
            yield f"{asked.request_id} has {len(asked.outcomes)} outcomes"
            continue
        grace_s = CANCEL_GRACE_S * (asked.cancelled_s < inf or _was_rewound(history, asked, inf))
        due_s = max(asked.accepted_s + asked.deadline_s, history.calm_s + RECOVERY_S)
        if (at_s := asked.outcomes[0][0]) > due_s + DEADLINE_SLACK_S + grace_s:
            yield f"{asked.request_id} ended at {at_s:.1f} s and was due at {due_s:.1f} s"
    for trainer in world.trainers:
        if trainer.unanswered:
            yield f"{trainer.unanswered} calls of job {trainer} have no answer"


def one_reader(world):
    """A reader that has been replaced saves nothing, and no agent goes back to it."""
    history = world.history
    for place, epochs in (*history.in_redis.items(), *history.in_agent.items()):
        for before, after in itertools.pairwise(epochs):
            if after < before:
                yield f"{place} obeyed epoch {after} after epoch {before}"


def true_labels(world):
    history = world.history
    for job, number, name, weights in history.published:
        stored = history.revisions[job].get(number)
        if stored is None or (stored.name, stored.weights) != (name, weights):
            yield f"{weights} was acknowledged as number {number}, which is {stored}"
    for asked, _, result in _results(history):
        known = history.revisions[asked.job]
        pinned = known[asked.number]
        if result.revision != pinned.name:
            yield f"{asked.request_id} was accepted on {pinned.name} and says {result.revision}"
        allowed = {(pinned.name, pinned.weights)}
        for number, each in known.items() if asked.follow_latest else ():
            reachable = number > asked.number or pinned.rewound_s < inf
            if reachable and each.rewound_s > asked.accepted_s:
                allowed.add((each.name, each.weights))
        for sequence in result.sequences:
            places = [(i, s.revision) for s in sequence.spans for i in range(s.start, s.end)]
            if [i for i, _ in places] != list(range(len(sequence.token_ids))):
                yield f"the spans of {asked.request_id} do not cover its tokens once each"
            for token_id, (_, label) in zip(sequence.token_ids, places, strict=False):
                token = history.tokens.get(token_id)
                if token and history.runs.get(token.weights, 0) > asked.resumes:
                    yield f"{asked.request_id} was abandoned, and has a token of {token.weights!r}"
                if token and (label, token.weights) not in allowed:
                    yield (
                        f"token {token_id} of {asked.request_id} says {label} and was made by "
                        f"{token.weights!r}; the request was accepted on {pinned.weights!r}"
                    )


def exact_data(world):
    history, given = world.history, set()
    for asked in history.asked.values():
        for call in asked.calls:
            last = history.tokens.get(call.token_ids[-1])
            expected = (*last.context, call.token_ids[-1]) if last else asked.prompt
            if call.token_ids != expected or call.temperature != asked.temperature:
                yield f"an engine got {call} for {asked.request_id}"
    for asked, _, result in _results(history):
        indices = [sequence.index for sequence in result.sequences]
        if indices != ([] if result.error.reason else list(range(asked.n))):
            yield f"{asked.request_id} has the sequences {indices} for n={asked.n}"
        for sequence in result.sequences:
            if len(asked.outcomes) == 1 and not given.isdisjoint(sequence.token_ids):
                yield f"{asked.request_id} has tokens that another sequence has too"
            given.update(sequence.token_ids)
            if fault := _fault_in(history, asked, sequence):
                yield f"sequence {sequence.index} of {asked.request_id} {fault}"


def _fault_in(history, asked, sequence):
    ids, reason = tuple(sequence.token_ids), sequence.finish_reason
    tokens = [history.tokens.get(token_id) for token_id in ids]
    if not all(t and t.context == asked.prompt + ids[:i] for i, t in enumerate(tokens)):
        return f"has tokens that no engine sampled in that order: {ids}"
    if list(sequence.logprobs) != [token.logprob for token in tokens]:
        return "has other logprobs than the engine gave"
    if len(ids) > asked.max_tokens or any(token.is_stop for token in tokens[:-1]):
        return "goes on past its end"
    if not asked.continuable and any(token.call is not tokens[0].call for token in tokens):
        return "was continued, though that changes its distribution"
    ends = {
        sampling.FINISH_REASON_STOP: bool(tokens) and tokens[-1].is_stop,
        sampling.FINISH_REASON_LENGTH: len(ids) == asked.max_tokens,
        sampling.FINISH_REASON_CANCELLED: True,
    }
    return "" if ends.get(reason) else f"has finish reason {reason} after {len(ids)} tokens"


def isolation(world):
    """A request ends early only for a cause of its own, and waits behind no other job's backlog."""
    history = world.history
    for asked, at_s, result in _results(history):
        cut = any(s.finish_reason == sampling.FINISH_REASON_CANCELLED for s in result.sequences)
        reason = result.error.reason or ("cancelled" if cut else "")
        if reason and not _has_cause(history, asked, at_s, reason):
            yield f"{asked.request_id} ended for no cause of its own: {result.error or reason}"
    for asked in _accepted(history):
        if asked.accepted_s > history.calm_s and asked.revision == "base" and asked.calls:
            # The full job has a pool of its own.
            rivals = {"a", "b"} - {asked.job} if asked.job != "full" else set()
            others = (each for each in history.asked.values() if each.job in rivals)
            times = [call.at_s for each in others for call in each.calls]
            ahead = sum(asked.accepted_s < at_s < asked.calls[0].at_s for at_s in times)
            if ahead > MOST_OVERTAKERS:
                yield f"{asked.request_id} waited for {ahead} sequences of other jobs"


def _has_cause(history, asked, at_s, reason):
    deleted = history.deleted_s.get(asked.job, inf) <= at_s
    weights = (each.weights for each in history.revisions[asked.job].values())
    causes = {
        "cancelled": asked.cancelled_s <= at_s or _was_rewound(history, asked, at_s),
        "DEADLINE_EXCEEDED": at_s >= asked.accepted_s + asked.deadline_s - 2 * MAX_SKEW_S,
        "INVALID_ARGUMENT": asked.kind == "invalid",
        "REQUEST_KILLS_ENGINES": asked.kind == "poison" or asked.deaths >= STRIKES_TO_FAIL,
        "ENGINE_FAILED": asked.failures >= MAX_FAILURES,
        "BAD_ENGINE_OUTPUT": asked.failures >= MAX_FAILURES,
        "WEIGHTS_NOT_LOADED": any(history.failed_loads[w] >= MAX_LOAD_TRIES for w in weights),
        "JOB_DELETED": deleted,
        "JOB_NOT_FOUND": deleted,
    }
    return causes.get(reason, False)


def _was_rewound(history, asked, by_s):
    if sum(at_s < by_s for at_s in history.resumed_s[asked.job]) > asked.resumes:
        return True
    known = history.revisions[asked.job]
    numbers = known if asked.follow_latest else [asked.number]
    return any(asked.accepted_s <= known[n].rewound_s < by_s for n in numbers)


def bounded(world):
    history = world.history
    if world.network.events >= MOST_EVENTS:
        yield "the processes never stop talking"
    if history.most_sequences > 2 * SLOTS:
        yield f"an engine with {SLOTS} slots had {history.most_sequences} sequences"
    if history.most_on_a_device > 1:
        yield "two engines shared a device"
    yield from _left_over(world)


def _left_over(world):
    """What is still held once all work is done."""
    redis = world.redis
    for pool_id, keys in redis.pools.items():
        if keys.stream or keys.strikes:
            yield f"{pool_id} has the entries {list(keys.stream)} and strikes {keys.strikes}"
    for uid, catalog in redis.catalogs.items():
        if sum(key.startswith("name:") for key in catalog) > KEEP_REVISIONS + 1:
            yield f"job {uid} keeps too many revisions: {catalog}"
    for agent in world.agents:
        for replica_id, each in agent.supervisors.items():
            if each.engine and each.engine.runs:
                yield f"the engine of {replica_id} still works"
            # With no replica here a pool's reader stays away, and output waits for its deadline.
            if each.pool.attempt_log.records:
                yield f"{agent} still holds attempts of {each.replica.assignment.pool_id}"
    for dispatcher in world.dispatchers:
        for reader in dispatcher.readers.values():
            core = reader.core
            held = [core.pending.requests, core.pending.queue, core.endings.resting]
            for r in core.fleet.replicas:
                held += r.attempts, r.in_flight, r.kv_reserved, r.pending_prefill, r.handovers
                held += r.kv_growth, r.kv_untold, r.running_digests, r.isolating, r.held_for
                held += r.kv_repeated, r.probe_id, [c.turn for c in r.residents if c.turn]
                held.append(r.kv_paused - sum(each.kv_paused for each in r.residents))
                held.append(r.kv_promised - sum(each.kv_promised for each in r.residents))
            for job in core.pending.jobs.values():
                held += job.running, job.requests, job.rollouts, job.followers, job.lanes
            if any(held):
                yield f"the reader of {reader.pool_id} still holds {[h for h in held if h]}"


CHECKERS = one_outcome, one_reader, true_labels, exact_data, isolation, bounded


def check(seed, trace=None):
    """Runs a seed. Returns what it broke, and its history."""
    world = Scenario(seed, trace)
    try:
        world.run(lambda world: not any(_left_over(world)))
    except Exception:
        return [Violation("no_exception", traceback.format_exc())], world.history
    found = [Violation(each.__name__, what) for each in CHECKERS for what in each(world)]
    for _, _, result in _results(world.history):
        world.history.counts[result.error.reason or "results"] += 1
        for sequence in result.sequences:
            calls = {world.history.tokens[t].call for t in sequence.token_ids}
            world.history.counts["continued sequences"] += len(calls) > 1
            world.history.counts["sequences on two revisions"] += len(sequence.spans) > 1
    for epochs in world.history.in_redis.values():
        world.history.counts["takeovers"] += len(set(epochs)) - 1
    return found, world.history
