"""Runs the agent's own calls on an engine, in this process, and continues them as a reader does."""

import asyncio
import itertools
from types import SimpleNamespace

from rollpool.agent.core.attempt_log import AttemptLog
from rollpool.agent.vllm.answers import Answer
from rollpool.agent.vllm.calls import SharedPrompt
from rollpool.agent.vllm.control import EngineAccess
from rollpool.agent.vllm.generation import Connections, Generation
from rollpool.agent.vllm.profile import read_profile
from rollpool.common.credentials import NO_CREDENTIALS
from rollpool.internal.v1 import work_pb2 as work
from rollpool.v1.sampling_pb2 import SampleRequest, SamplingParams, Sequence

_ids = itertools.count(1)


class Calls:
    def __init__(self, engine):
        info = engine.http.get("/server_info?config_format=json").json()
        [model, *_] = engine.http.get("/v1/models").json()["data"]
        self._profile = read_profile(model, info, generates=True, loads_adapters=True)
        self._label = engine.http.get("/weight_info").json()["weight_version"]
        self._ended = {}
        self._log = AttemptLog(self._wake)
        self.connections = Connections(EngineAccess.of([], NO_CREDENTIALS, ""))
        self._generation = Generation(self.connections, self._log, lambda: None, lambda *_: None)
        self._generation.url = engine.url

    async def sample(self, prompt, *, prior=(), trace=None, continued_tokens=0, **params):
        """Gives the whole `sequence`, its `ids`, and the `last` news of its last attempt.

        The sequence's routed experts are only those of its last attempt.
        """
        request = SampleRequest(
            prompt_token_ids=prompt,
            continued_tokens=continued_tokens,
            params=SamplingParams(**params),
        )
        start = work.Start(request=request.SerializeToString())
        sequence = Sequence(token_ids=prior, logprobs=[0] * len(prior), routed_experts=trace)
        for _ in range(3):
            attempt = work.Attempt(id=next(_ids), prior=sequence.SerializeToString())
            record = self._log.add(start, attempt)
            self._ended[record] = ended = asyncio.Event()
            call = SharedPrompt(start).call(attempt, self._profile, self._profile.facts.served_name)
            self._generation.start(record, call, Answer(call, self._label))
            await ended.wait()
            sequence.MergeFromString(b"".join(record.parts))
            if record.last.end != work.ATTEMPT_END_STOPPED:
                break
        assert record.last.end == work.ATTEMPT_END_FINISHED, record.last.error
        return SimpleNamespace(sequence=sequence, ids=list(sequence.token_ids), last=record.last)

    def _wake(self):
        for record in [record for record in self._ended if record.last]:
            self._ended.pop(record).set()
