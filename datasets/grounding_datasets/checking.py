"""`check`: an audit of shards, with a contact sheet of what the model will see."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.files import StrPath, atomic, cache_dir, digest
from grounding_datasets.common.progress import chunks
from grounding_datasets.images import thumbnail
from grounding_datasets.shard_index import Problem
from grounding_datasets.shards import Shards, survey

_SHEET_COLUMNS, _SHEET_ROWS, _TILE, _CAPTION_HEIGHT = 6, 4, 224, 56
TokenCounter = Callable[[list[str]], list[int]]


def audit_shards(
    patterns: Sequence[str],
    caption_field: str | None,
    count_tokens: TokenCounter | None,
    max_tokens: int,
    size: int,
    sheet: StrPath | None,
) -> dict[str, Any]:
    """Counts, caption lengths and every fault of the shards. Saves the contact sheet."""
    if not 1 <= size <= 4096 or max_tokens < 3:
        raise UsageError("The size must be from 1 to 4,096 pixels, and the most tokens at least 3.")
    if sheet and Path(sheet).exists():
        raise UsageError(f"{sheet} exists, and nothing is ever overwritten. Name a new .png file.")
    shards, problems = survey(patterns, caption_field)
    for shard in shards.shards:
        if not len(shard):
            problems.append(Problem("no_pairs", shard.file.name, None, Shards([shard]).why_empty()))
    result = {"shards": len(shards.shards), "samples": len(shards), "captions": shards.caption_count}
    details: dict[str, Any] = {
        "caption_lengths": None,
        "repeated_images": 0,
        "repeated_captions": 0,
        "contact_sheet": None,
    }
    if len(shards):
        lengths, hashes = [], []
        for captions in chunks(shards.all_captions(), 10_000):
            lengths.append(np.array((count_tokens or _count_words)(captions), np.int32))
            hashes.append(np.array([hash(caption) for caption in captions]))
        length = np.concatenate(lengths)
        path = Path(sheet) if sheet else cache_dir("sheets") / f"{digest(shards.digest, size)}.png"
        with atomic(path) as scratch:
            _contact_sheet(shards, size).save(scratch, "PNG", compress_level=1)
        details = {
            "caption_lengths": {
                "unit": "tokens" if count_tokens else "words",
                "median": int(np.median(length)),
                "longest": int(length.max()),
                "max_tokens": max_tokens,
                "truncated": int((length > max_tokens - 2).sum()),  # The start and end tokens count.
            },
            "repeated_images": len(shards) - len(np.unique(np.concatenate([s.image_ids for s in shards.shards]))),
            "repeated_captions": len(length) - len(np.unique(np.concatenate(hashes))),
            "contact_sheet": str(path),
        }
    return result | details | {"problems": [asdict(problem) for problem in problems + shards.problems]}


def _count_words(captions: list[str]) -> list[int]:
    """No tokenizer makes fewer tokens."""
    return [caption.count(" ") + 1 for caption in captions]


def _contact_sheet(shards: Shards, size: int) -> Image.Image:
    # From few shards, because a remote one may have to be fetched again.
    filled = [shard for shard in shards.shards if len(shard)]
    samples = Shards(filled[:: -(-len(filled) // _SHEET_COLUMNS)]).spread(_SHEET_COLUMNS * _SHEET_ROWS)
    rows = -(-len(samples) // _SHEET_COLUMNS)
    sheet = Image.new("RGB", (_SHEET_COLUMNS * (_TILE + 8), rows * (_TILE + _CAPTION_HEIGHT)), "white")
    for number, (shard, row) in enumerate(samples):
        x, y = number % _SHEET_COLUMNS * (_TILE + 8) + 4, number // _SHEET_COLUMNS * (_TILE + _CAPTION_HEIGHT) + 4
        seen = thumbnail(shard.image(row), size)
        sheet.paste(seen.resize((_TILE, _TILE), Image.Resampling.NEAREST), (x, y))
        caption = textwrap.fill(shard.captions(row)[0], 38, max_lines=3)
        ImageDraw.Draw(sheet).multiline_text((x, y + _TILE + 2), caption, "black", spacing=2, font_size=12)
    return sheet
