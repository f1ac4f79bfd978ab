"""The routes that generate. A request whose connection closes is aborted."""

import io
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from aiohttp import web

from rollpool.engine.engine import Engine, ServedCall
from rollpool.engine.protocol import (
    VLLM_VERSION,
    Choice,
    CompletionRequest,
    EngineError,
    GenerateRequest,
    Usage,
    read,
    reply,
)
from rollpool.engine.sequence import Sequence

# Makes a choice from a sequence's index, the sequence and a range of its tokens.
Render = Callable[[int, Sequence, int, int], object]


class AbortRequest(msgspec.Struct):
    request_ids: list[str]


class DetokenizeRequest(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


class GenerationRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def table(self) -> Iterator[web.RouteDef]:
        yield web.post("/v1/completions", self.complete)
        yield web.post("/detokenize", self.detokenize)
        if self._engine.settings.enable_scale_out:
            yield web.post("/inference/v1/generate", self.generate)
            yield web.post("/inference/v1/abort_requests", self.abort)

    async def generate(self, http: web.Request) -> web.StreamResponse:
        request = await read(http, GenerateRequest)
        call = _call("generate-tokens", http, request)
        head = {"request_id": call.id, "usage": None, "output_mode": "tokens"}
        traced = self._engine.settings.enable_return_routed_experts
        render = self._traced_choice if traced else _choice
        if request.stream:
            return await self._stream(http, call, request, head, render)
        body = await self._whole(call, request, render)
        unused = ("prompt_token_id_logprobs", "prompt_token_ids", "mm_placeholders")
        scores = {"prompt_logprobs": self._prompt_logprobs(next(iter(call.sent)))}
        return reply(head | body | scores | dict.fromkeys(unused))

    async def complete(self, http: web.Request) -> web.StreamResponse:
        asked = await read(http, CompletionRequest)
        request = GenerateRequest(
            token_ids=asked.prompt,
            sampling_params=asked,
            model=asked.model,
            request_id=asked.request_id,
            stream=asked.stream,
            stream_options=asked.stream_options,
            cache_salt=asked.cache_salt,
            kv_transfer_params=asked.kv_transfer_params,
        )
        call = _call("cmpl", http, request)
        head = {"id": call.id, "object": "text_completion"} | self._origin(request)

        def render(index: int, sequence: Sequence, start: int, end: int) -> object:
            return self._completion(asked, index, sequence, start, end)

        if request.stream:
            return await self._stream(http, call, request, head, render)
        tail = {"service_tier": None, "system_fingerprint": f"vllm-{VLLM_VERSION}"}
        return reply(head | await self._whole(call, request, render) | tail)

    async def detokenize(self, http: web.Request) -> web.Response:
        tokens = (await read(http, DetokenizeRequest)).tokens
        return reply({"prompt": self._engine.backend.decode(tokens, False)})

    async def abort(self, http: web.Request) -> web.Response:
        ids = set((await read(http, AbortRequest)).request_ids)
        for call in self._engine.calls():
            if call.id in ids:
                self._engine.abort(call)
        return web.Response()

    async def _whole(
        self, call: ServedCall, request: GenerateRequest, render: Render
    ) -> dict[str, Any]:
        try:
            await self._engine.start(call, request, self._engine.find_adapter(request.model))
            while not all(sequence.done for sequence in call.sent):
                await self._news(call)
        finally:
            self._engine.abort(call)
        usage = self._usage(call)
        usage.prompt_tokens_details = usage.prompt_tokens_details or None
        usage.completion_tokens_details = None
        return self._origin(request) | {
            "usage": usage,
            "metrics": None,
            "kv_transfer_params": next(iter(call.sent)).kv_offered,
            "ec_transfer_params": None,
            "choices": [render(i, s, 0, len(s.tokens)) for i, s in enumerate(call.sent)],
        }

    async def _stream(
        self,
        http: web.Request,
        call: ServedCall,
        request: GenerateRequest,
        head: dict[str, Any],
        render: Render,
    ) -> web.StreamResponse:
        adapter = self._engine.find_adapter(request.model)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(http)
        events: list[bytes] = []
        try:
            await self._engine.start(call, request, adapter)
            unsent = dict(enumerate(call.sent))
            while unsent:
                if events:
                    await response.write(b"".join(events))
                    events.clear()
                await self._news(call)
                for index, sequence in list(unsent.items()):
                    for start, end in _chunks(call, sequence):
                        choice = render(index, sequence, start, end)
                        events.append(_event(head | {"choices": [choice]}))
                    if sequence.done:
                        del unsent[index]
            if request.stream_options and request.stream_options.include_usage:
                events.append(_event(head | {"usage": self._usage(call), "choices": []}))
        except EngineError as error:
            events.append(_event(error.body()))
        finally:
            self._engine.abort(call)
        await response.write_eof(b"".join(events) + b"data: [DONE]\n\n")
        return response

    async def _news(self, call: ServedCall) -> None:
        await call.news.wait()
        call.news.clear()
        self._engine.check_alive()

    def _traced_choice(self, index: int, sequence: Sequence, start: int, end: int) -> Choice:
        choice = _choice(index, sequence, start, end)
        if choice.finish_reason and sequence.tokens:
            rows, file = self._engine.backend.routed_experts(sequence), io.BytesIO()
            np.save(file, rows[sequence.params.routed_experts_prompt_start :])
            choice.routed_experts = file.getvalue()
        return choice

    def _origin(self, request: GenerateRequest) -> dict[str, Any]:
        names = self._engine.settings.names
        model = names[0] if not request.model or request.model in names else request.model
        return {"created": int(time.time()), "model": model}

    def _usage(self, call: ServedCall) -> Usage:
        first = next(iter(call.sent))
        made = sum(len(sequence.tokens) for sequence in call.sent)
        usage = Usage(len(first.prompt), len(first.prompt) + made, made)
        if self._engine.settings.enable_prompt_tokens_details:
            usage.prompt_tokens_details = {"cached_tokens": first.cached_tokens}
        return usage

    def _prompt_logprobs(self, sequence: Sequence) -> list[object] | None:
        if sequence.prompt_logprobs is None:
            return None

        def name(id: int) -> str:
            return self._engine.backend.decode([id], False)

        return [None] + [
            {
                str(token.token_id): {
                    "logprob": token.logprob,
                    "rank": token.rank,
                    "decoded_token": name(token.token_id) if sequence.params.detokenize else None,
                }
                for token in position
            }
            for position in sequence.prompt_logprobs
        ]

    def _completion(
        self, asked: CompletionRequest, index: int, sequence: Sequence, start: int, end: int
    ) -> dict[str, Any]:
        decode = self._engine.backend.decode
        choice = _choice(index, sequence, start, end)
        text = decode(choice.token_ids, asked.skip_special_tokens)
        if isinstance(choice.stop_reason, str):
            text = text.rsplit(choice.stop_reason, 1)[0]

        def name(id: int) -> str:
            return f"token_id:{id}" if asked.return_tokens_as_token_ids else decode([id], False)

        logprobs = None
        if choice.logprobs:
            drawn = choice.logprobs["content"]
            names = [name(token.token_id) for token in drawn]
            offsets = [0]
            for piece in names:
                offsets.append(offsets[-1] + len(piece))
            logprobs = {
                "text_offset": offsets[:-1],
                "token_logprobs": [token.logprob for token in drawn],
                "tokens": names,
                "top_logprobs": [
                    {name(top.token_id): top.logprob for top in token.top_logprobs}
                    for token in drawn
                ],
            }
        body = {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": choice.token_ids if asked.return_token_ids else None,
            "prompt_token_ids": sequence.prompt if asked.return_token_ids and not start else None,
        }
        if not asked.stream:
            body |= {"prompt_logprobs": self._prompt_logprobs(sequence), "routed_experts": None}
        return body


def _call(prefix: str, http: web.Request, request: GenerateRequest) -> ServedCall:
    id = http.headers.get("X-Request-Id") or request.request_id or uuid.uuid4().hex[:16]
    interval = (request.sampling_params.stream_interval or 1) if request.stream else None
    return ServedCall(f"{prefix}-{id}", interval)


def _chunks(call: ServedCall, sequence: Sequence) -> Iterator[tuple[int, int]]:
    """The ranges that are due, marked as sent. Only the last may be short, or empty."""
    made = len(sequence.tokens)
    while (end := call.next_chunk_end(sequence)) <= made or sequence.done:
        start, call.sent[sequence] = call.sent[sequence], min(end, made)
        yield start, min(end, made)
        if end >= made:
            return


def _choice(index: int, sequence: Sequence, start: int, end: int) -> Choice:
    choice = Choice(index=index, token_ids=sequence.tokens[start:end])
    if sequence.params.logprobs is not None:
        choice.logprobs = {"content": sequence.drawn[start:end]}
    if sequence.done and end == len(sequence.tokens) and sequence.finish_reason:
        choice.finish_reason = sequence.finish_reason
        choice.stop_reason = sequence.stop_reason
        choice.weight_versions = sequence.spans or None
    return choice


def _event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
