"""`rollpool sample`: one request from a shell. Ctrl-C cancels it."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Any

import click
import numpy as np

from rollpool import Client, Result, SampleFuture, WaitTimeout
from rollpool.cli import text
from rollpool.common.credentials import Credentials
from rollpool.common.service import credential_flags, flag, pool_manager_flag

# A wait of this length is explained.
_EXPLAIN_EVERY_S = 5.0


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
    **options: Any,
) -> None:
    """Sample from a job. The prompt is TOKEN_IDS, separated by spaces or commas, or --text."""
    if bool(token_ids) == (words is not None):
        raise click.ClickException("give the prompt either as token ids or with --text")
    if chat and words is None:
        raise click.ClickException("--chat needs --text")
    prompt = [_token_id(each) for each in " ".join(token_ids).replace(",", " ").split()]
    tokenizer = None
    with Client(pool_manager, **asdict(credentials)) as client:
        job = client.get_job(job_id)
        if words is not None:
            text.require_transformers("--text")
            tokenizer = text.load_tokenizer(job.base_model, job.pool().base_commit)
            prompt = text.encode(tokenizer, words, chat=chat)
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
        click.echo(json.dumps(plain, default=_numbers))
        return
    for sequence, answer in zip(result.sequences, answers, strict=True):
        heading = (
            f"[{sequence.index}] {len(sequence.token_ids)} tokens from {result.revision}, "
            f"{sequence.finish_reason}, logprob {sequence.logprobs.sum():.2f}"
        )
        click.echo(text.printable(heading), err=True)
        click.echo("\n".join(map(text.printable, answer.split("\n"))))


def _token_id(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise click.ClickException(f"{word!r} is not a token id; pass text with --text") from None


def _wait(future: SampleFuture) -> Result:
    try:
        while True:
            try:
                return future.result(_EXPLAIN_EVERY_S)
            except WaitTimeout as waiting:
                click.echo(text.printable(waiting.message.partition("; ")[2]), err=True)
    finally:
        future.cancel()


def _numbers(array: np.ndarray[Any, Any]) -> list[Any]:
    """JSON has no NaN or infinity."""
    return [each if math.isfinite(each) else None for each in array.tolist()]
