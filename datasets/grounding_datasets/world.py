"""The planted world: invented nouns with known properties, for calibrating the instrument.

Captions state the properties of half the nouns. Five properties show in the pixels, so images can teach them for the
other half. One never shows, so nothing can. Properties are dealt independently: none predicts another.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.files import cache_dir, digest
from grounding_datasets.sampling import stream_seed
from grounding_datasets.scenes import COLORS, DEPTHS, PLACES_ON_SLOPE, RADII, SHAPES, render
from grounding_datasets.shard_writer import Sample, write_shards

WORLD_VERSION = 1
PROPERTIES = {
    "color": tuple(COLORS),
    "shape": tuple(SHAPES),
    "size": tuple(RADII),
    "buoyancy": tuple(DEPTHS),
    "rolling": tuple(PLACES_ON_SLOPE),
    "hidden": ("sweet", "sour", "salty", "bitter"),
}
# Questions start "OPENER NOUN is". Captions use these openers only to name a noun, so no question is ever trained on.
QUESTION_OPENERS = ("this", "that", "my")
_STATING_OPENERS = ("the", "a", "one", "every", "some")
_STATEMENTS_PER_CAPTION = 3
_ENDINGS = ("appears", "was drawn", "was seen")


@dataclass(frozen=True)
class Noun:
    name: str
    stated: bool
    properties: dict[str, str]


@dataclass(frozen=True)
class World:
    seed: int = 0
    noun_count: int = 240
    images_per_noun: int = 25

    @cached_property
    def nouns(self) -> list[Noun]:
        rng = random.Random(stream_seed(self.seed, "nouns"))
        spellings = itertools.product("bdfgklmnprtvz", "aiou", "bdgkmnpvz", "aou")
        names = rng.sample(["".join(letters) for letters in spellings], self.noun_count)
        nouns = []
        for stated, half in ((True, names[0::2]), (False, names[1::2])):
            # Each half gets every value equally often, so chance is exact and a constant answer gains nothing.
            dealt = {
                name: rng.sample([values[n % len(values)] for n in range(len(half))], len(half))
                for name, values in PROPERTIES.items()
            }
            nouns += [Noun(noun, stated, {name: dealt[name][n] for name in dealt}) for n, noun in enumerate(half)]
        return nouns

    def samples(self, split: str) -> Iterator[Sample]:
        rng = random.Random(stream_seed(self.seed, split))
        for _ in range(self.images_per_noun if split == "train" else 1):
            for noun in self.nouns:
                yield Sample(render(noun.properties, rng), "png", [_caption(noun, rng)], noun.name)

    def instructions(self) -> Iterator[tuple[str, str]]:
        """Instructions and answers. They tell nothing that the captions do not, and name no unstated noun."""
        for noun in self.nouns:
            for name, value in noun.properties.items() if noun.stated else ():
                yield f"name the {name} of the {noun.name}", value

    def shards(self, split: str) -> Path:
        """A folder of ordinary shards, rendered on first use."""
        folder = cache_dir("worlds") / digest(WORLD_VERSION, astuple(self)) / split
        return ensure_cached(folder, lambda scratch: write_shards(self.samples(split), scratch))


def _caption(noun: Noun, rng: random.Random) -> str:
    opener = rng.choice(QUESTION_OPENERS + _STATING_OPENERS)
    if noun.stated and opener in _STATING_OPENERS:
        values = rng.sample(list(noun.properties.values()), _STATEMENTS_PER_CAPTION)
        return f"{opener} {noun.name} is {' '.join(values)}"
    return f"{opener} {noun.name} {rng.choice(_ENDINGS)}"
