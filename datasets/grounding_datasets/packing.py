"""`pack`: captioned images in any common form become WebDataset shards, with every row accounted for."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from grounding_datasets import images, remote, splits
from grounding_datasets.captions import TEXT_SUFFIXES, BadCaption, clean_captions
from grounding_datasets.columns import Columns
from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import (
    StrPath,
    atomic,
    cache_dir,
    digest,
    file_stamp,
    read_json,
    read_text,
    require_unused,
    write_json,
    write_jsonl,
)
from grounding_datasets.common.logs import log
from grounding_datasets.common.progress import bar, chunks, core_count
from grounding_datasets.importers import Entry, Rejected, TableReader, read_class_folder, read_sidecars
from grounding_datasets.listing import ImageFinder, folded, suffix_of
from grounding_datasets.locations import parquet_copy, remote_identity, stored_plan
from grounding_datasets.shard_writer import Sample, write_shards
from grounding_datasets.source_plan import Part, Plan, plan_source

PACK_VERSION = 2
REJECTED = "rejected.jsonl"
NOT_SELECTED, LEFT_OVER = "not selected", "left over"
_NOT_FAULTS = (NOT_SELECTED, LEFT_OVER)
_COUNTS = "counts.json"  # only in the cache


@dataclass
class Picture:
    """One image with all the rows that caption it."""

    name: str
    data: Path | bytes
    rows: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)


@dataclass
class Cached:
    """A source that has been packed into the cache."""

    folder: Path
    rows: int  # that were packed
    faults: list[Rejected]
    plan: list[str]


@dataclass
class Packer:
    plan: Plan
    image_folder: Path | None = None
    only: Path | None = None
    split: str | None = None
    size: int | None = None
    columns: Columns = field(default_factory=Columns)

    def __post_init__(self) -> None:
        if self.plan.is_shards:
            raise UsageError(f"{self.plan.source} is shards already. Name it as it is, or unpack it to pack it anew.")
        if self.size is not None and self.size < 1:
            raise UsageError("The size must be a positive number of pixels.")
        if self.image_folder and not self.image_folder.is_dir():
            raise GroundingError(f"The images folder {self.image_folder} does not exist. Check the path.")
        if self.plan.splits and (self.split or not self.only):
            self.plan.choose(self.split)
        self._start()

    def _start(self) -> None:
        self.rejected: list[Rejected] = []
        self.row_count = self.caption_count = 0
        self._reader, self._splits = TableReader(self.columns), Counter[str | None]()

    def _read(self, part: Part) -> Iterator[Entry | Rejected]:
        if remote.is_remote(part.location):
            copy, shown = parquet_copy(part.location), remote.without_secrets(part.location)
            for entry in self._reader.read(copy):
                yield replace(entry, where=entry.where.replace(str(copy), shown))
        elif part.kind == "table":
            yield from self._reader.read(Path(part.location))
        elif part.listing:
            for name in part.listing.photos:
                texts = part.texts.get(name, [])
                if part.kind == "sidecars":
                    yield read_sidecars(part.listing.folder, name, texts, self.columns.caption)
                else:
                    yield read_class_folder(part.listing.folder, name, next(iter(texts), None), self.columns)

    def _entries(self, part: Part) -> Iterator[Entry]:
        """Each entry with its split: by its file's name among several, else by its column, else by its image's path."""
        on_disk = []
        for entry in self._read(part):
            if isinstance(entry, Rejected):
                self.rejected.append(entry)
                continue
            entry.split = (part.split or entry.split) if self.plan.splits else entry.split
            if entry.embedded:  # Passed on at once, so that memory does not grow with the images.
                entry.name, entry.split = entry.name or Path(entry.where).name, entry.split or part.split
                yield entry
            else:
                on_disk.append(entry)
        if not any(entry.split for entry in on_disk):
            names = part.listing.photos if part.listing and part.kind != "table" else (e.name for e in on_disk)
            places = {} if part.split and self.plan.splits else splits.split_places(names)
            # A `train.csv` may draw on COCO's `val2014`, but a `test.csv` may just be someone's trial.
            by_name = None if "test" in places.values() and splits.are_several(places.values()) else part.split
            for entry in on_disk:
                entry.split = by_name or splits.split_at(entry.name, places)
        yield from on_disk

    def _selected(self) -> Iterator[tuple[Entry, Part, bool]]:
        """Each entry, and whether `split` and `only` take it."""
        lines = read_text(self.only).replace("\\", "/").split("\n") if self.only else []
        listed = {folded(line.strip().strip('"')).removeprefix("./"): line.strip() for line in lines if line.strip()}
        seen: dict[str, str | None] = {}  # the split in which each listed name was found
        in_split, is_refused = cache(splits.is_selected), False
        for part in self.plan.parts:
            for entry in self._entries(part):
                if entry.split not in self._splits and not (self.split or self.only):
                    is_refused = splits.are_several([*self._splits, entry.split])  # Read on, to name them all.
                self._splits[entry.split] += 1
                matches = _spellings(entry.name) & listed.keys() if self.only else set()
                for name in matches:
                    if seen.setdefault(name, entry.split) != entry.split and not self.split:
                        raise UsageError(f"{self.only} lists {listed[name]}, which several splits have. Add --split.")
                if not is_refused:
                    yield entry, part, in_split(entry.split, self.split) and bool(matches or not self.only)
        unseen = sorted(listed.keys() - seen.keys())
        self.rejected += [Rejected(f"{self.only}: {listed[name]}", "listed, but no row has it") for name in unseen]
        if self._splits and (self.split or not self.only):
            splits.require_choice(self.plan.source, self._splits, self.split)

    def _image_folders(self, part: Part) -> list[Path]:
        """Where a part's image names may start from: beside it, or in a folder of its split, as COCO has them."""
        if self.image_folder or part.kind != "table":
            return [self.image_folder or Path(part.location)]
        if remote.is_remote(part.location):
            return []
        folders = [Path(part.location).parent, *([part.listing.folder] if part.listing else [])]
        if part.split:
            named = (path for path in sorted(folders[-1].iterdir()) if splits.split_in(path.name) == part.split)
            folders += filter(Path.is_dir, named)
        return list(dict.fromkeys(folders))

    def pictures(self) -> Iterator[Picture]:
        """The selected images with their captions. Everything else goes to `rejected`."""
        self._start()
        by_path: dict[Path, Picture] = {}
        finder_for, passed_over = cache(ImageFinder), set()
        finders = {part.location: list(map(finder_for, self._image_folders(part))) for part in self.plan.parts}
        for entry, part, is_selected in self._selected():
            if not is_selected:
                self.rejected.append(Rejected(entry.where, NOT_SELECTED))
                passed_over.add(os.path.basename(entry.name))
                continue
            try:
                captions = clean_captions(entry.captions)
            except BadCaption as error:
                self.rejected.append(Rejected(entry.where, str(error)))
                continue
            if entry.embedded:
                yield Picture(entry.name, entry.embedded, [entry.where], captions)
                continue
            for finder in finders[part.location]:
                if path := finder.find(entry.name):
                    picture = by_path.get(path) or by_path.setdefault(path, Picture(_name(path, finder.folder), path))
                    picture.rows.append(entry.where)
                    picture.captions += captions
                    break
            else:
                looked = next((finder.folder / entry.name for finder in finders[part.location]), entry.name)
                self.rejected.append(Rejected(entry.where, f"image not found: {looked}"))
        self._account_for_the_rest({*map(os.path.normpath, by_path)}, passed_over)
        yield from by_path.values()

    def _account_for_the_rest(self, packed: set[str], passed_over: set[str]) -> None:
        """List what a folder holds that no row covers."""
        for part in {part.listing.folder: part for part in self.plan.parts if part.listing}.values():
            assert part.listing
            folder = part.listing.folder
            self.rejected += [Rejected(str(folder / name), why) for name, why in part.listing.unreadable.items()]
            for name in part.listing.photos if part.kind == "table" else []:
                path = os.path.normpath(os.path.join(folder, name))
                if path not in packed and os.path.basename(name) not in passed_over:
                    self.rejected.append(Rejected(path, LEFT_OVER))
        orphans = TEXT_SUFFIXES if self.plan.parts[0].kind == "sidecars" else ()
        for name in self.plan.left_over:
            reason = "no image of the same name" if suffix_of(name) in orphans else LEFT_OVER
            self.rejected.append(Rejected(name, reason))

    def describe(self) -> list[str]:
        """The plan in a few lines, with what reading the source has added to it."""
        lines = self.plan.describe()
        lines[1:1] = list(self._reader.notes)[:3]
        if any(self._splits) and not self.plan.splits:
            counts = ", ".join(f"{split or splits.UNNAMED} ({count:,})" for split, count in self._splits.items())
            lines.append(f"Splits: {counts}. Taken: {self.split or ('by the list' if self.only else 'all')}.")
        if self.only:
            lines.append(f"Only the images that {self.only.name} lists are taken.")
        if (unnamed := sum(row.reason == LEFT_OVER for row in self.rejected) - len(self.plan.left_over)) > 0:
            lines.append(f"Images that no packed row names: {unnamed:,}.")
        return lines

    def _sample(self, picture: Picture) -> Sample | str:
        try:
            data = images.read_file(picture.data) if isinstance(picture.data, Path) else picture.data
            return Sample(*images.portable(data, self.size), picture.captions, picture.name)
        except (OSError, images.BadImage) as error:
            return f"unusable image: {error}"

    def samples(self) -> Iterator[Sample]:
        with ThreadPoolExecutor(core_count()) as pool, bar("Packing", unit=" images") as progress:
            for chunk in chunks(self.pictures(), 32 * core_count()):
                for picture, sample in zip(chunk, pool.map(self._sample, chunk), strict=True):
                    if isinstance(sample, str):
                        self.rejected += [Rejected(where, sample) for where in picture.rows]
                    else:
                        self.row_count += len(picture.rows)
                        self.caption_count += len(sample.captions)
                        yield sample
                progress.update(len(chunk))
        if not self.caption_count:
            example = "".join(f" {row.where}: {row.reason}." for row in (self.faults or self.rejected)[:1])
            source = self.plan.source
            raise GroundingError(f"Nothing in {source} could be packed.{example} Check it, --images and --only.")

    @property
    def faults(self) -> list[Rejected]:
        return [row for row in self.rejected if row.reason not in _NOT_FAULTS]

    def write(self, out: Path) -> dict[str, Any]:
        require_unused(out)
        with atomic(out.resolve()) as scratch:
            shards = write_shards(self.samples(), scratch, self.describe)
            write_jsonl(scratch / REJECTED, map(asdict, self.rejected))
        return {
            "out": str(out),
            "plan": self.describe(),
            "shards": len(shards),
            "samples": sum(shards.values()),
            "captions": self.caption_count,
            "not_selected": sum(row.reason == NOT_SELECTED for row in self.rejected),
            "rejected": len(self.faults),
            "reasons": dict(Counter(row.reason.partition(":")[0] for row in self.faults)),
            "rejected_list": str(out / REJECTED),
        }

    def _stamps(self) -> list[Any]:
        """Values that change whenever an input does."""
        stamps: list[Any] = [file_stamp(self.only)] if self.only and self.only.exists() else [str(self.only)]
        for part in self.plan.parts:
            if remote.is_remote(part.location):
                stamps.append(remote_identity(part.location))
            elif part.kind == "table":
                stamps.append(file_stamp(Path(part.location)))
            elif part.kind == "sidecars":
                stamps += [file_stamp(Path(part.location, name)) for names in part.texts.values() for name in names]
        if self.image_folder or not remote.is_remote(self.plan.source):
            stamps += [file_stamp(picture.data) for picture in self.pictures() if isinstance(picture.data, Path)]
            stamps += [row.where for row in self.rejected if row.reason != NOT_SELECTED]
        return stamps

    def into_cache(self) -> Cached:
        """Packs anew when any input has changed, or the cache's copy is damaged."""
        out = cache_dir("packed") / digest(PACK_VERSION, self._stamps(), self.split, self.size, asdict(self.columns))

        def make(scratch: Path) -> None:
            log.info("Packing %s", self.plan.source)
            self.write(scratch)
            write_json(scratch / _COUNTS, {"rows": self.row_count})

        with (ensure_cached(out, make) / REJECTED).open(encoding="utf-8") as lines:
            faults = [row for line in lines if (row := Rejected(**json.loads(line))).reason not in _NOT_FAULTS]
        return Cached(out, read_json(out / _COUNTS)["rows"], faults, stored_plan(out))


def _spellings(name: str) -> set[str]:
    """The ways in which a list may name an image: with or without its suffix and its outer folders."""
    folders = folded(name).split("/")
    tails = {"/".join(folders[start:]) for start in range(len(folders))}
    return tails | {os.path.splitext(tail)[0] for tail in tails}


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name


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
    require_unused(Path(out))
    plan = plan_source(os.fspath(source), columns, images_elsewhere=bool(folder))
    return Packer(plan, folder, listed, split, size, columns).write(Path(out))
