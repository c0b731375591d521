"""`check`: audits shards or unpacked data, counting captions with the tokenizer that training will use."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from grounding_datasets.checking import TokenCounter, audit_shards
from grounding_datasets.columns import Columns
from grounding_datasets.common.files import StrPath, as_strings
from grounding_datasets.packing import Packer
from grounding_datasets.shard_index import Problem
from grounding_datasets.source_plan import plan_source


def check(
    shards: Sequence[StrPath] | StrPath,
    *,
    split: str | None = None,
    caption_field: str | None = None,
    tokenizer: str | None = None,
    max_tokens: int = 64,
    size: int = 224,
    sheet: StrPath | None = None,
) -> dict[str, Any]:
    """Audit shards, or anything that `pack` takes without options, which is packed into the cache.

    `samples` counts the usable ones, and `problems` lists every fault. Without `tokenizer`, lengths are in words.
    """
    locations, lines, problems = [], [], []
    for source in as_strings(shards):
        plan = plan_source(source, Columns())
        if plan.is_shards:
            if split:  # An audit may cover all splits at once.
                plan.choose(split)
            locations += plan.locations
            lines += plan.describe()
        else:
            packed = Packer(plan, split=split).into_cache()
            locations.append(str(packed.folder))
            lines += packed.plan
            problems += [Problem("rejected", plan.source, None, f"{row.where}: {row.reason}.") for row in packed.faults]
    audit = audit_shards(locations, caption_field, _counter(tokenizer) if tokenizer else None, max_tokens, size, sheet)
    return {"plan": lines} | audit | {"problems": [*map(asdict, problems), *audit["problems"]]}


def _counter(name: str) -> TokenCounter:
    from grounding_encoders.tokenization import encode_plain, load_tokenizer  # These import torch.

    tokenizer = load_tokenizer(name)
    return lambda captions: [len(tokens) for tokens in encode_plain(tokenizer, captions)]
