"""Text for the commands: a model's tokenizer, and users' words made safe for a terminal."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

import click
from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """Shows every string as it is, never as markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def printable(text: str) -> str:
    """One line, with control characters spelt out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def require_transformers(purpose: str) -> None:
    if find_spec("transformers") is None:
        raise click.ClickException(f"{purpose} needs transformers: pip install 'rollpool[local]'")


def load_tokenizer(model: str, commit: str = "") -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            model, revision=commit or None, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise click.ClickException(f"cannot load the tokenizer of {model}: {cause}") from None


def encode(tokenizer: Any, *turns: str, chat: bool) -> list[int]:
    """The user has the first turn, and every other one."""
    if not chat:
        return list(tokenizer.encode("\n".join(turns)))
    if not tokenizer.chat_template:
        raise click.ClickException("the model's tokenizer has no chat template")
    talk = [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(turns)]
    return list(tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False))
