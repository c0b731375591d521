"""Reads the files of the example tasks that `datasets` has no loader for."""

import gzip
from pathlib import Path

from datasets import Dataset


def analogies(file: str, **metadata: object) -> dict[str, Dataset]:
    """Four words a line. A line that starts with a colon names a section."""
    lines = Path(file).read_text(encoding="utf-8").splitlines()
    items = [dict(zip("abcd", line.split(), strict=True)) for line in lines if line and not line.startswith(":")]
    return {"test": Dataset.from_list(items)}


def parallel_text(source: str, target: str, **metadata: object) -> dict[str, Dataset]:
    """Two gzipped files, whose lines translate each other."""

    def lines(file: str) -> list[str]:
        with gzip.open(file, "rt", encoding="utf-8") as text:
            return [line.strip() for line in text]

    return {"test": Dataset.from_dict({"source": lines(source), "target": lines(target)})}
