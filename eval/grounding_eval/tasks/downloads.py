"""Finds a built-in task's files: in GROUNDING_DATA, in the cache, or at their pinned address."""

import codecs
import csv
import gzip
import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from grounding_datasets import remote
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import cache_dir


@cache
def pinned_files() -> dict[str, dict[str, str]]:
    """`sha256` (empty where none is known) and `url`, by the file's path under `text/`."""
    with (Path(__file__).parent / "files.tsv").open(encoding="utf-8") as file:
        return {row["file"]: row for row in csv.DictReader(file, delimiter="\t")}


def find_file(name: str) -> Path:
    url, sha256 = pinned_files()[name]["url"], pinned_files()[name]["sha256"]
    # A hub may publish in another form, such as Parquet, than the usual local file has.
    published = str(Path(name).with_name(Path(name).name.partition(".")[0] + Path(url).suffix)) if not sha256 else name
    if data := os.environ.get("GROUNDING_DATA"):
        for path in (Path(data).expanduser() / "text" / spelling for spelling in (name, published)):
            if path.is_file():
                if not _matches(path, sha256):
                    raise GroundingError(f"{path} differs from the published file. Delete it, or fetch it from {url}.")
                return path
    path = cache_dir("text") / published
    if not path.is_file() or not _matches(path, sha256):
        try:
            remote.download(url, path, sha256)
        except remote.DownloadError as error:
            raise GroundingError(
                f"{error} Or fetch it elsewhere and save it as {path}, or as text/{published} in the folder that "
                "GROUNDING_DATA names."
            ) from error
    return path


def _matches(path: Path, sha256: str) -> bool:
    """A checkout on Windows changes line ends, and nothing that is read."""
    data = path.read_bytes()
    forms = (data, data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))
    return not sha256 or any(hashlib.sha256(form).hexdigest() == sha256 for form in forms)


def text_of(path: Path) -> str:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        return file.read()


def records(path: Path) -> list[dict[str, Any]]:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in text_of(path).split("\n") if line.strip()]


def tab_separated(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(text_of(path).split("\n"), delimiter="\t"))
