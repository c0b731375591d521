"""A set of WebDataset shards as one numbered list of usable samples."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from grounding_datasets import shard_index
from grounding_datasets.common.cache import ensure_cached, is_cached
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import cache_dir, digest
from grounding_datasets.common.progress import bar, core_count, in_processes
from grounding_datasets.locations import ShardFile, find_shards, require_shards
from grounding_datasets.remote import is_remote
from grounding_datasets.shard_index import Problem
from grounding_datasets.splits import split_in

MAX_BAD_SHARE = 0.05
_BYTES_WORTH_A_PROCESS = 30e6


class Shard:
    def __init__(self, file: ShardFile, index: Path) -> None:
        self.file, self.index = file, index
        self.table, self.notes = shard_index.read_index(index)
        self.image_ids: np.ndarray = self.table["image_id"].to_numpy()
        self._captions = self.table["captions"]

    def __reduce__(self) -> tuple[type["Shard"], tuple[ShardFile, Path]]:
        return Shard, (self.file, self.index)  # Other processes map the index; they do not get a copy.

    def __len__(self) -> int:
        return len(self.image_ids)

    def captions(self, row: int) -> list[str]:
        return self._captions[row].as_py()

    def image(self, row: int) -> bytes:
        for _ in range(2):
            with self.file.open() as file:
                file.seek(self.table["offset"][row].as_py())
                data = file.read(self.table["size"][row].as_py())
            if shard_index.image_id(data) == self.image_ids[row]:
                return data
            self.file.copy_path.unlink(missing_ok=True)  # The damage may be only in the cache's copy.
        raise GroundingError(f"The shard {self.file.name} changed while in use. Restore it and run again.")


@dataclass
class Shards:
    shards: list[Shard]

    def __post_init__(self) -> None:
        self.starts = np.cumsum([0, *map(len, self.shards)])

    @classmethod
    def joined(cls, parts: Iterable["Shards"]) -> "Shards":
        return cls([shard for part in parts for shard in part.shards])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def digest(self) -> str:
        """Depends on the images and captions alone, not on where they are filtered."""
        return digest([shard.notes["content"] for shard in self.shards])

    @property
    def caption_count(self) -> int:
        return sum(len(shard.table["captions"].values) for shard in self.shards)

    @property
    def problems(self) -> list[Problem]:
        return [Problem(**problem) for shard in self.shards for problem in shard.notes["problems"]]

    def require_one_split(self) -> None:
        """Refuse shards whose members' names put test images beside others, unless the shards' own names say more."""
        unnamed = [shard for shard in self.shards if not split_in(Path(shard.file.name).name)]
        found = sorted({split for shard in unnamed for split in shard.notes["splits"]})
        if "test" in found and len(found) > 1:
            name = next(shard.file.name for shard in unnamed if "test" in shard.notes["splits"])
            raise GroundingError(
                f"The shards, {name} among them, have members in the splits {', '.join(found)}, which would be mixed. "
                "Extract the files, and pack their folder with --split."
            )

    def locate(self, samples: Iterable[int]) -> list[tuple[Shard, int]]:
        numbers = np.fromiter(samples, np.int64)
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        rows = numbers - self.starts[owners]
        return [(self.shards[owner], row) for owner, row in zip(owners.tolist(), rows.tolist(), strict=True)]

    def spread(self, count: int) -> list[tuple[Shard, int]]:
        """At most `count` samples, evenly spaced, because shards may be sorted by class."""
        return self.locate(np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int))

    def pictures(self, most: int | None = None) -> tuple[list[tuple[Shard, int]], list[list[str]]]:
        """Each distinct image with all its captions, even where the shards give it a sample for each."""
        pictures: dict[int, tuple[tuple[Shard, int], list[str]]] = {}
        for shard, row in self.spread(most or len(self)):
            pictures.setdefault(shard.image_ids[row], ((shard, row), []))[1].extend(shard.captions(row))
        return [image for image, _ in pictures.values()], [captions for _, captions in pictures.values()]

    def all_captions(self) -> Iterator[str]:
        for shard in self.shards:
            yield from shard.table["captions"].flatten().to_pylist()

    def without_captions(self, unwanted: Callable[[str], bool], rule_name: str) -> "Shards":
        """A view without those captions, nor the samples that had no other. `rule_name` keys the cache."""
        return self._view(lambda row: [caption for caption in row["captions"] if not unwanted(caption)], rule_name)

    def divided(self, share: float) -> tuple["Shards", "Shards"]:
        """Views of the other images, and of about this share of them. An image's content decides its side."""

        def side(held_out: bool) -> "Shards":
            return self._view(
                lambda row: row["captions"] if (row["image_id"] % 10**6 < share * 10**6) == held_out else [],
                f"held out: {held_out}, {share}",
            )

        return side(False), side(True)

    def _view(self, captions_of: Callable[[dict[str, Any]], list[str]], rule_name: str) -> "Shards":
        def write(shard: Shard, scratch: Path) -> None:
            rows = [row | {"captions": captions_of(row)} for row in shard.table.to_pylist()]
            shard_index.write_index(scratch, [row for row in rows if row["captions"]], shard.notes)

        filtered = []
        for shard in self.shards:
            index = cache_dir("indexes") / f"{digest(shard.index.name, rule_name)}.arrow"
            filtered.append(Shard(shard.file, ensure_cached(index, partial(write, shard))))
        return Shards(filtered)

    def why_empty(self) -> str:
        suffixes = sum((Counter(shard.notes["suffixes"]) for shard in self.shards), Counter[str]())
        found = ", ".join(f".{suffix} ({count})" for suffix, count in suffixes.most_common(12)) or "none"
        example = "".join(f" For example: {problem.message}" for problem in self.problems[:1])
        return (
            f"{self.shards[0].file.name} has no usable image-caption pair. Suffixes found: {found}. A pair is an image "
            f"and a .txt of the same name, or a .json whose caption field you can name with caption_field.{example}"
        )


def _index(files: list[ShardFile], caption_field: str | None) -> Iterator[Problem | None]:
    """Index the shards that the cache does not know; yields each one's damage."""
    new = [file for file in files if not is_cached(shard_index.index_path(file, caption_field))]
    large = any(is_remote(file.location) for file in new) or (
        sum(Path(file.location).stat().st_size for file in new) > _BYTES_WORTH_A_PROCESS
    )
    jobs = [(file, caption_field) for file in new]
    results = in_processes(shard_index.build_index, jobs, core_count() if large else 1)
    yield from bar("Reading shards", results, total=len(new))


def _load(files: list[ShardFile], caption_field: str | None) -> Shards:
    paths = [shard_index.index_path(file, caption_field) for file in files]
    return Shards([Shard(file, path) for file, path in zip(files, paths, strict=True) if is_cached(path)])


def survey(patterns: Iterable[str], caption_field: str | None = None) -> tuple[Shards, list[Problem]]:
    """The readable shards, and a problem for each missing or damaged one."""
    files, missing = find_shards(patterns)
    problems = [Problem("missing", name, None, message) for name, message in missing.items()]
    problems += filter(None, _index(files, caption_field))
    return _load(files, caption_field), problems


def open_shards(
    patterns: Iterable[str], caption_field: str | None = None, max_bad_share: float = MAX_BAD_SHARE
) -> Shards:
    """Shards fit to train or measure on. Raises rather than give a silently shorter data set."""
    files = require_shards(patterns)
    # The first goes alone, so that a wrong layout fails at once and not after a thousand shards.
    for group in (files[:1], files):
        if damaged := [problem for problem in _index(group, caption_field) if problem]:
            raise GroundingError(damaged[0].message)
        shards = _load(group, caption_field)
        if not len(shards) and (group is files or sum(shards.shards[0].notes["suffixes"].values()) > 100):
            raise GroundingError(shards.why_empty())
    problems = shards.problems
    example = problems[0].message if problems else ""
    refuse_if_too_many_bad(len(problems), len(shards), max_bad_share, example, "the output of `grounding check`")
    return shards


def refuse_if_too_many_bad(bad: int, good: int, max_bad_share: float, example: str, listing: str) -> None:
    """One bad sample is let pass in a set of any size, unless the share is zero."""
    if bad > max_bad_share * (bad + good) and (bad > 1 or max_bad_share == 0):
        raise GroundingError(
            f"{bad:,} of {bad + good:,} samples or rows are unusable, more than the {max_bad_share:.0%} allowed. "
            f"The first: {example} All are in {listing}. Mend them, or raise data.max_bad_share."
        )
