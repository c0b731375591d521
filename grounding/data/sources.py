"""Opens the data that a config names, packing or rendering it into the cache where needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from grounding.config.schema import WORLD, Config
from grounding.config.sections.data import Source
from grounding_datasets.columns import Columns
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import expand_variables
from grounding_datasets.common.logs import log
from grounding_datasets.common.secrets import without_secrets
from grounding_datasets.instructions import Instruction, read_instructions
from grounding_datasets.packing import REJECTED, Packer
from grounding_datasets.shards import Shards, open_shards, refuse_if_too_many_bad
from grounding_datasets.source_plan import Plan, plan_source
from grounding_datasets.world import World


@dataclass
class Split:
    sources: list[Shards]
    weights: list[float]
    skipped: list[str]  # why each unusable sample or row was left out
    plans: list[str] = field(default_factory=list)  # a few lines on how each source was read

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
    if allowed := [pair for pair in pairs if not (unwanted and unwanted(" ".join(pair)))]:
        return allowed
    left = " that data.drop_stating leaves" if unwanted else ""
    raise GroundingError(f"{name} has no instructions{left}. Add rows with an instruction and an answer.")


def _columns(source: Source) -> Columns:
    return Columns(source.image_column, source.caption_column, source.label_column, tuple(source.templates))


def plan_for(source: Source) -> Plan:
    """How a source will be read. Of shards, only those of its split remain."""
    plan = plan_source(expand_variables(source.path), _columns(source), images_elsewhere=bool(source.images))
    if plan.is_shards:
        if source.images or source.only or source.size or _columns(source) != Columns():
            raise GroundingError(f"{source.path} is shards already, so pack's options would be ignored. Remove them.")
        plan.choose(source.split)
    return plan


def _packer(source: Source, plan: Plan) -> Packer:
    images, only = (Path(expand_variables(name)) if name else None for name in (source.images, source.only))
    return Packer(plan, images, only, source.split, source.size, _columns(source))


def packer_for(source: Source) -> Packer | None:
    """What packs a source, or None if it is shards already."""
    plan = plan_for(source)
    return None if plan.is_shards else _packer(source, plan)


def open_splits(config: Config) -> tuple[Split, Split, Split]:
    """The data for training, validation and testing."""
    train, validation, test = (open_split(config, name) for name in ("train", "validation", "test"))
    if share := config.data.holdout:
        train.sources, test.sources = map(list, zip(*(source.divided(share) for source in train.sources), strict=True))
        if len(test.pooled) < 2:
            raise GroundingError(
                f"data.holdout={share} leaves fewer than two images to test on. Raise it, or add data."
            )
    return train, validation, test


def open_split(config: Config, name: str) -> Split:
    """The shards of `data.train`, `data.validation` or `data.test`."""
    limit, split = config.data.max_bad_share, Split([], [], [])
    opened: list[tuple[Source, list[str]]] = []
    for source in getattr(config.data, name):
        if source.path == WORLD:
            opened.append((source, [str(planted_world(config).shards(name))]))
        elif (plan := plan_for(source)).is_shards:
            opened.append((source, plan.locations))
            split.plans += plan.describe()
        else:
            packed = _packer(source, plan).into_cache()
            messages = [without_secrets(f"{row.where}: {row.reason}.") for row in packed.faults]
            listing = str(packed.folder / REJECTED)
            refuse_if_too_many_bad(len(messages), packed.rows, limit, "".join(messages[:1]), listing)
            opened.append((source, [str(packed.folder)]))
            split.skipped += messages
            split.plans += packed.plan
    if split.plans:
        log.info("data.%s: %s", name, "\n  ".join(split.plans))

    if any(source.weight for source, _ in opened):
        split.sources = [open_shards(locations, source.caption_field, limit) for source, locations in opened]
        split.weights = [source.weight or 1.0 for source, _ in opened]
    else:
        # One pool, so that a list of files is the same data as the pattern that names them.
        by_field: dict[str | None, list[str]] = {}
        for source, locations in opened:
            by_field.setdefault(source.caption_field, []).extend(locations)
        parts = [open_shards(locations, caption_field, limit) for caption_field, locations in by_field.items()]
        split.sources, split.weights = [Shards.joined(parts)], [1.0]
    if not any(source.split for source, _ in opened):
        split.pooled.require_one_split()
    skipped = split.skipped
    skipped += [without_secrets(problem.message) for problem in split.pooled.problems]
    if skipped:
        log.warning("data.%s: unusable and skipped in every arm: %d. The first: %s", name, len(skipped), skipped[0])
    return split
