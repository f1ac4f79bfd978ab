"""`rollpool sample`: one request from a shell. Ctrl-C cancels it."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np
from click.core import ParameterSource

from rollpool import Client, WaitTimeout
from rollpool.cli import text
from rollpool.cli.tokenizer import encode, load_tokenizer, require_transformers
from rollpool.client.future import RequestFuture
from rollpool.client.results import Scores
from rollpool.common.credentials import Credentials
from rollpool.common.service import credential_flags, flag, pool_manager_flag

# A wait of this length is explained.
_EXPLAIN_EVERY_S = 5.0

T = TypeVar("T")


@click.command("sample")
@click.argument("job_id")
@click.argument("token_ids", nargs=-1)
@pool_manager_flag()
@flag("--text", "words", help="The prompt as text, for the base model's tokenizer.")
@flag("--chat", is_flag=True, help="Send --text as a user's turn in the chat template.")
@flag("--revision", help="By default the job's newest.")
@flag("--n", "-n", type=int, default=1, help="How many sequences.")
@flag("--max-tokens", type=int, default=128, help="The most tokens in a sequence.")
@flag("--temperature", type=float, help="0 is greedy; 1 by default.")
@flag("--top-p", type=float, help="Keep the likeliest tokens up to this total probability.")
@flag("--top-k", type=int, help="Keep this many of the likeliest tokens.")
@flag("--seed", type=int, help="By default a random one.")
@flag("--stop", multiple=True, help="A string that ends a sequence. Repeatable.")
@flag("--ignore-eos", is_flag=True, help="Go on past the end-of-sequence token.")
@flag("--json-schema", help="The output is JSON of this schema. @FILE reads it from a file.")
@flag("--regex", help="The output matches this regular expression.")
@flag("--choice", "choices", multiple=True, help="The output is one of these. Repeatable.")
@flag("--grammar", help="The output follows this Lark or GBNF grammar. @FILE reads it from a file.")
@flag("--logit-bias", multiple=True, metavar="ID=BIAS", help="Added to a logit. Repeatable.")
@flag("--allowed-token-ids", metavar="IDS", help="Sample only these, separated by commas.")
@flag("--score", is_flag=True, help="Give the logprobs of the prompt's tokens; sample nothing.")
@flag("--start", type=int, help="With --score, the position of the first token to score.")
@flag("--top-logprobs", type=int, help="Also give this many of the likeliest tokens everywhere.")
@flag("--request-id", help="Repeating an id gives the first result again.")
@flag("--deadline-s", type=float, help="Fail after this long; an hour by default.")
@flag("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
@credential_flags
def command(
    job_id: str,
    token_ids: tuple[str, ...],
    pool_manager: str,
    credentials: Credentials,
    words: str | None,
    chat: bool,
    as_json: bool,
    score: bool,
    **options: Any,
) -> None:
    """Sample from a job. The prompt is TOKEN_IDS, separated by spaces or commas, or --text."""
    if bool(token_ids) == (words is not None):
        raise click.ClickException("give the prompt either as token ids or with --text")
    if chat and words is None:
        raise click.ClickException("--chat needs --text")
    prompt = _token_ids(" ".join(token_ids))
    options = _score_options(options) if score else _sample_options(options, as_json)
    tokenizer = None
    with Client(pool_manager, **asdict(credentials)) as client:
        job = client.get_job(job_id)
        if words is not None:
            require_transformers("--text")
            tokenizer = load_tokenizer(job.base_model, job.pool().base_commit)
            prompt = encode(tokenizer, words, chat=chat)
        if score:
            top: int = options.pop("top_logprobs")
            scores = _wait(job.score(prompt, top_logprobs=top, wait=False, **options))
            return _show_scores(scores, prompt, options["start"], as_json)
        result = _wait(job.sample(prompt, **options))
    answers = [
        tokenizer.decode(sequence.token_ids.tolist(), skip_special_tokens=True)
        if tokenizer is not None
        else " ".join(map(str, sequence.token_ids))
        for sequence in result.sequences
    ]
    if as_json:
        plain = asdict(result)
        if tokenizer is not None:
            for sequence, answer in zip(plain["sequences"], answers, strict=True):
                sequence["text"] = answer
        return click.echo(json.dumps(plain, default=_numbers))
    for sequence, answer in zip(result.sequences, answers, strict=True):
        heading = (
            f"[{sequence.index}] {len(sequence.token_ids)} tokens from {result.revision}, "
            f"{sequence.finish_reason}, logprob {sequence.logprobs.sum():.2f}"
        )
        click.echo(text.printable(heading), err=True)
        click.echo("\n".join(map(text.printable, answer.split("\n"))))
    return None


def _sample_options(options: dict[str, Any], as_json: bool) -> dict[str, Any]:
    if options.pop("start") is not None:
        raise click.ClickException("--start needs --score")
    if options["top_logprobs"] and not as_json:
        raise click.ClickException("--top-logprobs needs --json or --score")
    allowed = options["allowed_token_ids"]
    return options | {
        "json_schema": _text_or_file(options["json_schema"]),
        "grammar": _text_or_file(options["grammar"]),
        "choices": options["choices"] or None,
        "logit_bias": dict(map(_bias, options["logit_bias"])),
        "allowed_token_ids": None if allowed is None else _token_ids(allowed),
    }


def _score_options(options: dict[str, Any]) -> dict[str, Any]:
    context, kept = click.get_current_context(), ("revision", "request_id", "deadline_s")
    for each in context.command.params:
        sampling = each.name in options and each.name not in (*kept, "start", "top_logprobs")
        if (
            sampling
            and context.get_parameter_source(each.name or "") is not ParameterSource.DEFAULT
        ):
            raise click.ClickException(f"--score samples nothing, so it takes no {each.opts[0]}")
    counts = {name: options[name] or 0 for name in ("start", "top_logprobs")}
    return {name: options[name] for name in kept} | counts


def _show_scores(scores: Scores, prompt: list[int], start: int, as_json: bool) -> None:
    if as_json:
        return click.echo(json.dumps(asdict(scores), default=_numbers))
    rows = zip(scores.logprobs, scores.top_token_ids, scores.top_logprobs, strict=True)
    for position, (logprob, ids, logprobs) in enumerate(rows, start):
        top = (f"{id}:{each:.4f}" for id, each in zip(ids, logprobs, strict=True) if position)
        click.echo("\t".join([str(position), str(prompt[position]), f"{logprob:.4f}", *top]))
    return None


def _text_or_file(given: str | None) -> str | None:
    if given is None or not given.startswith("@"):
        return given
    try:
        return Path(given[1:]).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot read {given[1:]} as UTF-8 text: {error}") from None


def _bias(given: str) -> tuple[int, float]:
    token, _, bias = given.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise click.ClickException(f"--logit-bias takes ID=BIAS, not {given!r}") from None


def _token_ids(words: str) -> list[int]:
    return [_token_id(each) for each in words.replace(",", " ").split()]


def _token_id(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise click.ClickException(f"{word!r} is not a token id; pass text with --text") from None


def _wait(future: RequestFuture[T]) -> T:
    try:
        while True:
            try:
                return future.result(_EXPLAIN_EVERY_S)
            except WaitTimeout as waiting:
                click.echo(text.printable(waiting.metadata["why"]), err=True)
    finally:
        future.cancel()


def _numbers(array: np.ndarray[Any, Any]) -> list[Any]:
    """JSON has no NaN or infinity."""
    plain = array.astype(object)
    plain[~np.isfinite(array)] = None
    return list(plain.tolist())
