"""Everything in a folder, sorted into images, their sidecar files, shards and the rest."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from grounding_datasets import images
from grounding_datasets.captions import TEXT_SUFFIXES
from grounding_datasets.common.files import is_litter
from grounding_datasets.locations import MANIFEST, is_shard_name, shards_in

SIDECAR_SUFFIXES = (*TEXT_SUFFIXES, "json")
# Photos in these formats cannot be read, and must not go missing unmentioned.
_UNSUPPORTED_PHOTO_SUFFIXES = ("jxl", "dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "rw2")
_PHOTO_SUFFIXES = {*images.SUFFIXES, *_UNSUPPORTED_PHOTO_SUFFIXES}
_USUAL_IMAGE_FOLDERS = ("", "images/", "flicker8k_dataset/", "flickr30k_images/", "photos/")


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def stem_of(name: str) -> str:
    return name.rpartition(".")[0].lower()


@dataclass
class Listing:
    folder: Path
    files: list[str] = field(default_factory=list)  # relative paths with forward slashes, sorted
    unreadable: dict[str, str] = field(default_factory=dict)  # why each closed folder or broken link is

    @cached_property
    def photos(self) -> list[str]:
        """A raw file counts unless the camera saved a readable image beside it."""
        photos = [name for name in self.files if suffix_of(name) in _PHOTO_SUFFIXES]
        readable = {stem_of(name) for name in photos if suffix_of(name) in images.SUFFIXES}
        return [name for name in photos if suffix_of(name) in images.SUFFIXES or stem_of(name) not in readable]

    @cached_property
    def others(self) -> list[str]:
        return [name for name in self.files if suffix_of(name) not in _PHOTO_SUFFIXES]

    @cached_property
    def companions(self) -> dict[str, list[str]]:
        """For each photo that has any, the other files of its name: `a.jpg.txt`, then `a.txt`."""
        by_stem: dict[str, list[str]] = {}
        for name in sorted(self.others, key=lambda name: suffix_of(name) != "txt"):
            by_stem.setdefault(stem_of(name), []).append(name)
        found = ((name, by_stem.get(name.lower(), []) + by_stem.get(stem_of(name), [])) for name in self.photos)
        return {name: files for name, files in found if files}

    def shards(self) -> list[str]:
        """The folder's shards, if that is what it holds. Subfolders count only if it has none of its own.

        Beside photos, a tar is someone's archive. Beside shards, an image or two are their contact sheets.
        """
        shards = shards_in(self.folder) or [str(self.folder / name) for name in self.others if is_shard_name(name)]
        if (self.folder / MANIFEST).exists() or not self.photos:
            return shards
        are_numbered = any(re.search(r"(?<!\d)0+\.t[\w.]+$", shard) for shard in shards)
        are_sheets = all("/" not in name and (are_numbered or suffix_of(name) == "png") for name in self.photos)
        return shards if are_sheets and len(self.photos) <= len(shards) and not self.companions else []


def list_folder(folder: Path) -> Listing:
    """Linked folders are followed once."""
    listing, seen, waiting = Listing(folder), set(), [""]
    while waiting:
        prefix = waiting.pop()
        if (real := os.path.realpath(folder / prefix)) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder / prefix) as scan:
                entries = sorted(scan, key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            listing.unreadable[prefix.rstrip("/")] = f"the folder cannot be read: {error.strerror}"
            continue
        for entry in entries:
            if is_litter(entry.name) or entry.name.startswith("~$"):  # Office's lock files
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):
                listing.unreadable[prefix + entry.name] = "the link leads nowhere"
            elif entry.is_dir():
                waiting.append(f"{prefix}{entry.name}/")
            else:
                listing.files.append(prefix + entry.name)
    listing.files.sort()
    return listing


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


class ImageFinder:
    """Finds the file that a table means, also when the table was written where case does not matter."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in list_folder(self.folder).photos:
            for spelling in (name, name.rpartition(".")[0]):
                names[folded(spelling)].append(name)
        return names

    def find(self, name: str) -> Path | None:
        for exact in (name, f"images/{name}"):
            if os.path.isfile(path := os.path.join(self.folder, exact)):
                return Path(path)
        for prefix in _USUAL_IMAGE_FOLDERS:
            if len(matches := self._by_loose_name.get(prefix + folded(name), [])) == 1:
                return self.folder / matches[0]
        return None
