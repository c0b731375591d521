"""Writes samples as ordinary WebDataset shards. The same samples always give the same bytes."""

import io
import json
import tarfile
from collections.abc import Callable, Iterable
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


def write_shards(samples: Iterable[Sample], out: Path, plan: Callable[[], list[str]] = list) -> dict[str, int]:
    """Returns each shard's name and number of samples. Nothing appears in `out` until every shard is whole.

    `plan` says how the samples were found. It is asked once they have all been read.
    """
    counts: dict[str, int] = {}
    with atomic(out.resolve()) as scratch, ExitStack() as open_shard:
        scratch.mkdir()
        tar, name, size = None, "", 0
        for number, sample in enumerate(samples):
            if tar is None or counts[name] >= SAMPLES_PER_SHARD or size >= BYTES_PER_SHARD:
                open_shard.close()
                name, size = f"shard-{len(counts):06d}.tar", 0
                tar, counts[name] = open_shard.enter_context(tarfile.TarFile(scratch / name, "w")), 0
            # Other tools read the .txt as one caption, so it holds the first and the record holds all.
            record = json.dumps({"captions": sample.captions, "source": sample.source})
            parts = {sample.suffix: sample.image, "txt": sample.captions[0].encode(), "json": record.encode()}
            for suffix, data in sorted(parts.items()):
                tar.addfile(_member(f"{number:09d}.{suffix}", len(data)), io.BytesIO(data))
                size += len(data)
            counts[name] += 1
        open_shard.close()
        write_json(scratch / MANIFEST, {"format": MANIFEST_FORMAT, "shards": counts, "plan": plan()})
    return counts


def _member(name: str, size: int) -> tarfile.TarInfo:
    """The header that webdataset's own writer gives a member."""
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.uname, member.gname = size, 0o444, "bigdata", "bigdata"
    return member
