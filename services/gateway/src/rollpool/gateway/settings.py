"""What an endpoint may fix, and how that and an agent's call make one request."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping

from rollpool.common import packed
from rollpool.common.constraints import KINDS
from rollpool.common.errors import invalid
from rollpool.common.limits import Limits, check_known_fields
from rollpool.gateway.chat.messages import Ask
from rollpool.v1.sampling_pb2 import SampleRequest, SamplingParams

_CONSTRAINTS = frozenset(KINDS)
_SET_BY_EACH_TURN = ("prompt_token_ids", "request_id", "n", "continued_tokens", "first_acceptance")
# No API has a place for these in its answer, and the record keeps nothing about a prompt.
_ABOUT_THE_PROMPT = ("prompt_logprobs", "prompt_top_logprobs", "prompt_logprobs_start")
_MAX_TAG_LENGTH = Limits().max_id_length


def fixed_params(settings: SampleRequest, named: Collection[str]) -> list[str]:
    """Checks an endpoint's settings, and gives the names of the params that an agent cannot set."""
    check_known_fields(settings)
    check_known_fields(settings.params)
    params = {field.name for field, _ in settings.params.ListFields()}
    given = params | {field.name for field, _ in settings.ListFields()}
    for name in (*_SET_BY_EACH_TURN, *_ABOUT_THE_PROMPT):
        if name in given:
            raise invalid(f"an endpoint does not take {name}", fields=name)
    for name in named:
        if name not in SamplingParams.DESCRIPTOR.fields_by_name:
            raise invalid(f"fixed_params names {name!r:.100}, which is no sampling parameter")
    fixed = params.union(named)
    return sorted(fixed | _CONSTRAINTS if fixed & _CONSTRAINTS else fixed)


def lay_over(params: SamplingParams, settings: SampleRequest, fixed: Collection[str]) -> None:
    """Puts the endpoint's params in place of the agent's."""
    for name in fixed:
        params.ClearField(name)  # type: ignore[arg-type]
    params.MergeFrom(settings.params)
    if params.HasField("max_tokens") and params.min_tokens > params.max_tokens:
        if "max_tokens" not in fixed and "min_tokens" in fixed:
            params.max_tokens = params.min_tokens
        elif "max_tokens" in fixed and "min_tokens" not in fixed:
            params.min_tokens = params.max_tokens


def hints(route: str, ask: Ask) -> dict[str, str]:
    """The tags from which the predictor learns."""
    tools = ""
    if ask.tools:
        names = repr(sorted(tool["name"] for tool in ask.tools))
        tools = f"{ask.tool_choice} {hashlib.sha256(names.encode()).hexdigest()[:8]}"
    route += " stream" * ask.stream
    tags = {"route": route, "tools": tools, "reasoning": ask.reasoning_tag}
    return {name: text[:_MAX_TAG_LENGTH] for name, text in tags.items() if text}


def turn_request(
    settings: SampleRequest,
    prompt: bytes,
    params: SamplingParams,
    n: int,
    tags: Mapping[str, str],
) -> SampleRequest:
    """Builds one turn's request. The caller sets its id."""
    request = SampleRequest()
    request.CopyFrom(settings)
    request.params.CopyFrom(params)
    request.n = n
    request.tags.update({**tags, **settings.tags})
    packed.append(request, prompt)
    return request
