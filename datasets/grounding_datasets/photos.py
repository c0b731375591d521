"""Images to look at, wherever they are: files, folders, shards or memory. Captions are not needed."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from PIL import Image

from grounding_datasets import images
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import StrPath
from grounding_datasets.common.progress import bar, chunks, core_count
from grounding_datasets.listing import list_folder
from grounding_datasets.locations import expand, is_shard_name
from grounding_datasets.remote import is_remote
from grounding_datasets.shard_index import NO_CAPTIONS
from grounding_datasets.shards import Shard, open_shards

T = TypeVar("T")
Unreadable = dict[str, str | None]  # path, key, reason


@dataclass(frozen=True, slots=True)
class Photo:
    path: str
    key: str | None = None  # the sample, if `path` is a shard
    content: Callable[[], images.Encoded] | None = field(default=None, compare=False)  # None for a file
    content_id: int | None = field(default=None, compare=False)

    def read(self) -> images.Encoded:
        return self.content() if self.content else images.read_file(Path(self.path))

    def stamp(self) -> str:
        """Changes when the image does."""
        if self.content_id is not None:
            return str(self.content_id)
        try:
            status = os.stat(self.path)
        except OSError:
            return ""  # Reading it will say what is wrong.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def where(self) -> dict[str, str | None]:
        return {"path": self.path, "key": self.key}


def photo_of(image: StrPath | Image.Image) -> Photo:
    return Photo("a PIL image", content=lambda: image) if isinstance(image, Image.Image) else Photo(os.fspath(image))


def photo_in(shard: Shard, row: int) -> Photo:
    key = shard.table["key"][row].as_py()
    return Photo(shard.file.name, key, partial(shard.image, row), int(shard.image_ids[row]))


@dataclass
class Found:
    photos: list[Photo]
    skipped: list[Unreadable]
    searched: list[str]  # the folders and shards that were listed whole
    unreachable: list[str] = field(default_factory=list)  # closed folders and broken links inside those


def find_photos(sources: Iterable[str]) -> Found:
    """Each source is an image, a folder of images or of shards, a shard, or a pattern for any of them."""
    found, patterns = Found([], [], []), []
    for name in (name for source in sources for name in expand(source)):
        if os.path.isdir(name):
            folder = os.path.abspath(name)
            listing = list_folder(Path(folder))
            if inside := listing.shards():
                patterns += inside
            elif listing.photos or listing.unreadable:
                found.photos += [Photo(os.path.join(folder, file)) for file in listing.photos]
                archives = [os.path.join(folder, file) for file in listing.others if is_shard_name(file)]
                reason = "an archive beside photos is read only if it is named"
                found.skipped += [{"path": archive, "key": None, "reason": reason} for archive in archives]
            else:
                raise GroundingError(f"{name} holds no images and no shards. Check the path.")
            for place, why in listing.unreadable.items():
                found.skipped.append({"path": os.path.join(folder, place), "key": None, "reason": why})
                found.unreachable.append(os.path.join(folder, place))
            found.searched.append(folder)
        elif is_remote(name) or is_shard_name(name):
            patterns.append(name if is_remote(name) else os.path.abspath(name))
        elif os.path.lexists(name):
            found.photos.append(Photo(os.path.abspath(name)))
        else:
            raise GroundingError(f"{name} does not exist. Check the path.")
    if patterns:
        shards = open_shards(patterns, NO_CAPTIONS, max_bad_share=1)
        found.photos += [photo_in(shard, row) for shard in shards.shards for row in range(len(shard))]
        found.skipped += [{"path": bad.shard, "key": bad.key, "reason": bad.message} for bad in shards.problems]
        found.searched += [shard.file.name for shard in shards.shards]
    found.photos = list(dict.fromkeys(found.photos))
    return found


def require_some(usable: int, skipped: list[Unreadable]) -> None:
    if not usable:
        example = "".join(f" {bad['path']}: {bad['reason']}." for bad in skipped[:1])
        raise GroundingError(f"There is no image that can be read.{example} Name images, folders or shards.")


def read_in_batches(
    photos: Iterable[Photo], convert: Callable[[images.Encoded], T], size: int, skipped: list[Unreadable] | None
) -> Iterator[tuple[list[Photo], list[T]]]:
    """The next batch is decoded while the caller works on this one."""

    def settled(batch: list[tuple[Photo, Future[T]]]) -> Iterator[tuple[list[Photo], list[T]]]:
        read, values = [], []
        for photo, result in batch:
            try:
                values.append(result.result())
                read.append(photo)
            except images.BadImage as error:
                if skipped is None:
                    raise GroundingError(f"Cannot use {photo.path}: {error}. Check the file.") from error
                skipped.append(photo.where() | {"reason": str(error)})
        progress.update(len(batch))
        if read:
            yield read, values

    listed, waiting = list(photos), list[tuple[Photo, Future[T]]]()
    with ThreadPoolExecutor(core_count()) as pool, bar("Reading images", total=len(listed), unit=" images") as progress:
        for batch in chunks(listed, size):
            started = [(photo, pool.submit(lambda photo: convert(photo.read()), photo)) for photo in batch]
            yield from settled(waiting)
            waiting = started
        yield from settled(waiting)
