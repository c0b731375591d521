"""Works out what a source is before it is read: where its images, captions and splits are, and what is left over.

A source that can be read in two ways is refused, with the option that settles it.
"""

import os
import re
import tarfile
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

from grounding_datasets import remote, splits
from grounding_datasets.captions import TEXT_SUFFIXES
from grounding_datasets.columns import Columns, is_id
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import read_text
from grounding_datasets.importers import Entry, TableReader, read_sidecars
from grounding_datasets.listing import SIDECAR_SUFFIXES, Listing, list_folder, stem_of, suffix_of
from grounding_datasets.locations import expand, is_parquet_name, is_shard_name, public, stored_plan
from grounding_datasets.tables import WORKBOOK_SUFFIXES, read_rows

FOLDER = "folder"  # as the label column: the names of the class folders
_TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".token", ".txt")
_TABLE_SUFFIXES = (*_TEXT_TABLE_SUFFIXES, ".parquet", *WORKBOOK_SUFFIXES)
_SOUNDS_LIKE_CAPTIONS = re.compile(r"caption|annotation|description|metadata", re.IGNORECASE)
# Folders that only hold things, and say nothing of what the images show.
_CONTAINER = re.compile(
    r"(images?|imgs?|photos?|pictures|pics|data|files|dcim|jpe?gs?|pngs?|raw|originals?|misc|unsorted|unlabell?ed|batch"
    r"|part|set|(new |untitled )?folder)[\W\d_]*|\d{3}[a-z_]{5}",
    re.IGNORECASE,
)
_PEEKED_ROWS = 50


@dataclass
class Part:
    """One table, shard or folder of images."""

    kind: Literal["table", "shard", "sidecars", "class folders"]
    location: str = field(repr=False)  # may hold a secret
    listing: Listing | None = None  # of the folder in which it was found
    split: str | None = None  # by its name
    texts: dict[str, list[str]] = field(default_factory=dict)  # each image's sidecars, or its class


@dataclass
class Plan:
    source: str  # without secrets
    parts: list[Part]
    left_over: list[str]  # files that play no part
    splits: list[str] = field(default_factory=list)  # those that the parts' names give, if there are several

    @property
    def is_shards(self) -> bool:
        return self.parts[0].kind == "shard"

    @property
    def locations(self) -> list[str]:
        return [part.location for part in self.parts]

    def choose(self, split: str | None) -> None:
        """Keep the tables or shards of one split, so that the others are never fetched."""
        splits.require_choice(self.source, self.splits or [self.parts[0].split], split)
        self.parts = [part for part in self.parts if splits.is_selected(part.split, split)]

    def describe(self) -> list[str]:
        """A few lines for the user and the report. They name no folder above the source."""
        names = some([_file_name(location) for location in self.locations])
        texts = some(sorted({text for part in self.parts for texts in part.texts.values() for text in texts}))
        origin = {
            "shard": f"WebDataset shards ({names})",
            "table": f"images and their text are listed in {names}",
            "sidecars": f"captions are in files beside the images ({texts})",
            "class folders": f"the folders' names ({texts}) are the labels",
        }[self.parts[0].kind]
        shown = self.source if remote.is_remote(self.source) else _file_name(os.path.abspath(self.source))
        if shown == names and not self.parts[0].listing:
            origin = f"a {self.parts[0].kind}"
        lines = [f"{shown}: {origin}."]
        if self.is_shards and (listing := self.parts[0].listing):
            lines += stored_plan(listing.folder)
        if self.splits:
            taken = dict.fromkeys(part.split or splits.UNNAMED for part in self.parts)
            lines.append(f"Splits, by the files' names: {', '.join(self.splits)}. Taken: {', '.join(taken)}.")
        if self.left_over:
            lines.append(f"Left over: {some([_file_name(name) for name in self.left_over])}.")
        return [line.encode(errors="replace").decode() for line in lines]  # Not every file's name is text.


def some(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _file_name(location: str) -> str:
    return os.path.basename(public(location).rstrip("/"))


def plan_source(source: str, columns: Columns, images_elsewhere: bool = False) -> Plan:
    """The plan for a file, folder, pattern or address. `images_elsewhere` says that a folder holds just a table."""
    plan = Plan(public(source), [], [])
    for name in expand(source):
        if os.path.isdir(name):
            parts, left_over = _plan_folder(list_folder(Path(name)), columns, images_elsewhere)
            plan.parts += parts
            plan.left_over += [os.path.join(name, file) for file in left_over]
        elif _is_shard(name):
            plan.parts.append(Part("shard", name))
        elif remote.is_remote(name) or os.path.exists(name):
            plan.parts.append(Part("table", name))
        else:
            raise GroundingError(f"{name} does not exist. Check the path.")
    if len({part.kind == "shard" for part in plan.parts}) > 1:
        raise UsageError(f"{plan.source} names both shards and other files. Narrow the pattern, as in *.tar.")
    _name_splits(plan)
    if not plan.is_shards and not re.search(r"[*{]", source):
        _require_one_reading(plan)
    return plan


def _is_shard(name: str) -> bool:
    if remote.is_remote(name):
        return not is_parquet_name(name)
    if is_shard_name(name) or name.lower().endswith(_TABLE_SUFFIXES):
        return is_shard_name(name)
    return os.path.isfile(name) and tarfile.is_tarfile(name)


def _name_splits(plan: Plan) -> None:
    paths = [public(location) for location in plan.locations]
    # Only what lies below the source counts: its own folder may be called `test` for any reason.
    fixed, *pattern = [plan.source] if os.path.exists(plan.source) else re.split(r"[*?[{]", plan.source)
    root = fixed.rpartition("/")[0] if pattern else fixed
    relative = [os.path.relpath(path, root or ".").replace(os.sep, "/") for path in paths]
    places = splits.split_places(f"{path}/-/-" for path in relative)  # None of these is a class folder.
    for part, path in zip(plan.parts, relative, strict=True):
        by_name = splits.split_in(_file_name(part.location)) if part.kind in ("table", "shard") else None
        part.split = by_name or splits.split_at(path, places)
    if splits.are_several(found := {part.split for part in plan.parts}):
        plan.splits = sorted(split or splits.UNNAMED for split in found)


def _require_one_reading(plan: Plan) -> None:
    """Several tables of a split are one reading if they are a Parquet file's pieces, or one for each subfolder."""
    by_split = defaultdict(list)
    for part in plan.parts:
        by_split[part.split].append(public(part.location))
    for tables in by_split.values():
        names, folders = set(map(os.path.basename, tables)), set(map(os.path.dirname, tables))
        if all(map(is_parquet_name, tables)):
            agree = len(folders) == 1
        else:
            agree = len(tables) == 1 or (len(names) == 1 and os.path.commonpath(list(folders)) not in folders)
        if not agree:
            listed = some([table.removeprefix(plan.source).lstrip("/") for table in tables])
            raise GroundingError(f"{plan.source} holds several tables ({listed}). Name the one to pack, or a pattern.")


def _plan_folder(listing: Listing, columns: Columns, images_elsewhere: bool) -> tuple[list[Part], list[str]]:
    """The folder's parts, and the files that are left over."""
    folder = listing.folder
    if not images_elsewhere and (shards := listing.shards()):
        taken = set(shards)
        unused = [name for name in listing.others if is_shard_name(name) and str(folder / name) not in taken]
        return [Part("shard", shard, listing) for shard in shards], listing.photos + unused
    if columns.label == FOLDER:
        return [_class_folders(listing, insist=True)], listing.others

    companions = {name for names in listing.companions.values() for name in names}
    sidecars = {} if columns.by_label else _sidecars(listing, columns.caption)
    candidates = [name for name in listing.others if name.lower().endswith(_TABLE_SUFFIXES) and name not in companions]
    if sidecars and columns.caption in SIDECAR_SUFFIXES:
        candidates = []
    tables = [name for name in candidates if _lists_images(folder / name, columns)]
    # One that cannot be read must not pass for notes, if its namesakes in other folders are tables.
    table_names = set(map(os.path.basename, tables))
    tables = [name for name in candidates if os.path.basename(name) in table_names]
    tables = [name for name in tables if stem_of(os.path.basename(name)) == "metadata"] or tables
    if tables and sidecars:
        example = next(iter(sidecars.values()))[0]
        raise UsageError(
            f"The captions of {folder} could be those of {tables[0]}, or of files such as {example}. "
            f"Name the table as the source, or give --caption-column {suffix_of(example)}."
        )
    used = {*tables, *(name for names in sidecars.values() for name in names)}
    left_over = [name for name in listing.others if name not in used]
    if tables:
        return [Part("table", str(folder / name), listing) for name in tables], left_over
    if sidecars:
        return [Part("sidecars", str(folder), listing, texts=sidecars)], left_over
    doubtful = [] if columns.by_label else sorted(companions)
    if doubtful := doubtful or _could_be_captions(listing, [name for name in left_over if name not in companions]):
        raise UsageError(
            f"{folder / doubtful[0]} could hold the captions or labels, but not in a form that is recognized. If it is "
            "a table, name it as the source, with --image-column and --caption-column. To use the folders' names "
            f"instead, give --label-column {FOLDER}."
        )
    if columns.caption or columns.label:
        raise UsageError(f"No table in {folder} has images and a column '{columns.caption or columns.label}'.")
    return [_class_folders(listing, insist=columns.by_label)], left_over


def _sidecars(listing: Listing, chosen: str | None) -> dict[str, list[str]]:
    """Each image's caption files, or nothing if they hold no captions. `chosen` is their suffix, or a JSON field."""
    suffixes = [chosen] if chosen in SIDECAR_SUFFIXES else ["json"] if chosen else SIDECAR_SUFFIXES
    if chosen in TEXT_SUFFIXES:
        suffixes = [chosen, "json"]  # `caption` may also be the field
    found = {name: [f for f in files if suffix_of(f) in suffixes] for name, files in listing.companions.items()}
    found = {name: files for name, files in found.items() if files}
    entries = (read_sidecars(listing.folder, name, files, chosen) for name, files in found.items())
    return found if any(isinstance(entry, Entry) for entry in entries) else {}


def _lists_images(table: Path, columns: Columns) -> bool:
    try:
        rows = islice(TableReader(columns).read(table), _PEEKED_ROWS)
        return any(isinstance(row, Entry) and row.captions is not None for row in rows)
    except UsageError:
        raise
    except GroundingError:
        if is_parquet_name(table.name):
            raise  # A damaged piece must not pass for someone's notes.
        return False


def _could_be_captions(listing: Listing, files: list[str]) -> list[str]:
    """Those of `files` that are called so, or mention one of the images."""
    names = {os.path.basename(name).lower() for name in listing.photos}
    names |= {stem for name in names if len(stem := stem_of(name)) > 2}
    names = {re.findall(r"[\w.-]+", name)[-1] for name in names if name.strip()[-1:].isalnum()}

    def mentions_an_image(path: Path) -> bool:
        try:
            if path.suffix.lower() in WORKBOOK_SUFFIXES:
                text = " ".join(f"{row.cells}" for row in read_rows(path, any, ""))
            elif path.suffix.lower() in (*_TEXT_TABLE_SUFFIXES, ".xml", ".yaml", ".yml"):
                text = read_text(path)
            else:
                return path.suffix.lower() == ".parquet"
        except GroundingError:
            return True
        return not names.isdisjoint(re.findall(r"[\w.-]+", text.lower()))

    files = [name for name in files if not re.match(r"readme|licen[cs]e", os.path.basename(name).lower())]
    is_table = [name for name in files if not listing.photos and name.lower().endswith(_TABLE_SUFFIXES)]
    return is_table or [f for f in files if _SOUNDS_LIKE_CAPTIONS.search(f) or mentions_an_image(listing.folder / f)]


def _class_folders(listing: Listing, insist: bool) -> Part:
    """An image's class is the innermost folder around it that is neither a split nor a mere container."""
    places, classes = splits.split_places(listing.photos), {}
    for parent in {name.rpartition("/")[0] for name in listing.photos}:
        path = parent
        while path and (path in places or _CONTAINER.fullmatch(os.path.basename(path))):
            path = path.rpartition("/")[0]
        # Stanford Dogs and Caltech-256 put an id before the name.
        classes[parent] = re.sub(r"^(n\d{8}[-_]|\d{3}\.)(?=\D)", "", os.path.basename(path))
    labels = sorted(set(classes.values()) - {""})
    where = f"{listing.folder} has {len(listing.photos):,} images and no captions"
    remedy = "Put a .txt file beside each image, name a folder for each class, or give a table of captions or labels."
    if not labels:
        closed = "".join(f" {listing.folder / name}: {why}." for name, why in islice(listing.unreadable.items(), 1))
        archive = " To use its shards, name them with *.tar." if any(map(is_shard_name, listing.others)) else ""
        raise GroundingError(f"{where}.{closed} {remedy}{archive}")
    if all(map(is_id, labels)):
        raise GroundingError(f"{where}, and its folders' names ({some(labels)}) are ids, not words. {remedy}")
    if not insist and len({re.sub(r"[\W\d_]+", "", label) for label in labels}) < 2:
        raise UsageError(
            f"{where}, and its folders ({some(labels)}) do not look like classes. {remedy} "
            f"If they are classes, give --label-column {FOLDER}."
        )
    texts = {name: [label] for name in listing.photos if (label := classes[name.rpartition("/")[0]])}
    return Part("class folders", str(listing.folder), listing, texts=texts)
