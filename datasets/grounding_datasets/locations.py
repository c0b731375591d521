"""From what a user typed (file, folder, glob, brace pattern or URL) to shard files that can be read at any offset."""

import bz2
import glob
import gzip
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl

from braceexpand import braceexpand
from filelock import FileLock

from grounding_datasets import remote
from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.errors import GroundingError, UsageError, reason
from grounding_datasets.common.files import atomic, cache_dir, digest, file_stamp, is_litter, read_versioned

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_SHARDS = 100_000
MANIFEST = "pack.json"
MANIFEST_FORMAT = 1
# The parts of a query that let its bearer in, and are renewed: those of S3, Google Cloud, CloudFront and Azure too.
_CREDENTIAL = re.compile(
    r".*(sig|token|secret|password|credential|auth|expir|policy|hmac|(access|api)[_-]?key).*|x-(amz|goog)-.*"
    r"|key-pair-id|googleaccessid|s[etpvr]|spr|sk\w+",
    re.IGNORECASE,
)
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


class DamagedShard(GroundingError):
    """A shard cannot be read to its end."""


@dataclass(frozen=True)
class ShardFile:
    location: str = field(repr=False)  # may hold a secret
    version: str  # changes when the file does
    copied: bool  # remote or compressed, and so read from a plain copy in the cache

    @property
    def name(self) -> str:
        return public(self.location)

    @property
    def copy_path(self) -> Path:
        return cache_dir("shards") / f"{self.version}.tar"

    def open(self) -> IO[bytes]:
        """The uncompressed tar."""
        if not self.copied:
            return open(self.location, "rb")
        copy = self.copy_path
        try:
            os.utime(copy)
            return copy.open("rb")
        except FileNotFoundError:
            with FileLock(copy.with_suffix(".lock")):
                if not copy.exists():
                    self._make_copy(copy)
                file = copy.open("rb")
            remote.trim_cache(keep=copy)
            return file

    def _make_copy(self, copy: Path) -> None:
        with atomic(copy) as scratch:
            source = Path(self.location)
            if remote.is_remote(self.location):
                source = scratch
                remote.download(self.location, source)
            if decompress := _decompressor(source):
                try:
                    with atomic(scratch) as plain, decompress(source) as packed, plain.open("wb") as file:
                        shutil.copyfileobj(packed, file, 2**20)
                except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
                    raise DamagedShard(reason(error)) from error


def _decompressor(path: Path) -> Callable[..., Any] | None:
    """By content, because gzip data is often named `.tar`."""
    with path.open("rb") as file:
        start = file.read(10)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def public(location: str) -> str:
    """A path as it is, or an address without its password and signature."""
    return remote.without_secrets(location) if remote.is_remote(location) else location


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES) and not is_litter(os.path.basename(name))


def is_parquet_name(name: str) -> bool:
    return public(name).lower().endswith(".parquet")


def remote_identity(url: str) -> str:
    """Changes when the remote file does, and not when its password or its signature is renewed."""
    query = [pair for pair in parse_qsl(url.partition("?")[2], True) if not _CREDENTIAL.fullmatch(pair[0])]
    return digest(public(url), query, remote.version(url))


def parquet_copy(url: str) -> Path:
    """The cache's copy of a remote Parquet file."""

    def fetch(scratch: Path) -> None:
        remote.download(url, scratch)
        with scratch.open("rb") as file:
            file.seek(max(0, scratch.stat().st_size - 4))
            if file.read() != b"PAR1":
                raise GroundingError(f"{public(url)} is not a whole Parquet file. Check the address, and try again.")

    copy = ensure_cached(cache_dir("shards") / f"{remote_identity(url)}.parquet", fetch)
    remote.trim_cache(keep=copy)
    return copy


def expand(pattern: str) -> list[str]:
    """The paths or addresses that one pattern names, whether or not they exist."""
    if pattern.startswith("pipe:"):  # The command is not repeated, as it may hold a token.
        raise UsageError("'pipe:' would run a shell command, which grounding never does. Give the URL itself.")
    if os.path.exists(pattern):
        return [pattern]
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except ValueError as error:
        raise UsageError(f"The braces in '{pattern}' do not match. Write, say, train-{{000..009}}.tar.") from error
    if len(names) > MAX_SHARDS:
        raise UsageError(f"'{pattern}' names more than {MAX_SHARDS:,} files. Check the range.")
    return [match for name in names for match in _glob(name)]


def _glob(name: str) -> list[str]:
    if remote.is_http(name):
        return [name]
    if not remote.is_remote(name):
        matches = sorted(glob.glob(name, recursive=True))
        return [match for match in matches if not is_litter(os.path.basename(match) or "folder")] or [name]
    if (is_shard_name(name) or is_parquet_name(name)) and not glob.has_magic(name):
        return [name]

    def listing() -> list[str]:
        import fsspec

        store, path = fsspec.url_to_fs(name)
        found = store.glob(path) if glob.has_magic(name) else store.ls(path, detail=False)
        matches = list(filter(is_shard_name, found))
        if not matches:
            matches = list(filter(is_parquet_name, found if glob.has_magic(name) else store.find(path)))
        return sorted(map(store.unstrip_protocol, matches))

    return remote.retrying(name, listing) or [name]


def shards_in(folder: Path) -> list[str]:
    """Subfolders are not searched: they usually hold other splits."""
    names = {path.name for path in folder.iterdir() if is_shard_name(path.name)}
    if (folder / MANIFEST).exists():
        names.update(read_versioned(folder / MANIFEST, MANIFEST_FORMAT)["shards"])  # so that a lost one is missed
    return [str(folder / name) for name in sorted(names)]


def stored_plan(folder: Path) -> list[str]:
    """How `pack` read the source of a folder's shards, if it made them."""
    return read_versioned(folder / MANIFEST, MANIFEST_FORMAT).get("plan", []) if (folder / MANIFEST).exists() else []


def find_shards(patterns: Iterable[str]) -> tuple[list[ShardFile], dict[str, str]]:
    """The shards that exist, each once, and for every other one that was named, what is wrong."""
    locations: dict[str, str] = {}
    for name in (name for pattern in patterns for name in expand(pattern)):
        inside = shards_in(Path(name)) if os.path.isdir(name) else [name]
        if not inside:
            raise GroundingError(f"{name} holds no .tar shards. Name the folder that does, or run `grounding pack`.")
        for location in inside:
            locations.setdefault(location if remote.is_remote(location) else os.path.realpath(location), location)
    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(locations.values(), pool.map(_describe, locations.values()), strict=True))
    missing = {public(name): fault for name, fault in found.items() if isinstance(fault, str)}
    return [shard for shard in found.values() if isinstance(shard, ShardFile)], missing


def require_shards(patterns: Iterable[str]) -> list[ShardFile]:
    files, missing = find_shards(patterns)
    if missing:
        others = f" Shards missing in all: {len(missing)}." if len(missing) > 1 else ""
        raise GroundingError(next(iter(missing.values())) + others)
    return files


def _describe(location: str) -> ShardFile | str:
    try:
        if remote.is_remote(location):
            return ShardFile(location, remote_identity(location), copied=True)
        path = Path(location).absolute()
        return ShardFile(str(path), digest(file_stamp(path)), copied=_decompressor(path) is not None)
    except OSError as error:
        return f"Cannot open the shard {public(location)}: {error.strerror}. Restore it, or correct the path."
    except remote.DownloadError as error:
        return str(error)
