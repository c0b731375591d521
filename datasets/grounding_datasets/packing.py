"""`pack`: captioned images in any common form become WebDataset shards, with every row accounted for."""

import io
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image

from grounding_datasets import images, remote
from grounding_datasets.captions import BadCaption, clean_captions
from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import (
    StrPath,
    atomic,
    cache_dir,
    digest,
    file_stamp,
    read_text,
    require_unused,
    write_jsonl,
)
from grounding_datasets.common.logs import log
from grounding_datasets.common.progress import bar, chunks, core_count
from grounding_datasets.importers import Columns, Entry, Rejected, files_under, is_image_name, read_source
from grounding_datasets.locations import expand
from grounding_datasets.shard_writer import Sample, write_shards
from grounding_datasets.tables import read_rows

PACK_VERSION = 1
REJECTED = "rejected.jsonl"
NOT_SELECTED = "not selected"
_USUAL_IMAGE_FOLDERS = ("", "images/", "flicker8k_dataset/", "flickr30k_images/", "photos/")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


class ImageFinder:
    """Finds the file that a table means, also when the table was written where case does not matter."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in filter(is_image_name, files_under(self.folder)):
            for spelling in (name, name.rpartition(".")[0]):
                names[_folded(spelling)].append(name)
        return names

    def find(self, name: str) -> Path | None:
        for exact in (name, f"images/{name}"):
            if os.path.isfile(path := os.path.join(self.folder, exact)):
                return Path(path)
        for prefix in _USUAL_IMAGE_FOLDERS:
            if len(matches := self._by_loose_name.get(prefix + _folded(name), [])) == 1:
                return self.folder / matches[0]
        return None


@dataclass
class Picture:
    """One image with all the rows that caption it."""

    name: str
    data: Path | bytes
    rows: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)


@dataclass
class Packer:
    source: str
    image_folder: Path | None = None
    only: Path | None = None
    split: str | None = None
    size: int | None = None
    columns: Columns = field(default_factory=Columns)
    rejected: list[Rejected] = field(default_factory=list)
    caption_count: int = 0

    def __post_init__(self) -> None:
        if remote.is_remote(self.source):
            raise UsageError(remote.without_secrets(f"{self.source} is not a shard. Download it, then pack the copy."))
        if self.size is not None and self.size < 1:
            raise UsageError("The size must be a positive number of pixels.")
        if self.image_folder and not self.image_folder.is_dir():
            raise GroundingError(f"The images folder {self.image_folder} does not exist. Check the path.")

    def _selected(self) -> Iterator[tuple[Entry, ImageFinder]]:
        lines = read_text(self.only).replace("\\", "/").split("\n") if self.only else []
        listed = {_folded(line.strip().strip('"')): line.strip() for line in lines if line.strip()}
        unseen, splits = set(listed), set()
        for source in map(Path, expand(self.source)):
            finder = ImageFinder(self.image_folder or (source if source.is_dir() else source.parent))
            for entry in read_source(source, self.columns):
                if isinstance(entry, Rejected):
                    self.rejected.append(entry)
                    continue
                name = _folded(entry.name)
                spellings = {name, os.path.basename(name), os.path.basename(name).rpartition(".")[0]}
                unseen -= spellings
                splits.add(entry.split)
                in_split = not self.split or (entry.split or "").lower() == self.split.lower()
                if in_split and (not self.only or spellings & listed.keys()):
                    yield entry, finder
                else:
                    self.rejected.append(Rejected(entry.where, NOT_SELECTED))
        self.rejected += [
            Rejected(f"{self.only}: {listed[name]}", "listed, but no row has it") for name in sorted(unseen)
        ]
        named = sorted(filter(None, splits))
        if self.split and self.split.lower() not in map(str.lower, named):
            hint = suggestion(self.split, named) if named else "It names no splits; use --only."
            raise UsageError(f"{self.source} has no split '{self.split}'. {hint}")
        if len(named) > 1 and not self.split and not self.only:
            raise UsageError(
                f"{self.source} holds the splits {', '.join(named)}, and packing them together would put test images "
                "into training. Choose one with --split."
            )

    def pictures(self) -> Iterator[Picture]:
        by_path: dict[Path, Picture] = {}
        for entry, finder in self._selected():
            try:
                captions = clean_captions(entry.captions)
            except BadCaption as error:
                self.rejected.append(Rejected(entry.where, str(error)))
                continue
            if entry.embedded:  # Passed on at once, so that memory does not grow with the images.
                yield Picture(entry.name, entry.embedded, [entry.where], captions)
            elif path := finder.find(entry.name):
                name = path.relative_to(finder.folder).as_posix() if path.is_relative_to(finder.folder) else path.name
                picture = by_path.setdefault(path, Picture(name, path))
                picture.rows.append(entry.where)
                picture.captions += captions
            else:
                self.rejected.append(Rejected(entry.where, f"image not found: {finder.folder / entry.name}"))
        yield from by_path.values()

    def _sample(self, picture: Picture) -> Sample | str:
        try:
            data = images.read_file(picture.data) if isinstance(picture.data, Path) else picture.data
            return Sample(*_portable(data, self.size), picture.captions, picture.name)
        except (OSError, images.BadImage) as error:
            return f"unusable image: {error}"

    def samples(self) -> Iterator[Sample]:
        with ThreadPoolExecutor(core_count()) as pool, bar("Packing", unit=" images") as progress:
            for chunk in chunks(self.pictures(), 32 * core_count()):
                for picture, sample in zip(chunk, pool.map(self._sample, chunk), strict=True):
                    if isinstance(sample, str):
                        self.rejected += [Rejected(where, sample) for where in picture.rows]
                    else:
                        self.caption_count += len(sample.captions)
                        yield sample
                progress.update(len(chunk))
        if not self.caption_count:
            example = "".join(f" {row.where}: {row.reason}." for row in (self.faults or self.rejected)[:1])
            raise GroundingError(f"Nothing in {self.source} could be packed.{example} Check it, --images and --only.")

    @property
    def faults(self) -> list[Rejected]:
        return [row for row in self.rejected if row.reason != NOT_SELECTED]

    def write(self, out: Path) -> dict[str, Any]:
        require_unused(out)
        with atomic(out.resolve()) as scratch:
            shards = write_shards(self.samples(), scratch)
            write_jsonl(scratch / REJECTED, map(asdict, self.rejected))
        return {
            "out": str(out),
            "shards": len(shards),
            "samples": sum(shards.values()),
            "captions": self.caption_count,
            "not_selected": len(self.rejected) - len(self.faults),
            "rejected": len(self.faults),
            "reasons": dict(Counter(row.reason.partition(":")[0] for row in self.faults)),
            "rejected_list": str(out / REJECTED),
        }

    def into_cache(self) -> tuple[Path, int, list[Rejected]]:
        """The shards' folder, the number of rows packed, and the faulty rows. Packed anew when any input changes."""
        inputs = [*map(Path, expand(self.source)), *filter(None, [self.only])]
        if missing := [path for path in inputs if not path.exists()]:
            raise GroundingError(f"{missing[0]} does not exist. Check the path.")
        stamps = [
            [file_stamp(path / name) for name in files_under(path)] if path.is_dir() else file_stamp(path)
            for path in inputs
        ]
        scan = Packer(self.source, self.image_folder, self.only, self.split, columns=self.columns)
        row_count = 0
        for picture in scan.pictures():
            row_count += len(picture.rows)
            stamps += [file_stamp(picture.data)] if isinstance(picture.data, Path) else []
        out = cache_dir("packed") / digest(PACK_VERSION, stamps, self.split, self.size, asdict(self.columns))
        with FileLock(out.with_suffix(".lock")):
            if not out.exists():
                log.info("Packing %s", self.source)
                self.write(out)
        rows = (Rejected(**row.cells) for row in read_rows(out / REJECTED, bool, ""))
        faults = [row for row in rows if row.reason != NOT_SELECTED]
        return out, row_count + len(scan.faults) - len(faults), faults


def _portable(data: bytes, size: int | None) -> tuple[bytes, str]:
    """The file as it is, if any tool would read it correctly and it is small enough; otherwise a new one."""
    header = images.open_header(data)
    shrink = size is not None and min(header.size) > size
    if not shrink and len(data) <= images.MAX_IMAGE_BYTES:
        images.decode(data, at_least=1)
        if images.is_plain(header):
            return data, {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}[header.format or ""]
    image = images.decode(data, size)
    if size and min(image.size) > size:
        scale = size / min(image.size)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    image = image.copy()  # Pillow's WebP reader cannot do without its `info`.
    image.info.clear()  # The orientation and the profile have been applied.
    encoded = io.BytesIO()
    try:
        image.save(encoded, "JPEG", quality=95, subsampling=0)  # Full-resolution color.
    except (OSError, ValueError) as error:
        raise images.BadImage(f"cannot be stored as JPEG ({error})") from error
    return encoded.getvalue(), "jpg"


def pack(
    source: StrPath,
    out: StrPath,
    *,
    images: StrPath | None = None,
    only: StrPath | None = None,
    split: str | None = None,
    size: int | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    label_column: str | None = None,
    templates: Sequence[str] = (),
) -> dict[str, Any]:
    """Make shards in the new folder `out`. Rows that were not packed are listed in its `rejected.jsonl`."""
    columns = Columns(image_column, caption_column, label_column, tuple(templates))
    folder, listed = (Path(path) if path else None for path in (images, only))
    return Packer(str(source), folder, listed, split, size, columns).write(Path(out))
