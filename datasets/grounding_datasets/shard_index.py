"""One pass over a shard that finds every usable pair and every fault.

Every image is decoded here, before any training, so all arms agree on which samples exist. The result is a cached
Arrow table that is memory-mapped: any sample can be read directly, and processes share the pages.
"""

import hashlib
import json
import tarfile
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from grounding_datasets import images
from grounding_datasets.captions import TEXT_SUFFIXES, BadCaption, clean_captions, sidecar_captions
from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.errors import reason
from grounding_datasets.common.files import cache_dir, digest, is_litter
from grounding_datasets.locations import DamagedShard, ShardFile
from grounding_datasets.splits import split_places

INDEX_VERSION = 3
MAX_TEXT_MEMBER_BYTES = 2**20
NO_CAPTIONS = "\0"  # as the caption field: every image is a sample, and no caption is read
CLASS_NUMBERS = "\0cls"  # as the caption field: the caption is what the .cls member holds
SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "image_id": pa.int64(),
        "captions": pa.list_(pa.string()),
    }
)
_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE
_MAX_PADDING_BYTES = 2**20


@dataclass(frozen=True)
class Problem:
    kind: str
    shard: str
    key: str | None
    message: str


def image_id(data: bytes) -> int:
    """Equal for equal files."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def index_path(shard: ShardFile, caption_field: str | None) -> Path:
    return cache_dir("indexes") / f"{digest(INDEX_VERSION, shard.version, caption_field)}.arrow"


def write_index(path: Path, rows: list[dict[str, Any]], notes: dict[str, Any]) -> None:
    notes = notes | {
        "content": digest([(row["image_id"], row["captions"]) for row in rows]),
        "images": digest([row["image_id"] for row in rows]),
    }
    schema = SCHEMA.with_metadata({"notes": json.dumps(notes)})
    with pa.ipc.new_file(str(path), schema) as writer:
        writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))


def read_index(path: Path) -> tuple[pa.RecordBatch, dict[str, Any]]:
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).get_batch(0)
    return table, json.loads(table.schema.metadata[b"notes"])


def build_index(shard: ShardFile, caption_field: str | None) -> Problem | None:
    """Write the shard's index, or say why it is damaged."""

    def make(scratch: Path) -> None:
        shard.copy_path.unlink(missing_ok=True)  # Without an index, damage to an earlier copy would not show.
        with shard.open() as file:
            rows, problems, suffixes = _scan(file, shard.name, caption_field)
        splits = sorted(set(split_places(row["key"] for row in rows).values()))
        write_index(scratch, rows, {"problems": list(map(asdict, problems)), "suffixes": suffixes, "splits": splits})

    try:
        ensure_cached(index_path(shard, caption_field), make)
    except (DamagedShard, tarfile.TarError) as error:
        message = f"The shard {shard.name} is damaged ({reason(error)}). Copy or download it again."
        return Problem("damaged", shard.name, None, message)
    return None


def _members(file: IO[bytes]) -> list[tarfile.TarInfo]:
    """`tarfile` stops silently at a cut or corrupt header, so the end of the archive is checked here."""
    with tarfile.open(fileobj=file, mode="r:", errors="backslashreplace") as tar:
        members = tar.getmembers()
        file.seek(tar.offset)
        rest = file.read(_MAX_PADDING_BYTES + _END_MARKER_BYTES + 1)
        if len(rest) < _END_MARKER_BYTES:
            raise DamagedShard("it is cut off before its end marker")
        if rest.strip(b"\0") or len(rest) > _MAX_PADDING_BYTES + _END_MARKER_BYTES:
            raise DamagedShard(f"what follows byte {tar.offset:,} is unreadable")
    # tar stores the second of two hard-linked files as a pointer to the first.
    by_name = {member.name: member for member in members if member.isreg()}
    for member in members:
        if member.islnk() and (target := by_name.get(member.linkname)):
            member.offset_data, member.size = target.offset_data, target.size
    return [member for member in members if not member.isdir() and not is_litter(member.name)]


def _scan(
    file: IO[bytes], shard: str, caption_field: str | None
) -> tuple[list[dict[str, Any]], list[Problem], Counter[str]]:
    samples: dict[str, dict[str, list[tarfile.TarInfo]]] = defaultdict(lambda: defaultdict(list))
    for member in _members(file):
        # The key ends at the last dot, so that `a.1.jpg` and `a.2.jpg` stay apart.
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, suffix = name.rpartition(".") if "." in name else (name, "", "")
        samples[folder + slash + stem][suffix.lower()].append(member)

    rows, problems = [], []
    for key, parts in samples.items():
        if not any(suffix in parts for suffix in (*images.SUFFIXES, *TEXT_SUFFIXES, "json")):
            continue
        folder, slash, name = key.rpartition("/")
        if not _is_pair(parts) and _is_pair(samples.get(folder + slash + name.partition(".")[0], {})):
            continue  # As webdataset has it, `0.seg.png` is a field of the sample `0`.
        row, fault = _read_sample(file, parts, caption_field)
        if row:
            rows.append({"key": key, **row})
        else:
            problems.append(Problem(fault[0], shard, key, f"{shard}, sample {key}: {fault[1]}."))
    return rows, problems, Counter(suffix for parts in samples.values() for suffix in parts)


def _is_pair(suffixes: Container[str]) -> bool:
    kinds = images.SUFFIXES, (*TEXT_SUFFIXES, "json", "cls")
    return all(any(suffix in suffixes for suffix in kind) for kind in kinds)


def _read_sample(
    file: IO[bytes], parts: dict[str, list[tarfile.TarInfo]], caption_field: str | None
) -> tuple[dict[str, Any] | None, tuple[str, str]]:
    """The sample's row, or else the kind and description of its fault."""

    def read(suffixes: tuple[str, ...], limit: int, error: type[Exception]) -> tuple[int, bytes] | None:
        member = next((parts[suffix][0] for suffix in suffixes if suffix in parts), None)
        if member is None:
            return None
        if member.size > limit:
            raise error(f"{member.name} is larger than {limit // 2**20} MiB")
        file.seek(member.offset_data)
        return member.offset_data, file.read(member.size)

    if repeated := [members[0].name for members in parts.values() if len(members) > 1]:
        return None, ("duplicate", f"the member {repeated[0]} is there twice, so the pairing is uncertain")
    try:
        image = read(images.SUFFIXES, images.MAX_IMAGE_BYTES, images.BadImage)
        if image is None:
            return None, ("orphan", "it has no image")
        captions = []
        if caption_field != NO_CAPTIONS:
            is_class = caption_field == CLASS_NUMBERS
            suffixes = (("cls",), ()) if is_class else (TEXT_SUFFIXES, ("json",))
            text, record = (read(names, MAX_TEXT_MEMBER_BYTES, BadCaption) for names in suffixes)
            found = _find_captions(text and text[1], record and record[1], None if is_class else caption_field)
            if found is None:
                return None, ("orphan", "it has no .cls member" if is_class else "it has no caption")
            captions = clean_captions(found)
        offset, data = image
        images.decode(data, at_least=1)
    except BadCaption as error:
        return None, ("bad_caption", str(error))
    except images.BadImage as error:
        return None, ("bad_image", f"the image is unusable: {error}")
    return {"offset": offset, "size": len(data), "image_id": image_id(data), "captions": captions}, ("", "")


def _find_captions(text: bytes | None, record: bytes | None, caption_field: str | None) -> Any:
    try:
        fields = json.loads(record) if record else {}
        lines = None if text is None or caption_field else text.decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        raise BadCaption(f"its text or JSON is not valid UTF-8 or cannot be parsed ({reason(error)})") from error
    return sidecar_captions(lines, fields, caption_field)
