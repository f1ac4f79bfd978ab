"""Turns what a user types into token ids, with the model's own tokenizer."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

import click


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
