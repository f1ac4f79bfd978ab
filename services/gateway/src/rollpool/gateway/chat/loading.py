"""Reads a model's tokenizer and chat templates from a folder. No code of the model's is run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import grpc
from tokenizers import Tokenizer

from rollpool.common.errors import RollpoolError
from rollpool.gateway.chat.formats import FORMATS, THINK_MARKERS
from rollpool.gateway.chat.prompts import ChatModel
from rollpool.gateway.chat.sandbox import TemplateFailed
from rollpool.gateway.chat.template import Template
from rollpool.gateway.chat.vocabulary import Vocabulary

_MARKERS = [
    *(marker for format in FORMATS for marker in format.markers),
    *(marker for pair in THINK_MARKERS for marker in pair),
]


def load_model(folder: Path) -> ChatModel:
    """Blocks for seconds."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise many kinds, also the plain one
        raise _unusable(f"tokenizer cannot be loaded without remote code: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise _unusable("folder has no tokenizer.json")  # transformers made up an empty one
    sources = tokenizer.chat_template or {}
    if isinstance(sources, str):
        sources = {"default": sources}
    return build_model(backend, sources, tokenizer.special_tokens_map)


def build_model(
    tokenizer: Tokenizer, sources: Mapping[str, str], tokens: Mapping[str, str]
) -> ChatModel:
    """`sources` has the chat templates by name, and `tokens` has `bos_token` and the like."""
    vocabulary = Vocabulary(tokenizer, " ".join([*sources.values(), *_MARKERS]))
    try:
        templates = {
            name: Template(sources[name], vocabulary, tokens)
            for name in ("default", "tool_use")
            if name in sources
        }
    except TemplateFailed as error:
        raise _unusable(f"chat template is not valid: {error}") from error
    return ChatModel(vocabulary, templates.get("default"), templates.get("tool_use"))


def _unusable(cause: str) -> RollpoolError:
    message = f"The base model's {cause}"
    return RollpoolError(grpc.StatusCode.FAILED_PRECONDITION, "TOKENIZER_UNAVAILABLE", message)
