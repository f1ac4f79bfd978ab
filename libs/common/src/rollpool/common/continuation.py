"""Which requests can go on from earlier tokens and still sample the same distribution."""

from __future__ import annotations

from rollpool.v1.sampling_pb2 import SamplingParams


def why_not_continuable(params: SamplingParams) -> str:
    """The parameter that rules it out, or "" if none does.

    A continued sequence gives the engine its earlier output as prompt. The output penalties would
    no longer count those tokens, a stop string could straddle the joint, and prompt logprobs come
    only with a whole answer.
    """
    if params.presence_penalty:
        return "presence_penalty"
    if params.frequency_penalty:
        return "frequency_penalty"
    if params.stop:
        return "stop"
    return "prompt_logprobs" if params.prompt_logprobs else ""
