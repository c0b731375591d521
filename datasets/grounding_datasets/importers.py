"""Reads the forms in which people keep captioned images. Every input row becomes an `Entry` or a `Rejected`."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grounding_datasets import images
from grounding_datasets.captions import MAX_CAPTION_CHARACTERS
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import is_litter, read_json, read_text
from grounding_datasets.tables import WORKBOOK_SUFFIXES, Row, column_name, read_rows

IMAGE_COLUMNS = ["filepath", "file_path", "file_name", "filename", "image", "image_path", "image_name", "image_file"]
IMAGE_COLUMNS += ["img", "img_path", "jpg", "png", "photo", "picture", "path", "file"]
CAPTION_COLUMNS = ("captions", "caption", "text", "txt", "sentences", "sentence", "title", "description", "comment")
LABEL_COLUMNS = ("label_name", "label", "class_name", "class", "category")
DEFAULT_TEMPLATE = "a photo of the {}"  # "a" would be wrong before a vowel, and the tower would learn that.
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".token", ".token.txt", "captions.txt")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "images"}
# IMAGE#N, then the caption. A spreadsheet may have changed the tab, and added quotes.
_FLICKR_LINE = re.compile(r'\s*"?([^\t,;"]+\.\w+)#\d+"?[\s,;]+(?:"((?:[^"]|"")*)"|([^\t]*))\s*')


@dataclass(frozen=True)
class Entry:
    where: str
    name: str  # the image's path, relative to the images' folder
    captions: Any  # as found; cleaned when packed
    embedded: bytes | None = None
    split: str | None = None


@dataclass(frozen=True)
class Rejected:
    where: str
    reason: str


@dataclass(frozen=True)
class Columns:
    """How to find the image and the text in a table."""

    image: str | None = None
    caption: str | None = None
    label: str | None = None
    templates: Sequence[str] = ()

    def __post_init__(self) -> None:
        for template in self.templates:
            if "{}" not in template and "{label}" not in template:
                raise UsageError(f"The template '{template}' has no place for the label. Write, say, 'a {{}}'.")

    def pick(self, names: Sequence[str]) -> tuple[str | None, str | None, str | None]:
        """The image, caption and label columns among `names`."""

        def first(chosen: str | None, usual: Sequence[str]) -> str | None:
            wanted = [f"{column_name(chosen)}_name", column_name(chosen)] if chosen else usual
            return next((name for name in wanted if name in names), None)

        by_label = (self.label or self.templates) and not self.caption
        caption = None if by_label else first(self.caption, CAPTION_COLUMNS)
        return first(self.image, IMAGE_COLUMNS), caption, None if self.caption else first(self.label, LABEL_COLUMNS)

    def captions_for(self, label: str) -> list[str]:
        words = label.replace("_", " ").strip()
        templates = self.templates or [DEFAULT_TEMPLATE]
        return [template.replace("{label}", "{}").replace("{}", words) for template in templates] if words else []


def is_image_name(name: str) -> bool:
    return name.lower().rpartition(".")[2] in images.SUFFIXES


def files_under(folder: Path) -> list[str]:
    """Relative paths with forward slashes, sorted. Linked folders are followed once."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        shown = (name for name in sorted(folders) if not is_litter(name))
        folders[:] = [name for name in shown if os.path.realpath(os.path.join(parent, name)) not in seen]
        prefix = Path(parent).relative_to(folder).as_posix()
        found += [name if prefix == "." else f"{prefix}/{name}" for name in names]
    return sorted(name for name in found if not is_litter(name))


def read_source(source: Path, columns: Columns) -> Iterator[Entry | Rejected]:
    if source.is_dir():
        return _read_folder(source, columns)
    if source.suffix.lower() in (".parquet", *WORKBOOK_SUFFIXES):
        return _read_table(source, columns)
    text = read_text(source)
    if any(_FLICKR_LINE.match(line) for line in text[:5000].split("\n")[:5]):
        return _read_flickr_tokens(source, text)
    if source.suffix.lower() == ".json" and re.search(r'"images"\s*:\s*\[\s*\{', text):
        return _read_coco_or_karpathy(source)
    return _read_table(source, columns)


def _read_folder(folder: Path, columns: Columns) -> Iterator[Entry | Rejected]:
    names = files_under(folder)
    pictures = [name for name in names if is_image_name(name)]
    texts = {name[:-4].lower(): name for name in names if name.lower().endswith(".txt")}
    sidecars = {name: texts.get(name.lower()) or texts.get(name.rpartition(".")[0].lower()) for name in pictures}
    top = [name for name in names if "/" not in name]
    tables = [name for name in top if name.lower().startswith("metadata.") and name.lower().endswith(TABLE_SUFFIXES)]
    # Beside class folders, a workbook is more likely someone's notes. "~$" marks Excel's lock file.
    workbooks = [name for name in top if name.lower().endswith(WORKBOOK_SUFFIXES) and not name.startswith("~$")]
    workbooks *= any("/" not in name for name in pictures)
    if not tables and any(sidecars.values()):
        yield from _read_sidecars(folder, sidecars, set(texts.values()))
    elif not pictures and (parquets := [name for name in top if name.lower().endswith(".parquet")]):
        for name in parquets:
            yield from _read_table(folder / name, columns)
    elif tables := tables or [name for name in top if name.lower().endswith(TABLE_SUFFIXES)] or workbooks:
        if len(tables) > 1:
            raise GroundingError(f"{folder} holds several tables ({', '.join(tables[:5])}). Name the one to pack.")
        yield from read_source(folder / tables[0], columns)
    else:
        yield from _read_class_folders(folder, pictures, columns)


def _read_sidecars(folder: Path, sidecars: dict[str, str | None], texts: set[str]) -> Iterator[Entry | Rejected]:
    for name, text in sidecars.items():
        if text is None:
            yield Rejected(str(folder / name), "no .txt file of the same name")
        elif (folder / text).stat().st_size > 100 * MAX_CAPTION_CHARACTERS:
            yield Rejected(str(folder / text), "the caption file is too large")
        else:
            yield Entry(str(folder / name), name, read_text(folder / text).split("\n"))
    for text in sorted(texts - set(sidecars.values())):
        yield Rejected(str(folder / text), "no image of the same name")


def _read_class_folders(folder: Path, pictures: list[str], columns: Columns) -> Iterator[Entry | Rejected]:
    labels = {name: Path(name).parent.name for name in pictures}
    if not {label.lower() for label in labels.values()} - _SPLIT_NAMES - {""}:
        raise GroundingError(
            f"{folder} has {len(pictures)} images and no captions. Put a .txt file beside each image, sort the images "
            "into a folder for each class, or pack a table of captions."
        )
    for name, label in labels.items():
        top = name.partition("/")[0].lower()
        if label and label.lower() not in _SPLIT_NAMES:
            yield Entry(
                str(folder / name), name, columns.captions_for(label), split=top if top in _SPLIT_NAMES else None
            )
        else:
            yield Rejected(str(folder / name), "not inside a class folder")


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


def _read_table(path: Path, columns: Columns) -> Iterator[Entry | Rejected]:
    def is_header(names: list[str]) -> bool:
        image, caption, label = columns.pick(names)
        return bool(image and (caption or label))

    wanted = "an image column and a caption or label column (name yours with --image-column and --caption-column)"
    for row in read_rows(path, is_header, wanted):
        if not row.fault and not is_header(list(row.cells)):
            yield Rejected(row.where, f"it lacks {wanted}; it has {', '.join(row.cells)}")
        else:
            yield Rejected(row.where, row.fault) if row.fault else _table_entry(row, columns)


def _table_entry(row: Row, columns: Columns) -> Entry | Rejected:
    image, captions, label = (row.cells[name] if name else None for name in columns.pick(list(row.cells)))
    if captions is None and label is not None:
        if not isinstance(label, str) or label.strip().isdigit():
            return Rejected(row.where, "the label is a number, not the name of a thing")
        captions = columns.captions_for(label)
    elif isinstance(captions, str) and re.fullmatch(r'\[\s*".*"\s*\]', captions.strip()):
        try:
            captions = json.loads(captions)
        except json.JSONDecodeError:
            return Rejected(row.where, "the caption looks like a list but is not valid JSON")
    split = str(row.cells.get("split") or "").strip() or None
    name, embedded = (image.get("path"), image.get("bytes")) if isinstance(image, dict) else (image, None)
    if isinstance(image, bytes):
        name, embedded = None, image
    if embedded:
        return Entry(row.where, name or Path(row.where).name, captions, embedded, split)
    if not str(name or "").strip():
        return Rejected(row.where, "no image is named")
    return Entry(row.where, str(name).strip().replace("\\", "/").removeprefix("./"), captions, split=split)
