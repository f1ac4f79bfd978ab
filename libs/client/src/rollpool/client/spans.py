"""A request's own span, from the call that makes it to its outcome. The services' go under it."""

from __future__ import annotations

from concurrent.futures import Future

from rollpool.client.results import Result
from rollpool.common.errors import RollpoolError
from rollpool.common.tracing import Tracer
from rollpool.v1.sampling_pb2 import SampleRequest


def trace_request(tracer: Tracer, request: SampleRequest, future: Future[Result]) -> None:
    ids = {"job_id": request.job_id, "request_id": request.request_id}
    sizes = {"n": request.n or 1, "prompt_tokens": len(request.prompt_token_ids)}
    span = tracer.start("rollpool.sample", None, {**ids, **sizes})
    request.traceparent = tracer.traceparent(span)
    if not span.is_recording():
        return

    def end(_: object) -> None:
        if error := future.exception():
            reason = error.reason if isinstance(error, RollpoolError) else type(error).__name__
            return tracer.end(span, {}, reason)
        result = future.result()
        tokens = sum(len(sequence.token_ids) for sequence in result.sequences)
        return tracer.end(span, {"revision": result.revision, "output_tokens": tokens})

    future.add_done_callback(end)
