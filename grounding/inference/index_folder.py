"""An index on disk: a table of images, and their embeddings as rows of 16-bit floats.

Embeddings are only ever appended, and reach the disk before the table names them. So a kill at any moment leaves a
whole index, and it can be searched while it grows.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypedDict, cast

import numpy as np

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import atomic, read_versioned, write_json
from grounding_datasets.photos import Photo

INDEX_FORMAT = 1
RECORD, TABLE, EMBEDDINGS = "index.json", "images.sqlite", "embeddings.f16"
# A path is bytes, because not every file's name is text. A row with none is an image that has gone or changed.
_SCHEMA = """
CREATE TABLE images (row INTEGER PRIMARY KEY, path BLOB, key TEXT, stamp TEXT);
CREATE INDEX gone ON images (row) WHERE path IS NULL;
"""


class IndexRecord(TypedDict):
    format: int
    model: str
    weights: str  # their digest
    width: int


class IndexFolder:
    def __init__(self, folder: Path, record: IndexRecord, table: sqlite3.Connection) -> None:
        self.folder, self.record, self._table = folder, record, table
        self.rows: int = table.execute("SELECT coalesce(max(row) + 1, 0) FROM images").fetchone()[0]
        self._row_bytes = 2 * record["width"]
        if self.rows and (folder / EMBEDDINGS).stat().st_size < self.rows * self._row_bytes:
            raise GroundingError(f"{folder / EMBEDDINGS} is cut short. Copy it again, or index into a new folder.")

    def entries(self) -> dict[Photo, tuple[int, str]]:
        """Each image's row and stamp."""
        rows = self._table.execute("SELECT row, path, key, stamp FROM images WHERE path IS NOT NULL")
        return {Photo(os.fsdecode(path), key): (row, stamp) for row, path, key, stamp in rows}

    def photo(self, row: int) -> Photo | None:
        path, key = self._table.execute("SELECT path, key FROM images WHERE row = ?", (row,)).fetchone()
        return path and Photo(os.fsdecode(path), key)

    def gone(self) -> list[int]:
        return [
            row for (row,) in self._table.execute("SELECT row FROM images WHERE path IS NULL AND row < ?", [self.rows])
        ]

    def embeddings(self) -> np.ndarray:
        return np.memmap(self.folder / EMBEDDINGS, "<f2", "c", shape=(self.rows, self.record["width"]))

    def add(self, photos: list[Photo], stamps: list[str], embeddings: np.ndarray) -> None:
        with (self.folder / EMBEDDINGS).open("ab") as file:
            file.truncate(self.rows * self._row_bytes)  # Anything beyond is from a write that was cut short.
            file.write(embeddings.astype("<f2").tobytes())
            file.flush()
            os.fsync(file.fileno())
        named = enumerate(zip(photos, stamps, strict=True), self.rows)
        with self._table:
            rows = ((row, os.fsencode(photo.path), photo.key, stamp) for row, (photo, stamp) in named)
            self._table.executemany("INSERT INTO images VALUES (?, ?, ?, ?)", rows)
        self.rows += len(photos)

    def forget(self, rows: Iterable[int]) -> None:
        with self._table:
            self._table.executemany("UPDATE images SET path = NULL WHERE row = ?", ([row] for row in rows))


def read_record(folder: Path) -> IndexRecord:
    if not (folder / RECORD).is_file() or not (folder / TABLE).is_file():
        raise GroundingError(f"{folder} is not an index. Make one with `grounding index`.")
    return cast(IndexRecord, read_versioned(folder / RECORD, INDEX_FORMAT))


def create_index(folder: Path, model: str, weights: str, width: int) -> None:
    with atomic(folder.resolve()) as scratch:
        write_json(scratch / RECORD, IndexRecord(format=INDEX_FORMAT, model=model, weights=weights, width=width))
        with closing(sqlite3.connect(scratch / TABLE)) as table:
            table.executescript(_SCHEMA)


@contextmanager
def open_index(folder: Path) -> Iterator[IndexFolder]:
    record = read_record(folder)
    try:
        with closing(sqlite3.connect(folder / TABLE, timeout=60)) as table:
            yield IndexFolder(folder, record, table)
    except sqlite3.Error as error:
        raise GroundingError(
            f"Cannot use {folder / TABLE}: {error}. Check the free space, or copy it again."
        ) from error
