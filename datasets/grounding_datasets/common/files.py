"""Where files are kept, and how they are read and written safely."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import ftfy

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.logs import log
from grounding_datasets.common.secrets import without_secrets_in

_warn_once = cache(log.warning)

# As `atomic` names them. The ending is that of a temporary folder named after one.
_SCRATCH_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial(\w+\.partial)?")
# What Western European text lacks, and text in another code page has when it is read as Windows-1252. Statistical
# detectors misjudge short files both ways.
_NOT_WESTERN = re.compile(
    r"""[^\x00-\x7f\xa0-\xa3\xa7\xa9-\xab\xad\xae\xb0-\xb5\xb7\xba-\xef\xf1-\xfc\xffœ€™•…„\u2013\u2014\u2018-\u2019“”]
    | [ðýþ] | [À-ÿ]{3} | \b[À-ÿ]{2}\b  # Turkish, Baltic, and whole words in another alphabet
    | [ìù][a-z] | õ(?!e) | œ(?![ui]) | ñ(?![aeiouáéíóú]) | è[aeiouk]  # Czech, Hungarian and Polish letters
    | (?<!\d)[£¼¾³ºª][a-z] | [a-z][¿¾] | [a-ln-z]³
    | (?-i:Ã[^\x00-\x7f]) | â€  # UTF-8 with stray bytes
    """,
    re.IGNORECASE | re.VERBOSE,
)

StrPath = str | os.PathLike[str]


class NotARecord(GroundingError):
    """A file that should be one of our JSON records is missing, damaged, or another program's."""


def as_strings(paths: Iterable[StrPath] | StrPath) -> list[str]:
    """One path or several, as a list."""
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def cache_dir(kind: str) -> Path:
    """A folder for things that can be made again. Users' data folders are never written to."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "grounding"
    folder = Path(os.environ.get("GROUNDING_CACHE") or default).expanduser().absolute() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def expand_variables(path: str) -> str:
    """Replace `${NAME}` and a leading `~`."""

    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise UsageError(f"{path} refers to {match[1]}, which is not set. Set it, or give the full path.")
        return os.environ[match[1]]

    return os.path.expanduser(re.sub(r"\$\{(\w+)\}", value, path))


def digest(*parts: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does. The change time catches edits that keep the size and modification time."""
    status = path.stat()
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `path` only if the block finishes.

    Its files get the permissions of any new file there, though safetensors makes its own private.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.touch(exist_ok=False)  # os.umask cannot be read without changing it for every thread.
        mode = scratch.stat().st_mode
        scratch.unlink()
        yield scratch
        for written in [scratch, *scratch.rglob("*")]:
            if written.is_file() and not written.is_symlink():
                with suppress(OSError):  # Some file systems have no permissions.
                    written.chmod(mode)
                with written.open("ab") as file:
                    os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        remove(scratch)


def remove_unfinished(folder: Path) -> None:
    """Delete what `atomic` was writing there when its process was killed. The caller must be the only writer."""
    for path in folder.glob(".*.partial"):
        if _SCRATCH_NAME.fullmatch(path.name):
            remove(path)


def remove(path: Path) -> None:
    """Delete a file or a folder that grounding wrote, if it is there."""
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def require_unused(folder: Path) -> None:
    """Before `atomic` makes a folder: only a missing or empty one can be replaced."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or os.path.ismount(folder)):
        raise GroundingError(f"{folder} is already in use, and nothing is ever overwritten. Name a new folder.")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    """Store a record. Records get shared, so it holds no secret, and the home folder is written as `~`."""
    write_text(path, json.dumps(without_secrets_in(value), indent=1, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, allow_nan=False, separators=(",", ":")) + "\n" for row in rows)


def read_text(path: Path) -> str:
    """A user's text file, with `\\n` line ends. It must be Unicode, or Western European."""
    try:
        text, encoding = ftfy.guess_bytes(path.read_bytes())
    except OSError as error:
        raise GroundingError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise GroundingError(f"{path} is not readable text. Save it as UTF-8.") from error
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not encoding.startswith("utf"):
        if odd := _NOT_WESTERN.search(text):
            line = text.count("\n", 0, odd.start()) + 1
            raise GroundingError(
                f"{path}, line {line}: the encoding is neither UTF-8 nor Western European (Windows-1252), and the file "
                "does not say which code page it is in. Save it as UTF-8 (in Excel, as CSV UTF-8)."
            )
        _warn_once(f"{path} is not Unicode and was read as Western European. If that is wrong, save it as UTF-8.")
    return text


def parse_json(text: str) -> Any:
    """`json.loads`, but every fault is a JSONDecodeError."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
        raise json.JSONDecodeError(cause, text, 0) from None


def read_json(path: Path) -> Any:
    try:
        return parse_json(read_text(path))
    except json.JSONDecodeError as error:
        raise GroundingError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend the file.") from error


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our own JSON records, unless a later release wrote it. Its top-level paths are usable again."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError) as error:
        raise NotARecord(f"{path} is missing or is not valid JSON. Restore it, or make its folder again.") from error
    except OSError as error:
        raise GroundingError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise NotARecord(f"{path} has no format number, so grounding did not write it. Check the folder.")
    if record["format"] > newest:
        raise GroundingError(f"{path} has format {record['format']}; this release reads {newest}. Upgrade grounding.")
    paths = {key: value for key, value in record.items() if isinstance(value, str) and value.startswith("~/")}
    return record | {key: os.path.expanduser(value) for key, value in paths.items()}


def is_litter(name: str) -> bool:
    """Whether a path is one that an operating system or an editor left beside the data."""
    parts = name.replace("\\", "/").lower().split("/")
    return (
        parts[-1].startswith(".")
        or parts[-1] in ("thumbs.db", "desktop.ini")
        or any(part in ("__macosx", "@eadir", "$recycle.bin", ".ipynb_checkpoints", ".git") for part in parts)
    )
