"""Reads a new job's base model. A name that only an engine can judge is left to the engines."""

from __future__ import annotations

import asyncio
import logging
import os
from pathlib import Path

from rollpool.common.errors import RollpoolError, not_found
from rollpool.common.weights.stored import MODEL_CONFIG
from rollpool.pool_manager.core import attached, pools
from rollpool.pool_manager.core.records import ModelFacts, Pool, Spec
from rollpool.pool_manager.core.state import State
from rollpool.pool_manager.permissions import HUB_NAME
from rollpool.pool_manager.weights.base_model import BaseModel, resolve_base_model
from rollpool.v1 import resources_pb2 as pb

log = logging.getLogger(__name__)

# A job can do without its model's config, so a slow Hub does not hold it up.
RESOLVE_TIMEOUT_S = 5.0


async def resolve_model(state: State, job_id: str, spec: Spec, source: str) -> ModelFacts | None:
    if job_id in state.jobs:
        return state.jobs[job_id].model
    shared = state.pools.get(pools.shared_id(spec.base_model))
    if shared and spec.tuning == pb.TUNING_LORA:
        return shared.model
    try:
        async with asyncio.timeout(RESOLVE_TIMEOUT_S):
            base = await asyncio.to_thread(resolve_base_model, source)
        return ModelFacts(
            base.name,
            base.commit,
            base.vocab_size,
            base.max_context,
            base.tied,
            base.routed_expert_bytes,
        )
    except TimeoutError:
        cause = "the Hub is slow"
    except RollpoolError as error:
        cause = error.message
        fault = await asyncio.to_thread(_folder_fault, source)
        if fault and not attached.may_serve(state, spec.base_model):
            raise not_found(
                "MODEL_NOT_FOUND",
                f"base_model {spec.base_model!r} {fault} on the pool-manager's machine. Give a "
                "model's folder that it can read, or a Hub name",
            ) from None
    log.warning("%r is left to its engines: %s", source, cause)
    return None


def base_of(pool: Pool) -> BaseModel:
    """What the engines really started with, which for an attached one may not be its name.

    It may read the disk or the Hub.
    """
    name = pool.model_path or pool.base_model
    if pool.model is None:
        return resolve_base_model(name)
    if pool.model.name != name and Path(name).is_dir():
        return resolve_base_model(name)
    model = pool.model
    return BaseModel(model.name, model.commit, model.vocab_size, model.max_context, model.tied)


def _folder_fault(name: str) -> str:
    """What is wrong with a name that is meant as a folder; empty if it may be the Hub's."""
    if os.path.isdir(name):  # noqa: PTH112 - these never raise
        has_config = os.path.exists(f"{name}/{MODEL_CONFIG}")  # noqa: PTH110
        return "" if has_config else f"is a folder without {MODEL_CONFIG}"
    # "checkpoints/sft" has a Hub name's form, and the folder "checkpoints" gives it away.
    if HUB_NAME.fullmatch(name) and not os.path.lexists(name.partition("/")[0]):
        return ""
    return "is not a folder"
