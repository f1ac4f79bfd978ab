"""OpenAI's Completions. The caller writes the whole prompt, control tokens included."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate

from rollpool.gateway.apis import settings, tokens
from rollpool.gateway.apis.base import Api, Json, Reply
from rollpool.gateway.apis.fields import Fields
from rollpool.gateway.chat.answers import ChatChoice
from rollpool.gateway.chat.messages import Ask

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class Completions(Api):
    name = "completions"

    def _read(self, body: Fields) -> Ask:
        ask = settings.start(body)
        prompt = body.need("prompt", str, list)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise body.unsupported("prompt", "It is a batch; send a request for each prompt")
            [prompt] = prompt
        is_text = isinstance(prompt, str)
        ask.raw = prompt if is_text else settings.read_token_ids(body, "prompt", prompt)
        if "max_tokens" not in body.rest:  # a null fills the context
            ask.params.max_tokens = _DEFAULT_MAX_TOKENS
        settings.read_sampling(ask, body, "max_tokens")
        settings.read_choices(ask, body)
        settings.read_logprobs(ask, body, "logprobs")
        settings.read_format(ask, body.child("response_format"))
        ask.token_ids = body.flag("return_token_ids")
        body.only("best_of", ask.n)
        body.only("echo", False, remedy="To score a prompt, use job.score")
        body.only("suffix", "")
        body.done(*settings.OPENAI_IDLE)
        return ask

    def _plain(self, reply: Reply) -> Json:
        choices = [_choice(reply, choice) for choice in reply.choices]
        return _head(reply) | {"choices": choices, "usage": tokens.usage(reply)}

    def _events(self, reply: Reply) -> Iterable[Json]:
        for choice in reply.choices:
            yield _head(reply) | {"choices": [_choice(reply, choice)]}
        if reply.ask.stream_usage:
            yield _head(reply) | {"choices": [], "usage": tokens.usage(reply)}


def _head(reply: Reply) -> Json:
    head = {"id": f"cmpl-{reply.id}", "object": "text_completion", "created": reply.created}
    return head | {"model": reply.ask.model}


def _choice(reply: Reply, choice: ChatChoice) -> Json:
    logprobs = None
    if reply.ask.logprobs is not None:
        rows = tokens.logprobs(reply, choice)
        logprobs = {
            "tokens": [row["token"] for row in rows],
            "token_logprobs": [row["logprob"] for row in rows],
            # Where tokens have the same text, the likeliest is written last and stays.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in reversed(row["top_logprobs"])}
                for row in rows
            ],
            "text_offset": [0, *accumulate(len(row["token"]) for row in rows)][:-1],
        }
    written = {"index": choice.sequence.index, "text": choice.message.content, "logprobs": logprobs}
    return written | tokens.ending(reply, choice) | tokens.prompt_ids(reply)
