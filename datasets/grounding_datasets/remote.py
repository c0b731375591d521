"""Downloads from http(s), `hf://` and other fsspec stores: retried, verified, and kept in a cache of limited size."""

import base64
import contextlib
import http.client
import os
import re
import shutil
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from grounding_datasets.common.errors import GroundingError, UsageError, reason
from grounding_datasets.common.files import atomic, cache_dir, file_sha256
from grounding_datasets.common.secrets import without_secrets as without_secrets

T = TypeVar("T")

RETRY_PAUSES = (0.5, 2.0, 6.0)
TIMEOUT_SECONDS = 60
DEFAULT_CACHE_GB = 50
_FINAL_ERRORS = (FileNotFoundError, PermissionError, ImportError, ValueError, http.client.InvalidURL)


class DownloadError(GroundingError):
    """A remote file could not be fetched whole."""


def is_remote(location: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", location) is not None


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def retrying(url: str, action: Callable[[], T]) -> T:
    """The result of `action`, which is tried again after a fault that may pass."""
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return action()
        except Exception as error:  # Each store's client has exceptions of its own.
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429)
            final = refused or isinstance(error, _FINAL_ERRORS)
            pause = None if final else next(pauses, None)
            if pause is None:
                raise _failure(url, error) from None  # The library's error may quote the signature.
            time.sleep(pause)


def _failure(url: str, error: Exception) -> DownloadError:
    cause, remedy = reason(error), "Check the address and the connection."
    if isinstance(error, FileNotFoundError):
        cause = "no such file"
    elif isinstance(error, http.client.InvalidURL):
        cause = "the address has a space or a bad port"
    elif isinstance(error, urllib.error.HTTPError) and error.code in (401, 403):
        remedy = "Give the address with a valid signature or password; a stored config holds neither."
    public = without_secrets(url.replace(" ", "%20"))
    return DownloadError(f"Cannot fetch {public} ({cause}). {remedy}")


def _open_http(url: str) -> http.client.HTTPResponse:
    """Send a GET request. urllib would take a login for a part of the host's name."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    return urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)


def version(url: str) -> str:
    """Something that changes when the remote file does. Raises if there is no such file."""

    def ask() -> str:
        if is_http(url):
            # GET without reading the body: signed addresses refuse HEAD.
            with _open_http(url) as reply:
                return str([reply.headers[name] for name in ("ETag", "Content-Length", "Last-Modified")])
        import fsspec

        store, path = fsspec.url_to_fs(url)
        info = store.info(path)
        fields = ("size", "blob_id", "ETag", "etag", "md5Hash", "mtime", "LastModified", "created")
        return str([info.get(name) for name in fields])

    return retrying(url, ask)


def download(url: str, target: Path, sha256: str | None = None) -> None:
    """Fetch `url` into `target`, which appears only once it is whole."""

    def attempt() -> None:
        with atomic(target) as scratch:
            if is_http(url):
                with _open_http(url) as reply, scratch.open("wb") as file:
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
    # Only names that `digest` gives: GROUNDING_CACHE may be a folder that has the user's own `shards`.
    for path in (
        path for suffix in (".tar", ".parquet") for path in cache_dir("shards").glob("[0-9a-f]" * 20 + suffix)
    ):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            copies.append((path.stat(), path))
    for status, path in sorted(copies, key=lambda copy: -copy[0].st_mtime_ns):
        room -= status.st_size
        if room < 0 and path != keep:
            path.unlink(missing_ok=True)
