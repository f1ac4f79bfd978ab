"""Which attempts leave a full replica so that it can load other weights, and when.

A switch stops a replica for as long as its load takes, so replicas take their turns while the
others go on sampling. Only sequences that can continue exactly are called back.
"""

from __future__ import annotations

from collections.abc import Iterator

from rollpool.dispatcher.core import jobs
from rollpool.dispatcher.scheduling.fleet import Fleet
from rollpool.dispatcher.scheduling.records import Attempt, Replica, Revision

# Work moves off a replica only if it fills no more than this share of those that keep its weights.
KEEPERS_FILL_SHARE = 0.8
# A load has stalled once it has taken this many times as long as the last, and at least this long.
STALLED_LOADS, LEAST_STALL_S = 4, 120.0
_OTHER_HALF = {"prefill": "decode", "decode": "prefill"}


def digest_of(replica: Replica) -> str:
    return next(iter(replica.wanted))


def switch(now_s: float, replica: Replica, revision: Revision) -> None:
    if digest_of(replica) != revision.digest and revision.digest not in replica.load_errors:
        replica.wanted = {revision.digest: revision.path}
        replica.switch_began_s, replica.taken = now_s, False


def is_dark(replica: Replica) -> bool:
    """Whether it loads, or will as soon as the attempts that were called back have stopped."""
    switching = replica.switch_began_s is not None
    return switching and all(attempt.stopping for attempt in replica.attempts.values())


def awaits_files(replica: Replica, latest: Revision) -> bool:
    """Whether it has work to go on with while its node fetches the latest weights."""
    if replica.prepared is None or not replica.attempts or not latest.digest:
        return False
    return latest.digest not in replica.prepared and digest_of(replica) != latest.digest


def awaited_halves(now_s: float, fleet: Fleet) -> set[tuple[str, str]]:
    """The modes and digests of prefill or decode replicas whose other half loads those weights.

    If such a one gave them up now, the two could trade revisions over and over, and never sample.
    """
    return {
        (_OTHER_HALF[replica.mode], digest)
        for replica in fleet.replicas
        if replica.mode in _OTHER_HALF and is_dark(replica) and not _overdue(now_s, fleet, replica)
        for digest in replica.wanted
    }


def has_stalled(now_s: float, fleet: Fleet, replica: Replica, revision: Revision) -> bool:
    """Whether it is long overdue with these weights. A node waits for the store without limit."""
    if replica.switch_began_s is None or revision.digest not in (replica.told or ()):
        return False
    return _overdue(now_s, fleet, replica) and digest_of(replica) == revision.digest


def _overdue(now_s: float, fleet: Fleet, replica: Replica) -> bool:
    taken_s = now_s - max(replica.switch_began_s or 0.0, replica.told_s)
    return taken_s > max(LEAST_STALL_S, STALLED_LOADS * fleet.load_s)


def follow_in_turn(
    now_s: float, serving: list[Replica], latest: Revision, urgent: set[str]
) -> Iterator[Attempt]:
    """The attempts that follow the latest weights now. Half of each mode's replicas go at a time.

    A replica that has other work, or that some lane in `urgent` waits for, keeps its weights.
    """
    turns: dict[str, float] = {}
    for replica in serving:
        turns[replica.mode] = turns.get(replica.mode, 0) + 0.5 - is_dark(replica)
    for replica in serving:
        if replica.running_digests.keys() <= {latest.digest} or awaits_files(replica, latest):
            continue
        followers = [each for each in replica.attempts.values() if _is_outdated(each, latest)]
        requests = (each.sequence.request for each in replica.attempts.values())
        stays = digest_of(replica) in urgent or latest.digest in replica.load_errors
        stays = stays or not all(each.follow_latest or each.background for each in requests)
        if followers and not stays and replica.switch_began_s is None:
            if turns[replica.mode] <= 0:
                continue
            turns[replica.mode] -= 1
            switch(now_s, replica, latest)
        yield from followers


def in_the_way(fleet: Fleet) -> Iterator[Attempt]:
    """Those that hold up a switch, and are background work or can go on elsewhere at once."""
    has_keepers: dict[object, bool] = {}
    for replica in fleet.replicas:
        if replica.switch_began_s is not None and replica.attempts:
            if (like := likeness(fleet, replica)) not in has_keepers:
                has_keepers[like] = bool(keepers_for(fleet, replica))
            clearable = has_keepers[like]
            for attempt in replica.attempts.values():
                outdated = attempt.revision.digest not in replica.wanted
                if outdated and (clearable or attempt.sequence.request.background):
                    yield attempt


def keepers_for(fleet: Fleet, replica: Replica) -> list[Replica]:
    """The replicas like this one that keep its weights, if all its work would fit on them."""
    kind = _kind(fleet, replica)
    if replica.mode != "plain" or not kind[0] or not _can_all_continue(replica):
        return []
    alike = [r for r in fleet.replicas if r.digests == replica.digests and _kind(fleet, r) == kind]
    keepers = [r for r in alike if r is not replica and r.ready and r.switch_began_s is None]
    most = fleet.config.max_in_flight
    places = sum(min(r.max_sequences or most or 0, most or r.max_sequences) for r in keepers)
    room_tokens = KEEPERS_FILL_SHARE * sum(r.kv_tokens for r in keepers)
    too_many = 0 < places < sum(r.sequences for r in alike)
    too_large = 0 < room_tokens < sum(r.kv_taken + r.kv_paused for r in alike)
    return [] if too_many or too_large else keepers


def likeness(fleet: Fleet, replica: Replica) -> object:
    """`keepers_for` looks at the whole pool, and finds as many for replicas of one likeness."""
    size = replica.kv_tokens, replica.max_sequences
    return _kind(fleet, replica), replica.digests, replica.ready, size, _can_all_continue(replica)


def _can_all_continue(replica: Replica) -> bool:
    return all(attempt.sequence.request.continuable for attempt in replica.attempts.values())


def _kind(fleet: Fleet, replica: Replica) -> tuple[tuple[str, ...], str, str, int]:
    return fleet.router.auto_buckets(replica), replica.partition, replica.mode, replica.max_context


def _is_outdated(attempt: Attempt, latest: Revision) -> bool:
    request = attempt.sequence.request
    follows = request.follow_latest and not attempt.stopping
    return follows and attempt.revision.digest != latest.digest and jobs.is_in_view(request)
