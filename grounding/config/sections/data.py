"""The `data` and `world` sections."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from grounding.config.sections.base import Count, Rate, Section, Share


class Source(Section):
    path: str
    """Shards (file, folder, glob, brace pattern or URL), anything that `pack` takes, or `world`."""
    weight: Rate | None = None
    """This source's share of each batch, relative to the others. With no weights, all samples count alike."""
    caption_field: str | None = None
    """The JSON field of a shard's samples that holds the caption."""
    images: str | None = None
    """This and the keys below are `pack`'s options."""
    only: str | None = None
    split: str | None = None
    """Also selects among shards, by their names. `train+validation` takes both."""
    size: Count | None = None
    image_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    templates: list[str] = []


class TextCorpus(Section):
    path: str | None = None
    """A UTF-8 file of plain text, for `anchor` and `replay`. Without one, the untouched LM writes the anchor's."""
    passages: Count = 4
    """Passages added to each step."""
    length: Annotated[int, Field(ge=2)] = 64
    """Tokens in a passage."""


class Data(Section):
    train: Annotated[list[Source], Field(min_length=1)]
    """One source or a list. A source is a path, or a mapping with the keys below."""
    validation: list[Source] = []
    """Held-out pairs for the curves during training."""
    test: list[Source] = []
    """Held-out pairs for retrieval and for the check that the image is used."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """In place of `test`, the share of the images of `train` that no arm trains on."""
    text: TextCorpus | None = None
    max_caption_tokens: Annotated[int, Field(ge=3)] = 64
    """Longer captions are cut. The start and end tokens count."""
    max_bad_share: Share = 0.05
    """The share of unusable samples beyond which a run is refused."""
    drop_stating: bool = False
    """Remove from all arms the captions and corpus lines that state a probe item's answer."""

    @field_validator("train", "validation", "test", mode="before")
    @classmethod
    def _as_sources(cls, value: Any) -> Any:
        values = value if isinstance(value, list) else [] if value is None else [value]
        return [{"path": str(source)} if isinstance(source, str | Path) else source for source in values]

    @field_validator("text", mode="before")
    @classmethod
    def _as_corpus(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _weights_for_all_or_none(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every source of train a weight, or none")
        if self.holdout and self.test:
            raise ValueError("give either test or holdout")
        return self


class PlantedWorld(Section):
    seed: int = 0
    """Draws the nouns, their properties and the scenes."""
    nouns: Annotated[int, Field(ge=24, le=1392, multiple_of=24)] = 240
    """A multiple of 24, so that each half gets every value equally often."""
    images_per_noun: Count = 25
