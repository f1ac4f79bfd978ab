"""Finds the waiting requests that the pool has shown it cannot serve, and says why."""

from __future__ import annotations

import grpc

from rollpool.common.errors import RollpoolError
from rollpool.dispatcher.core.fleet import Fleet
from rollpool.dispatcher.core.queue import Lane


def why_hopeless(lane: Lane, fleet: Fleet, start_error: str) -> RollpoolError | None:
    if start_error and not any(replica.serving for replica in fleet.replicas):
        return _cannot("POOL_CANNOT_START", f"the pool's engines do not start: {start_error}")
    revision = lane.revision
    if revision and lane.wait_reason == "weights":
        for stage in fleet.stages(lane):
            causes = [r.load_errors.get(revision.digest) for r in stage if r.serving]
            if causes and all(causes) and causes[0]:
                message = f"no replica could load revision {revision.name!r}: {causes[0][0]}"
                return _cannot("WEIGHTS_NOT_LOADED", message)
    return None


def _cannot(reason: str, message: str) -> RollpoolError:
    return RollpoolError(grpc.StatusCode.FAILED_PRECONDITION, reason, message)
