"""Downloads from http(s), `hf://` and other fsspec stores: retried, verified, and kept in a cache of limited size."""

import contextlib
import http.client
import os
import re
import shutil
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from grounding_datasets.common.errors import GroundingError, UsageError, reason
from grounding_datasets.common.files import atomic, cache_dir, file_sha256

T = TypeVar("T")

RETRY_PAUSES = (0.5, 2.0, 6.0)
TIMEOUT_SECONDS = 60
DEFAULT_CACHE_GB = 50


class DownloadError(GroundingError):
    """A remote file could not be fetched whole."""


def is_remote(location: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", location) is not None


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_secrets(text: str) -> str:
    """Drop the passwords and signed queries of any URL in `text`."""
    return re.sub(r"(\w+://)(?:[^/\s@]*@)?([^\s?]*)(?:\?[^\s\"']*)?", r"\1\2", text)


def retrying(url: str, action: Callable[[], T]) -> T:
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return action()
        except Exception as error:  # Each store's client has exceptions of its own.
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429)
            final = refused or isinstance(error, FileNotFoundError | PermissionError | ImportError | ValueError)
            pause = None if final else next(pauses, None)
            if pause is None:
                cause = "no such file" if isinstance(error, FileNotFoundError) else reason(error)
                message = f"Cannot fetch {url} ({cause}). Check the address and the connection."
                raise DownloadError(without_secrets(message)) from error
            time.sleep(pause)


def version(url: str) -> str:
    """Something that changes when the remote file does. Raises if there is no such file."""

    def ask() -> str:
        if is_http(url):
            # GET without reading the body: signed addresses refuse HEAD.
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as reply:
                return str([reply.headers[name] for name in ("ETag", "Content-Length", "Last-Modified")])
        import fsspec

        store, path = fsspec.url_to_fs(url)
        info = store.info(path)
        fields = ("size", "blob_id", "ETag", "etag", "md5Hash", "mtime", "LastModified", "created")
        return str([info.get(name) for name in fields])

    return retrying(url, ask)


def download(url: str, target: Path, sha256: str | None = None) -> None:
    """`target` appears only once it is whole."""

    def attempt() -> None:
        with atomic(target) as scratch:
            if is_http(url):
                with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as reply, scratch.open("wb") as file:
                    shutil.copyfileobj(reply, file, 2**20)
                    if reply.length:  # Bytes announced and never sent.
                        raise http.client.HTTPException("the reply was cut off")
            else:
                import fsspec

                store, path = fsspec.url_to_fs(url)
                store.get_file(path, str(scratch))
                if scratch.stat().st_size != store.size(path):
                    raise OSError("the reply was cut off")
            if sha256 and file_sha256(scratch) != sha256:
                raise OSError("its checksum is not the expected one")

    retrying(url, attempt)


def trim_cache(keep: Path) -> None:
    """Delete the least recently used shard copies until they fit in GROUNDING_CACHE_GB."""
    try:
        room = float(os.environ.get("GROUNDING_CACHE_GB", DEFAULT_CACHE_GB)) * 1e9
    except ValueError as error:
        raise UsageError("GROUNDING_CACHE_GB must be a number of gigabytes, such as 50.") from error
    copies = []
    for path in cache_dir("shards").glob("*.tar"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            copies.append((path.stat(), path))
    for status, path in sorted(copies, key=lambda copy: -copy[0].st_mtime_ns):
        room -= status.st_size
        if room < 0 and path != keep:
            path.unlink(missing_ok=True)
