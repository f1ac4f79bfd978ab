"""Which weights each replica should hold, given the work that waits.

A LoRA replica loads adapters beside its work. A full replica is given no more work once other
weights are wanted of it, and its agent is told only when that work has drained or,
as switching.py decides, been called back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from rollpool.dispatcher.core.actions import Actions
from rollpool.dispatcher.core.switching import (
    awaited_halves,
    awaits_files,
    digest_of,
    follow_in_turn,
    has_stalled,
    in_the_way,
    is_dark,
    keepers_for,
    likeness,
    switch,
)
from rollpool.dispatcher.scheduling.fleet import Fleet
from rollpool.dispatcher.scheduling.records import LATEST, Attempt, Job, Lane, Replica, Revision
from rollpool.v1 import resources_pb2 as resources

# Work that has waited this long for its revision takes a replica away from another.
PATIENCE_S = 1.0
BACKGROUND_PATIENCE_S = 15.0
# A replica keeps new weights for this many times what the switch cost, so that two busy revisions
# on one replica spend most of their time sampling.
DWELL_PER_SWITCH = 4
# The most adapters registered with one engine. It keeps fewer in memory, and reads the rest again.
MAX_ADAPTERS = 64

_LEAVING = resources.REPLICA_STATE_UNSPECIFIED, resources.REPLICA_STATE_DRAINING


def plan_adapters(fleet: Fleet, jobs: Iterable[Job], lanes: list[Lane], actions: Actions) -> None:
    """Wants the adapters that work waits for, then each job's newest, then those already there."""
    jobs = list(jobs)
    waited_for = [lane.revision for lane in sorted(lanes, key=lambda lane: lane.moved_s)]
    first = {r.digest: r.path for r in (*waited_for, *(job.latest for job in jobs)) if r}
    listed = {r.digest: r.path for job in jobs for r in job.revisions.values()}
    plans: dict[object, dict[str, str]] = {}  # most replicas of a pool are in the same state
    for replica in fleet.replicas:
        before, failed = tuple(replica.wanted), tuple(replica.load_errors)
        if (state := (before, replica.digests, failed)) not in plans:
            kept = {d: listed[d] for d in (*before, *sorted(replica.digests)) if d in listed}
            loadable = ((d, path) for d, path in (first | kept).items() if d and d not in failed)
            plans[state] = dict(islice(loadable, MAX_ADAPTERS))
        replica.wanted = plans[state]
        _tell(replica, actions)


def plan_switches(
    now_s: float, fleet: Fleet, job: Job, lanes: list[Lane], actions: Actions
) -> list[Attempt]:
    """Moves a full pool's replicas between revisions: free ones at once, busy ones if they must.

    Returns the attempts to call back.
    """
    if job.latest is None:
        return []
    waiting = [(lane, lane.revision) for lane in sorted(lanes, key=lambda lane: lane.moved_s)]
    demanded = {revision.digest for _, revision in waiting if revision}
    urgent = {revision.digest for lane, revision in waiting if revision and not lane.key.background}
    listed = {revision.digest: revision for revision in job.revisions.values()}
    serving = [replica for replica in fleet.replicas if replica.serving]
    for replica in serving:
        _settle(now_s, fleet, replica, listed, job.latest)
    for lane, revision in waiting:
        for stage in fleet.stages(lane) if revision else ():
            assert revision
            able = [r for r in stage if r.serving and revision.digest not in r.load_errors]
            able = [r for r in able if not has_stalled(now_s, fleet, r, revision)]
            if revision == job.latest:
                able = [replica for replica in able if not awaits_files(replica, revision)]
            _recruit(now_s, fleet, lane, revision, able, demanded, urgent)
    for replica in serving:
        # Ahead of need, once for each publish: a lull in work on an older revision is no reason.
        spare = replica.idle and digest_of(replica) not in demanded
        if spare and replica.seen_latest != job.latest.number:
            switch(now_s, replica, job.latest)
        if digest_of(replica) == job.latest.digest:
            replica.seen_latest = job.latest.number
        if replica.idle and replica.told != replica.wanted:
            replica.told_s = now_s
            _tell(replica, actions)
    # One that sleeps or starts is told what it will need, so that it loads weights only once.
    needed = [r for lane, r in sorted(waiting, key=lambda each: each[0].key.background) if r]
    for replica in fleet.replicas:
        if not replica.serving and replica.idle and replica.state not in _LEAVING:
            choices = [r for r in (*needed, job.latest) if r.digest not in replica.load_errors]
            if choices:
                replica.wanted, replica.switch_began_s = {choices[0].digest: choices[0].path}, None
                _tell(replica, actions)
    followers = list(follow_in_turn(now_s, serving, job.latest, urgent)) if job.followers else []
    return [*followers, *in_the_way(fleet)]


def note_loading(fleet: Fleet) -> None:
    """Call it once the attempts that `plan_switches` gave have been called back."""
    fleet.loading = [replica for replica in fleet.replicas if replica.serving and is_dark(replica)]


def _settle(
    now_s: float, fleet: Fleet, replica: Replica, listed: dict[str, Revision], latest: Revision
) -> None:
    """Gives the replica a wanted revision that exists and loads, and notes a finished switch."""
    if not replica.wanted:
        held = next((listed[d] for d in replica.digests if d in listed), latest)
        replica.wanted = {held.digest: held.path}
    if digest_of(replica) not in listed:
        switch(now_s, replica, latest)
    if digest_of(replica) in replica.load_errors:
        replica.wanted, replica.seen_latest = {"": ""}, latest.number
    if (
        replica.switch_began_s is not None
        and replica.ready
        and digest_of(replica) in replica.digests
    ):
        cost_s = now_s - replica.switch_began_s
        replica.settled_until_s = now_s + DWELL_PER_SWITCH * cost_s
        # With nothing to drain, a switch would cost only its load.
        fleet.load_s = now_s - max(replica.switch_began_s, replica.told_s)
        replica.lull_until_s = now_s + DWELL_PER_SWITCH * fleet.load_s
        replica.switch_began_s = None


def _recruit(
    now_s: float,
    fleet: Fleet,
    lane: Lane,
    revision: Revision,
    stage: list[Replica],
    demanded: set[str],
    urgent: set[str],
) -> None:
    """Wants the lane's revision of more of the replicas in one of its stages.

    Some lane waits for each digest in `demanded`, and for those in `urgent` not in the background.
    """
    ours = [replica for replica in stage if digest_of(replica) == revision.digest]
    others = [replica for replica in stage if digest_of(replica) != revision.digest]
    coming = sum(replica.switch_began_s is not None for replica in ours)
    if any(replica.idle and replica.switch_began_s is None for replica in ours):
        return  # what holds the lane back is not this stage
    background = lane.key.background
    for replica in sorted(others, key=lambda replica: not replica.idle):
        if background:  # or every lull in the other work would cost two switches
            free = replica.idle and digest_of(replica) not in demanded
            free &= _has_dwelt(now_s, replica)
        else:
            free = digest_of(replica) not in urgent and _yields(now_s, replica)
        if coming < lane.unsent and free:
            switch(now_s, replica, revision)
            coming += 1
    if not background and lane.key.revision_number != LATEST:
        coming += _clear_for(now_s, fleet, lane, revision, stage, urgent, lane.unsent - coming)
    patience_s = BACKGROUND_PATIENCE_S if background else PATIENCE_S
    if coming or now_s - min(lane.moved_s, lane.first.accepted_s) < patience_s:
        return
    # Take from a revision that has more replicas to spare than ours, or any if ours has none.
    shares = Counter(digest_of(replica) for replica in others)
    awaited = awaited_halves(now_s, fleet)
    takeable = [
        replica
        for replica in others
        if replica.switch_began_s is None
        and _has_dwelt(now_s, replica)
        and (replica.mode, digest_of(replica)) not in awaited
        and (not ours or shares[digest_of(replica)] > _fair_share(replica, len(ours), demanded))
    ]
    if takeable and (ours or now_s - lane.moved_s >= patience_s):
        least_missed = min(takeable, key=lambda r: (-shares[digest_of(r)], r.in_flight))
        switch(now_s, least_missed, revision)
        least_missed.taken = background


def _clear_for(
    now_s: float,
    fleet: Fleet,
    lane: Lane,
    revision: Revision,
    stage: list[Replica],
    urgent: set[str],
    most: int,
) -> int:
    """Takes replicas whose work can go on elsewhere, while that evens out the KV. Says how many."""
    ours = [replica for replica in stage if digest_of(replica) == revision.digest]
    first, taken = lane.first, 0
    halfway_tokens = first.prompt_tokens + first.lengths.expected_tokens(0) / 2
    need = lane.unsent * halfway_tokens + sum(r.kv_taken for r in ours if not r.switch_began_s)
    needed: set[object] = set()  # the likenesses of which no more replicas can be spared
    for replica in sorted(stage, key=lambda replica: replica.kv_taken):
        if taken >= most or replica.switch_began_s is not None or not _has_dwelt(now_s, replica):
            continue
        if digest_of(replica) in (revision.digest, *urgent):
            continue
        if (like := likeness(fleet, replica)) in needed:
            continue
        keepers = keepers_for(fleet, replica)
        theirs = sum(r.kv_taken + r.kv_paused for r in stage if r.digests == replica.digests)
        if keepers and theirs * (len(ours) + taken) < need * len(keepers):
            switch(now_s, replica, revision)
            taken += 1
        else:
            needed.add(like)
    return taken


def _has_dwelt(now_s: float, replica: Replica) -> bool:
    """A long drain is a reason to let its work run on, and none to leave it idle."""
    return now_s >= (replica.lull_until_s if replica.idle else replica.settled_until_s)


def _yields(now_s: float, replica: Replica) -> bool:
    """Whether it has only background work, and that is not having the turn that it waited for."""
    if replica.taken and (replica.switch_began_s is not None or not _has_dwelt(now_s, replica)):
        return False
    attempts = replica.attempts.values()
    return not replica.handovers and all(each.sequence.request.background for each in attempts)


def _fair_share(replica: Replica, ours: int, demanded: set[str]) -> int:
    """How many replicas the revision on this one may keep against a backlog that has `ours`."""
    return ours + 1 if digest_of(replica) in demanded else 1


def _tell(replica: Replica, actions: Actions) -> None:
    if replica.state not in _LEAVING and replica.told != replica.wanted:
        replica.told = dict(replica.wanted)
        actions.want(replica.agent, replica.id, replica.wanted)
