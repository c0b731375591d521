"""`retrieval`: how well a model matches the images and captions of any shards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grounding.inference.loading import ModelLike, load
from grounding_datasets.common.files import StrPath, as_strings
from grounding_datasets.common.logs import log
from grounding_datasets.photos import photo_in
from grounding_datasets.shards import open_shards
from grounding_eval.retrieval import retrieval_report


def retrieval(
    run: ModelLike,
    shards: Sequence[StrPath] | StrPath,
    *,
    caption_field: str | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Recall and median rank in both directions, with every image and caption of the shards as the gallery.

    `run` is anything that `load` takes or gives.
    """
    pairs = open_shards(as_strings(shards), caption_field)
    if problems := pairs.problems:
        log.warning("Unusable and skipped: %d. The first: %s", len(problems), problems[0].message)
    model, (locations, captions) = load(run, device=device, precision=precision), pairs.pictures()
    images = np.concatenate([batch for _, batch in model.embedded(photo_in(*location) for location in locations)])
    texts = model.encode_text([caption for own in captions for caption in own])
    owners = np.repeat(np.arange(len(captions)), list(map(len, captions)))
    return retrieval_report(images, texts, owners) | {"skipped": len(problems), "precision": model.precision}
