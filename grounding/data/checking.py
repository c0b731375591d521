"""`check`: audits shards, counting captions with the tokenizer that training will use."""

from collections.abc import Sequence
from typing import Any

from grounding_datasets.checking import TokenCounter, audit_shards
from grounding_datasets.common.files import StrPath


def check(
    shards: Sequence[StrPath] | StrPath,
    *,
    caption_field: str | None = None,
    tokenizer: str | None = None,
    max_tokens: int = 64,
    size: int = 224,
    sheet: StrPath | None = None,
) -> dict[str, Any]:
    """`samples` counts the usable ones, and `problems` lists every fault. Without `tokenizer`, lengths are in words."""
    return audit_shards(shards, caption_field, _counter(tokenizer) if tokenizer else None, max_tokens, size, sheet)


def _counter(name: str) -> TokenCounter:
    from grounding_encoders.tokenization import encode_plain, load_tokenizer  # These import torch.

    tokenizer = load_tokenizer(name)
    return lambda captions: [len(tokens) for tokens in encode_plain(tokenizer, captions)]
