"""Calls a dispatcher over plain gRPC, as a client in another language would."""

import contextlib
import itertools

import grpc
import pytest

from rollpool.common.channels import TRANSPORT_OPTIONS
from rollpool.common.errors import from_rpc
from rollpool.v1 import sampling_pb2 as pb
from rollpool.v1.sampling_pb2_grpc import SamplingServiceStub

REQUEST_FIELDS = set(pb.SampleRequest.DESCRIPTOR.fields_by_name)
_numbers = itertools.count()


def sampling_stub(dispatcher):
    channel = grpc.insecure_channel(dispatcher.address, TRANSPORT_OPTIONS)
    return SamplingServiceStub(channel)


def request(job, prompt=(20, 21, 22), **options):
    """Keywords that are not fields of the request go into its params."""
    fields = {name: options.pop(name) for name in REQUEST_FIELDS & set(options)}
    return pb.SampleRequest(
        **{"job_id": job.job_id, "request_id": f"request-{next(_numbers)}", **fields},
        prompt_token_ids=prompt,
        params=pb.SamplingParams(**{"max_tokens": 8, **options}),
    )


def results(stub, job, request_ids, timeout=60):
    watch = pb.WatchResultsRequest(job_id=job.job_id, request_ids=request_ids)
    return [result for each in stub.WatchResults(watch, timeout=timeout) for result in each.results]


@contextlib.contextmanager
def refused(code, reason=None, *words):
    """The call fails with this status code, ErrorInfo reason and words. Yields [the error]."""
    errors = []
    with pytest.raises(grpc.RpcError) as caught:
        yield errors
    errors.append(from_rpc(caught.value))
    assert errors[0].code.name == code, errors[0].message
    assert reason in (None, errors[0].reason)
    assert all(word in errors[0].message for word in words), errors[0].message
