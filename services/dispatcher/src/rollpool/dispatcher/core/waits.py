"""Says why a request waits."""

from __future__ import annotations

from collections import Counter

import grpc

from rollpool.common.errors import RollpoolError
from rollpool.dispatcher.core.fleet import Fleet
from rollpool.dispatcher.core.request import Request
from rollpool.internal.v1.control_pb2 import PoolView
from rollpool.v1 import resources_pb2 as resources
from rollpool.v1 import sampling_pb2 as sampling

DETAILS = {
    "reader": "no dispatcher has taken it from the pool's stream yet",
    "turn": "it waits for its turn",
    "pool_manager": "the pool-manager has not yet said where its revision's weights are",
    "no_replica": "no replica that could take it is ready",
    "weights": "no replica holds its revision yet; one will once its present work has drained",
    "adapter_slot": "every replica is running as many adapters as it can",
    "capacity": "every replica that could take it is full",
    "pending_prefill": "every replica that could take it is at max_pending_prefill_tokens",
    "in_flight_limit": "every replica that could take it is at max_in_flight",
    "backoff": "an engine failed, and it waits to be tried again",
    "isolation": "engines died while running it, so it waits to have a replica to itself",
}


def describe(request: Request, fleet: Fleet, view: PoolView) -> sampling.GetRequestResponse:
    status = sampling.GetRequestResponse(
        state=sampling.REQUEST_STATE_RUNNING if request.running else sampling.REQUEST_STATE_WAITING,
        running_sequences=request.running,
        finished_sequences=request.finished,
        generated_tokens=sum(sequence.made for sequence in request.sequences or ()),
    )
    if request.ended or request.cancelled or request.running + request.finished == request.n:
        return status
    status.wait_reason = request.lane.wait_reason if request.lane else "backoff"
    status.wait_detail = DETAILS[status.wait_reason]
    if status.wait_reason == "no_replica" and (cause := _replicas(fleet) or view.unready_reason):
        status.wait_detail += f": {cause}"
    return status


def too_late(request: Request, fleet: Fleet, view: PoolView) -> RollpoolError:
    status = describe(request, fleet, view)
    doing = status.wait_detail or f"it was generating, with {status.generated_tokens} tokens made"
    allowed_s = max(0.0, request.deadline_s - request.accepted_s)
    message = f"no result within deadline_s ({allowed_s:g} s): {doing}"
    return RollpoolError(grpc.StatusCode.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED", message)


def _replicas(fleet: Fleet) -> str:
    states = Counter(
        replica.reason
        or resources.ReplicaState.Name(replica.state).removeprefix("REPLICA_STATE_").lower()
        for replica in fleet.replicas
        if not replica.ready
    )
    return "; ".join(f"{state} ({count})" for state, count in states.most_common(3))
