"""Reads the forms in which people keep captioned images. Every input row becomes an `Entry` or a `Rejected`."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grounding_datasets.captions import (
    MAX_CAPTION_CHARACTERS,
    TEXT_SUFFIXES,
    BadCaption,
    captions_in_cell,
    sidecar_captions,
)
from grounding_datasets.columns import Columns, Header, is_id
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import read_json, read_text
from grounding_datasets.splits import only_names_a_split, split_in
from grounding_datasets.tables import WORKBOOK_SUFFIXES, Row, read_rows

# IMAGE#N, then the caption. A spreadsheet may have changed the tab, and added quotes.
_FLICKR_LINE = re.compile(r'\s*"?([^\t,;"]+\.\w+)#\d+"?[\s,;]+(?:"((?:[^"]|"")*)"|([^\t]*))\s*')
_WANTED = "an image column and a caption or label column (name yours with --image-column and --caption-column)"
_NOT_A_NAME = "the label is a number or an id, not the name of a thing"


@dataclass(slots=True)
class Entry:
    where: str
    name: str  # the image's path, relative to the images' folder
    captions: Any  # as found; cleaned when packed
    embedded: bytes | None = None
    split: str | None = None


@dataclass(frozen=True, slots=True)
class Rejected:
    where: str
    reason: str


def read_sidecars(folder: Path, name: str, sidecars: list[str], chosen: str | None) -> Entry | Rejected:
    """The captions that the text and JSON files beside an image hold, by the rules for a shard's members.

    `chosen` is the suffix of the files to read, or the JSON field.
    """
    text, fields = None, {}
    for path in (folder / sidecar for sidecar in reversed(sidecars)):
        try:
            if path.stat().st_size > 100 * MAX_CAPTION_CHARACTERS:
                return Rejected(str(path), "the caption file is too large")
            if path.suffix.lower() == ".json":
                fields = read_json(path)
            else:
                text = read_text(path)
        except (GroundingError, OSError) as error:
            return Rejected(str(path), f"unreadable caption file: {error}")
    if chosen in TEXT_SUFFIXES and text is not None:
        fields = fields if isinstance(fields, dict) and fields.get("caption") == text else {}
    caption_field = None if chosen == "json" or text is not None else chosen
    captions = sidecar_captions(text, fields, caption_field)
    if captions is None and isinstance(fields, dict) and not caption_field:
        captions = fields.get("description") or None  # as Google Photos exports it
    if captions is None:
        return Rejected(str(folder / name), "no caption in a .txt, .caption or .json file of the same name")
    if text and re.fullmatch(r"[\d\s.,-]*\d\s*", text):
        return Rejected(str(folder / name), "its caption file holds only numbers")
    return Entry(str(folder / name), name, captions)


def read_class_folder(folder: Path, name: str, label: str | None, columns: Columns) -> Entry | Rejected:
    if not label or is_id(label):
        return Rejected(str(folder / name), _NOT_A_NAME if label else "not inside a class folder")
    return Entry(str(folder / name), name, columns.captions_for(label))


@dataclass
class TableReader:
    """Reads tables, Flickr token files and COCO or Karpathy JSON, and notes what it took from them."""

    columns: Columns
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    _headers: dict[tuple[str, ...], Header] = field(default_factory=dict)

    def read(self, path: Path) -> Iterator[Entry | Rejected]:
        if path.suffix.lower() not in (".parquet", *WORKBOOK_SUFFIXES):
            text = read_text(path)
            if any(_FLICKR_LINE.match(line) for line in text[:5000].split("\n")[:5]):
                self.notes["Format: Flickr tokens."] = None
                return _read_flickr_tokens(path, text)
            if path.suffix.lower() == ".json" and re.search(r'"images"\s*:\s*\[\s*\{', text):
                self.notes["Format: COCO or Karpathy JSON."] = None
                return _read_coco_or_karpathy(path)
        rows = read_rows(path, lambda names: self.columns.header(names).is_usable, _WANTED)
        return (Rejected(row.where, row.fault) if row.fault else self._entry(row) for row in rows)

    def _header(self, row: Row) -> Header:
        names = tuple(row.cells)
        if names not in self._headers:
            header = self._headers[names] = self.columns.header(names)
            if header.is_usable and header.rivals:
                raise UsageError(
                    f"{row.where}: the captions could be in {' or '.join(header.rivals)}. Choose with --caption-column."
                )
            if header.is_usable:
                self.notes[_describe(header, row)] = None
        return self._headers[names]

    def _entry(self, row: Row) -> Entry | Rejected:
        header = self._header(row)
        if not header.is_usable:
            return Rejected(row.where, f"it lacks {_WANTED}; it has {', '.join(row.cells)}")
        try:
            captions = self._captions(row, header)
        except BadCaption as error:
            return Rejected(row.where, str(error))
        image, split = row.cells[_image_column(header, row)], _split(header, row)
        name, embedded = (image.get("path"), image.get("bytes")) if isinstance(image, dict) else (image, None)
        if isinstance(image, bytes):
            name, embedded = None, image
        if isinstance(embedded, bytes) and embedded:
            return Entry(row.where, name or "", captions, embedded, split)
        if not str(name or "").strip():
            return Rejected(row.where, "no image is named")
        return Entry(row.where, str(name).strip().replace("\\", "/").removeprefix("./"), captions, split=split)

    def _captions(self, row: Row, header: Header) -> list[Any]:
        cells = [row.cells[name] for name in header.captions if row.cells[name] is not None]
        if cells or not header.label:
            return [caption for cell in cells for caption in captions_in_cell(cell)]
        labels = captions_in_cell(row.cells[header.label])
        if any(not isinstance(label, str) or is_id(label) for label in labels):
            raise BadCaption(_NOT_A_NAME)
        if isinstance(row.cells.get(header.label.removesuffix("_name")), int) and not self.columns.whole_labels:
            labels = [label.partition(", ")[0] for label in labels]  # ImageNet's class names list synonyms.
        return [caption for label in labels for caption in self.columns.captions_for(label)]


def _image_column(header: Header, row: Row) -> str:
    return next((name for name in header.images if isinstance(row.cells[name], dict | bytes)), header.images[0])


def _split(header: Header, row: Row) -> str | None:
    if header.split is None:
        return None
    cell = row.cells.get(f"{header.split}_name", row.cells[header.split])
    value = "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().rstrip(".")
    if header.split.startswith("is_"):
        named = split_in(header.split)
        other = "test" if named == "train" else "train"
        return {"1": named, "true": named, "0": other, "false": other}.get(value.lower())
    # A column called `set` or `dataset` may be about something else.
    return value if value and (header.split == "split" or only_names_a_split(value)) else None


def _describe(header: Header, row: Row) -> str:
    text = {"captions": header.captions} if header.captions else {"labels": (header.label or "",)}
    uses = {"images": (_image_column(header, row),), **text}
    if header.split and (header.split == "split" or _split(header, row)):
        uses["splits"] = (header.split,)
    used = {name.removesuffix("_name") for names in uses.values() for name in names}
    uses["not used"] = tuple(name for name in row.cells if name and name.removesuffix("_name") not in used)
    return "Columns: " + "; ".join(f"{use}: {', '.join(names)}" for use, names in uses.items() if names) + "."


def _read_flickr_tokens(path: Path, text: str) -> Iterator[Entry | Rejected]:
    for number, line in enumerate(text.split("\n"), 1):
        if match := _FLICKR_LINE.fullmatch(line):
            yield Entry(f"{path}, line {number}", match[1], match[2].replace('""', '"') if match[2] else match[3])
        elif line.strip():
            yield Rejected(f"{path}, line {number}", "not of the form IMAGE#N, a tab, the caption")


def _read_coco_or_karpathy(path: Path) -> Iterator[Entry | Rejected]:
    document = read_json(path)
    try:
        if "annotations" not in document:
            for number, image in enumerate(document["images"], 1):
                name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
                yield Entry(f"{path}, image {number}", name, image["sentences"], split=image.get("split"))
            return
        names = {image["id"]: image["file_name"] for image in document["images"]}
        for number, note in enumerate(document["annotations"], 1):
            where, name = f"{path}, annotation {number}", names.get(note.get("image_id"), "")
            yield Entry(where, name, note.get("caption")) if name else Rejected(where, "its image_id names no image")
        captioned = {note.get("image_id") for note in document["annotations"]}
        yield from (Rejected(f"{path}, image {names[key]}", "no caption") for key in names if key not in captioned)
    except (KeyError, TypeError, AttributeError) as error:
        raise GroundingError(f"{path} is neither COCO nor Karpathy JSON (at {error}). Use a table instead.") from error
