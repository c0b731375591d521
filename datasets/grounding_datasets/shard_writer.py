"""Writes samples as ordinary WebDataset shards. The same samples always give the same bytes."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from grounding_datasets.common.files import atomic, write_json
from grounding_datasets.locations import MANIFEST, MANIFEST_FORMAT

SAMPLES_PER_SHARD = 2000
BYTES_PER_SHARD = 500e6


@dataclass(frozen=True)
class Sample:
    image: bytes
    suffix: str
    captions: list[str]
    source: str  # the image's name in the data that was packed


def write_shards(samples: Iterable[Sample], out: Path) -> dict[str, int]:
    """Returns each shard's name and number of samples. Nothing appears in `out` until every shard is whole."""
    from webdataset import TarWriter  # It imports torch, which readers of shards need not wait for.

    counts: dict[str, int] = {}
    with atomic(out.resolve()) as scratch, ExitStack() as open_shard:
        scratch.mkdir()
        writer, name, size = None, "", 0
        for number, sample in enumerate(samples):
            if writer is None or counts[name] >= SAMPLES_PER_SHARD or size >= BYTES_PER_SHARD:
                open_shard.close()
                name, size = f"shard-{len(counts):06d}.tar", 0
                file = open_shard.enter_context((scratch / name).open("wb"))
                writer, counts[name] = open_shard.enter_context(TarWriter(file, encoder=False, mtime=0)), 0
            # Other tools read the .txt as one caption, so it holds the first and the record holds all.
            record = json.dumps({"captions": sample.captions, "source": sample.source})
            parts = {sample.suffix: sample.image, "txt": sample.captions[0].encode(), "json": record.encode()}
            size += writer.write({"__key__": f"{number:09d}", **parts})
            counts[name] += 1
        open_shard.close()
        write_json(scratch / MANIFEST, {"format": MANIFEST_FORMAT, "shards": counts})
    return counts
