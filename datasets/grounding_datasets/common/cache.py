"""Cache entries, files or folders, that are made on first use and made again when damaged.

A seal beside each entry records its files' sizes, times and checksums. An untouched entry need not be read.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from grounding_datasets.common.files import atomic, file_sha256, remove, write_json


def ensure_cached(entry: Path, make: Callable[[Path], object]) -> Path:
    """Return `entry`, once it is whole. If it is missing or damaged, one process calls `make(scratch)` to write it."""
    if not is_cached(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f"{entry.name}.lock")):
            if not is_cached(entry):
                remove(entry)
                with atomic(entry) as scratch:
                    make(scratch)
                write_json(_seal_path(entry), {"stamps": _stamps(entry), "checksums": _checksums(entry)})
    return entry


def is_cached(entry: Path) -> bool:
    """Whether the entry is as `ensure_cached` left it."""
    try:
        seal, stamps = json.loads(_seal_path(entry).read_bytes()), _stamps(entry)
        if seal["stamps"] == stamps:
            return entry.exists()
        if seal["checksums"] != _checksums(entry):
            return False
    except (OSError, ValueError, LookupError, TypeError):
        return False
    with suppress(OSError):  # It was only copied or touched. A read-only cache is hashed each time.
        write_json(_seal_path(entry), seal | {"stamps": stamps})
    return True


def _seal_path(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.seal")


def _files(entry: Path) -> dict[str, Path]:
    return {str(path.relative_to(entry)): path for path in [entry, *entry.rglob("*")] if path.is_file()}


def _stamps(entry: Path) -> dict[str, list[int]]:
    return {name: [path.stat().st_size, path.stat().st_mtime_ns] for name, path in _files(entry).items()}


def _checksums(entry: Path) -> dict[str, str]:
    return {name: file_sha256(path) for name, path in _files(entry).items()}
