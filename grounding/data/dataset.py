"""`dataset`: image-caption data as a torch Dataset, for a training loop of one's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

from grounding.config.files import load_config
from grounding.data.sources import open_split
from grounding_datasets.common.files import StrPath
from grounding_datasets.images import decode
from grounding_datasets.shards import Shards

SourceLike = StrPath | Mapping[str, Any]


class CaptionedImages(Dataset[tuple[Any, list[str]]]):
    """Each item is an upright sRGB image, or what `transform` makes of it, and the list of its captions."""

    def __init__(self, shards: Shards, transform: Callable[[Image.Image], Any] | None) -> None:
        self.shards, self.transform = shards, transform

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> tuple[Any, list[str]]:
        ((shard, row),) = self.shards.locate([range(len(self))[index]])
        image = decode(shard.image(row))
        return self.transform(image) if self.transform else image, shard.captions(row)


def dataset(
    shards: Sequence[SourceLike] | SourceLike, *, transform: Callable[[Image.Image], Any] | None = None
) -> CaptionedImages:
    """Open shards, or anything else that a config's `data.train` takes, with the samples that training would use."""
    sources = list(shards) if isinstance(shards, list | tuple) else [shards]
    return CaptionedImages(open_split(load_config({"data": {"train": sources}}), "train").pooled, transform)
