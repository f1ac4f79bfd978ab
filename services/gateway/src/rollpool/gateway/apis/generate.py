"""vLLM's token route: ids in and ids out, with no tokenizer."""

from __future__ import annotations

from collections.abc import Iterable

from rollpool.gateway.apis import settings, tokens
from rollpool.gateway.apis.base import Api, Json, Reply
from rollpool.gateway.apis.fields import Fields
from rollpool.gateway.chat.answers import ChatChoice
from rollpool.gateway.chat.messages import Ask


class Generate(Api):
    name = "generate"
    needs_tokenizer = False

    def _read(self, body: Fields) -> Ask:
        ask = settings.start(body)
        ask.raw = settings.read_token_ids(body, "token_ids", body.need("token_ids", list))
        ask.token_ids = body.flag("return_token_ids")
        ask.echo["request_id"] = body.get("request_id", str)
        params = body.child("sampling_params")
        settings.read_sampling(ask, params, "max_tokens")
        settings.read_choices(ask, params)
        settings.read_logprobs(ask, params, "logprobs")
        params.only("prompt_logprobs", remedy="To score a prompt, use job.score")
        params.only("bad_words", [])
        params.done("detokenize", "output_kind", "spaces_between_special_tokens")
        body.only("output_mode", "tokens", remedy="For text, use /v1/completions")
        body.only("priority", 0)
        body.done("cache_salt")
        return ask

    def _plain(self, reply: Reply) -> Json:
        choices = [_choice(reply, choice) for choice in reply.choices]
        whole = {"model": reply.ask.model, "created": reply.created, "choices": choices}
        return _head(reply) | whole | {"usage": tokens.usage(reply)} | tokens.prompt_ids(reply)

    def _events(self, reply: Reply) -> Iterable[Json]:
        once = tokens.prompt_ids(reply)
        for choice in reply.choices:
            yield _head(reply) | once | {"choices": [_choice(reply, choice)]}
            once = {}
        if reply.ask.stream_usage:
            yield _head(reply) | {"choices": [], "usage": tokens.usage(reply)}


def _head(reply: Reply) -> Json:
    return {"request_id": reply.ask.echo["request_id"] or reply.id, "output_mode": "tokens"}


def _choice(reply: Reply, choice: ChatChoice) -> Json:
    sequence = choice.sequence
    logprobs = None
    if reply.ask.logprobs is not None:
        logprobs = {"content": [_row(*scores) for scores in tokens.scores(reply, choice)]}
    return tokens.ending(reply, choice) | {
        "index": sequence.index,
        "token_ids": list(sequence.token_ids),
        "logprobs": logprobs,
        "weight_versions": [
            {"version": span.revision, "start": span.start, "end": span.end}
            for span in sequence.spans
        ],
    }


def _row(own: tokens.Scored, tops: list[tokens.Scored]) -> Json:
    """vLLM lists the sampled token first among the alternatives."""
    ranked = {id: _entry(id, logprob, rank) for rank, (id, logprob) in enumerate(tops, 1)}
    first = ranked.pop(own[0], None) or _entry(*own, None)
    return first | {"top_logprobs": [first, *ranked.values()]}


def _entry(id: int, logprob: float, rank: int | None) -> Json:
    """`token` is for verifiers, which refuses an answer without it."""
    return {"token_id": id, "token": f"token_id:{id}", "logprob": logprob, "rank": rank}
