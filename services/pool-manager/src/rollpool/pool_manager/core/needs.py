"""A job is accepted only if its model, its pool and the known nodes can give what it needs."""

from __future__ import annotations

import grpc

from rollpool.common.errors import RollpoolError, invalid, not_found
from rollpool.pool_manager.core import attached, growth, pods, pools
from rollpool.pool_manager.core.attached import logprobs_name
from rollpool.pool_manager.core.records import Colocation, ModelFacts, Pool, Spec
from rollpool.pool_manager.core.state import State


def check_needs(state: State, spec: Spec, model: ModelFacts | None, pool: Pool | None) -> None:
    if spec.colocate:
        _check_colocation(state, spec.colocate)
    if spec.routed_experts:
        _check_experts(spec, model or (pool.model if pool else None))
    if pool:
        _check_pool(state, spec, pool)
        if not growth.shortfall(spec, pool):
            return
    engines = [] if spec.colocate else attached.serving(state, spec.base_model)
    needs = attached.Needs(
        spec.tuning, spec.logprobs, spec.max_context, spec.max_lora_rank, spec.routed_experts
    )
    misfits = [attached.misfit(engine, needs) for engine in engines]
    if "" in misfits and not (pool and pool.settled):
        return
    if misfits and "" not in misfits and not attached.can_start_engines(state):
        raise _unmet("ENGINE_UNFIT", f"The attached engine {engines[0].url} {misfits[0]}")
    _check_new_engines(state, spec, model)


def _check_pool(state: State, spec: Spec, pool: Pool) -> None:
    def mismatch(asked: str, has: str) -> RollpoolError:
        return _unmet(
            "POOL_MISMATCH",
            f"The job asks for {asked}, but all LoRA jobs on {pool.base_model} share the pool "
            f"{pool.pool_id}, which has {has}. That is fixed until its last job ends; "
            "`rollpool job delete` ends one that has finished",
        )

    if spec.logprobs and spec.logprobs != pool.logprobs:
        raise mismatch(
            f"{logprobs_name(spec.logprobs)} logprobs", f"{logprobs_name(pool.logprobs)} ones"
        )
    if spec.routed_experts and not pool.routed_experts:
        raise mismatch("routed_experts", "engines that were started without them")
    if pool.routed_experts and spec.replicas[1]:
        raise mismatch("prefill_replicas", "engines that give routed_experts, and hand no KV over")
    if (short := growth.shortfall(spec, pool)) and (why := growth.obstacle(state, pool, spec)):
        raise mismatch(short[0], f"{short[1]}, and {why}")
    if spec.gpus_per_replica != pool.gpus_per_replica:
        raise mismatch(f"gpus_per_replica {spec.gpus_per_replica}", str(pool.gpus_per_replica))


def _check_experts(spec: Spec, model: ModelFacts | None) -> None:
    """A result's size is judged before any engine has answered, so the config must tell."""
    if model is None or not model.routed_expert_bytes:
        cause = "names none" if model else "cannot be read"
        raise invalid(
            f"routed_experts needs a model with experts, and the config.json of {spec.base_model} "
            f"{cause}",
            fields="routed_experts,base_model",
        )


def _check_new_engines(state: State, spec: Spec, model: ModelFacts | None) -> None:
    configured = pools.configured_logprobs(state, spec.base_model)
    if configured and spec.logprobs and configured != spec.logprobs:
        raise _unmet(
            "POOL_MISMATCH",
            f"The job asks for {logprobs_name(spec.logprobs)} logprobs, but the config gives "
            f"{spec.base_model} {logprobs_name(configured)} ones",
        )
    if context := pools.configured_context(state, spec.base_model):
        if spec.max_context > context:
            raise _unmet(
                "POOL_MISMATCH",
                f"The job asks for max_context {spec.max_context}, but the config starts "
                f"{spec.base_model} with --max-model-len {context}",
            )
    elif model and spec.max_context > model.max_context > 0:
        raise invalid(
            f"max_context is {spec.max_context}, but {spec.base_model} has a context of "
            f"{model.max_context}"
        )


def _check_colocation(state: State, colocate: Colocation) -> None:
    node = state.nodes.get(colocate.node)
    if state.kubernetes and (node is None or pods.is_pod(node)):
        raise _unmet(
            "DEVICES_UNAVAILABLE",
            f"colocate needs a node agent, and {colocate.node!r} is none: a Kubernetes pod owns "
            "its GPUs and cannot share them. Start `rollpool agent` on the trainer's machine",
        )
    if node is None:
        raise not_found(
            "NODE_NOT_FOUND",
            f"colocate.node {colocate.node!r} is not registered; start an agent there with that "
            "--node",
        )
    if state.agents[node.name].attached:
        raise _unmet(
            "DEVICES_UNAVAILABLE",
            f"colocate needs an agent that starts its own engines, and {node.name!r} has "
            "--engine-url",
        )
    present = [device.index for device in node.devices]
    if missing := [index for index in colocate.devices if index not in present]:
        raise invalid(
            f"colocate.devices has {missing}, but the devices of {node.name!r} are {present}"
        )
    users = [
        ("another colocated job", job.spec.colocate.devices)
        for job in state.jobs.values()
        if job.spec.colocate and job.spec.colocate.node == node.name
    ] + [
        ("another pool's replica", replica.devices)
        for _, replica in state.placed()
        if replica.node == node.name and not replica.draining
    ]
    for user, devices in users:
        if shared := sorted(set(devices) & set(colocate.devices)):
            raise _unmet(
                "DEVICES_UNAVAILABLE",
                f"Devices {shared} of {node.name!r} belong to {user}. The label role=trainer "
                "keeps other replicas off a node",
            )


def _unmet(reason: str, message: str) -> RollpoolError:
    return RollpoolError(grpc.StatusCode.FAILED_PRECONDITION, reason, message)
