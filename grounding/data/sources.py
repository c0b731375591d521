"""Opens the data that a config names, packing or rendering it into the cache where needed."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from grounding.config.schema import WORLD, Config
from grounding.config.sections.data import Source
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import expand_variables
from grounding_datasets.common.logs import log
from grounding_datasets.importers import Columns
from grounding_datasets.instructions import Instruction, read_instructions
from grounding_datasets.locations import expand, is_shard_name, shards_in
from grounding_datasets.packing import Packer
from grounding_datasets.remote import is_remote
from grounding_datasets.shards import Shards, open_shards, refuse_if_too_many_bad
from grounding_datasets.world import World


@dataclass
class Split:
    sources: list[Shards]
    weights: list[float]
    skipped: list[str]  # why each unusable sample or row was left out
    plans: list[str] = field(default_factory=list)  # for each source that was packed, a few lines on how it was read

    @property
    def pooled(self) -> Shards:
        return Shards.joined(self.sources)


def planted_world(config: Config) -> World:
    return World(config.world.seed, config.world.nouns, config.world.images_per_noun)


def open_instructions(config: Config, unwanted: Callable[[str], bool] | None) -> list[Instruction]:
    if not config.instruct:
        return []
    name = config.instruct.data
    pairs = planted_world(config).instructions() if name == WORLD else read_instructions(Path(expand_variables(name)))
    if kept := [pair for pair in pairs if not (unwanted and unwanted(" ".join(pair)))]:
        return kept
    left = " that data.drop_stating leaves" * bool(unwanted)
    raise GroundingError(f"{name} has no instructions{left}. Add rows with an instruction and an answer.")


def packer_for(source: Source) -> Packer | None:
    """None if the source is shards already."""
    path = expand_variables(source.path)
    images, only = (Path(expand_variables(name)) if name else None for name in (source.images, source.only))
    columns = Columns(source.image_column, source.caption_column, source.label_column, tuple(source.templates))
    first = path if is_remote(path) else expand(path)[0]
    if is_remote(first) or (shards_in(Path(first)) if os.path.isdir(first) else is_shard_name(first)):
        if images or only or source.split or source.size or columns != Columns():
            raise GroundingError(f"{source.path} is shards already, so pack's options would be ignored. Remove them.")
        return None
    return Packer(path, images, only, source.split, source.size, columns)


def open_split(config: Config, name: str) -> Split:
    limit = config.data.max_bad_share
    skipped: list[str] = []
    opened = []
    for source in getattr(config.data, name):
        if source.path == WORLD:
            pattern = str(planted_world(config).shards(name))
        elif packer := packer_for(source):
            folder, packed, faults = packer.into_cache()
            messages = [f"{row.where}: {row.reason}." for row in faults]
            refuse_if_too_many_bad(len(faults), packed, limit, "".join(messages[:1]), f"{folder}/rejected.jsonl")
            pattern = str(folder)
            skipped += messages
        else:
            pattern = expand_variables(source.path)
        opened.append((source, pattern))

    if any(source.weight for source, _ in opened):
        sources = [open_shards([pattern], source.caption_field, limit) for source, pattern in opened]
        split = Split(sources, [source.weight for source, _ in opened], skipped)
    else:
        # One pool, so that a list of files is the same data as the pattern that names them.
        fields = dict.fromkeys(source.caption_field for source, _ in opened)
        parts = [open_shards([p for source, p in opened if source.caption_field == f], f, limit) for f in fields]
        split = Split([Shards.joined(parts)], [1.0], skipped)
    skipped += [problem.message for problem in split.pooled.problems]
    if skipped:
        log.warning("data.%s: unusable and skipped in every arm: %d. The first: %s", name, len(skipped), skipped[0])
    return split
