"""The one place that knows how Hugging Face checkpoints name their tensors."""

from collections.abc import Collection

EMBEDDING_MODULES = ("embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embeddings")
# Constants that older releases of transformers saved, and that engines compute for themselves.
BUFFER_SUFFIXES = (".rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")


def plain(name: str) -> str:
    """GPT-2 and BLOOM are published without the prefix that transformers saves them with."""
    return name.removeprefix("transformer.")


def is_buffer(name: str) -> bool:
    return name.endswith(BUFFER_SUFFIXES)


def is_embedding(name: str) -> bool:
    return f".{name}".endswith(tuple(f".{module}.weight" for module in EMBEDDING_MODULES))


def head_name(embedding: str) -> str:
    """The name of the output head that belongs with this embedding."""
    outer, nested, _ = embedding.partition(".model.")
    return f"{outer}.lm_head.weight" if nested else "lm_head.weight"


def prefix_hint(unknown: Collection[str], known: Collection[str]) -> str:
    """Names the part that a wrapper (DDP, FSDP, torch.compile) added, if that is the cause."""
    parts = min(unknown).split(".")[:32]
    for length in range(1, len(parts)):
        for start in range(len(parts) - length):
            if ".".join(parts[:start] + parts[start + length :]) in known:
                extra = ".".join(parts[start : start + length])
                return f" It would match without '{extra}.': unwrap the model before saving."
    return ""
