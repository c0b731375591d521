"""Describes a study's data for its report and its audits."""

import base64
import io
import platform
from importlib.metadata import version
from typing import Any

from grounding.data.duplicates import find_shared
from grounding.data.sources import Split
from grounding_datasets.images import thumbnail
from grounding_datasets.shards import Shards
from grounding_eval.leaks import LeakAudit

_EXAMPLES = 12


def describe_inputs(splits: dict[str, Split], audit: LeakAudit) -> dict[str, Any]:
    train = splits["train"]
    return {
        "data": {name: _describe(split, train) for name, split in splits.items() if len(split.pooled)},
        "leaks": audit.findings(),
        "examples": _examples(train.pooled),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("grounding", "torch", "transformers", "timm", "open_clip_torch", "pillow")},
    }


def _describe(split: Split, train: Split) -> dict[str, Any]:
    shards = split.pooled
    record = {"shards": len(shards.shards), "samples": len(shards), "captions": shards.caption_count}
    reading = {"skipped": len(split.skipped), "skipped_examples": split.skipped[:20], "plans": split.plans}
    if split is train:
        return record | reading | {"also_in_train": 0}
    same, copied = (int(found.sum()) for found in find_shared(shards, train.pooled))
    return record | reading | {"also_in_train": same + copied, "resized_copies": copied}


def _examples(shards: Shards) -> list[dict[str, str]]:
    examples = []
    for shard, row in Shards([shard for shard in shards.shards if len(shard)][:4]).spread(_EXAMPLES):
        jpeg = io.BytesIO()
        thumbnail(shard.image(row), 128).save(jpeg, "JPEG", quality=85, comment=b"")
        examples.append({"caption": shard.captions(row)[0], "jpeg": base64.b64encode(jpeg.getvalue()).decode()})
    return examples
