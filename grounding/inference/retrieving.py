"""`retrieval`: how well a model matches the images and captions of any shards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grounding.inference.loading import ModelLike, load
from grounding_datasets.columns import Columns
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import StrPath, as_strings
from grounding_datasets.common.logs import log
from grounding_datasets.photos import photo_in
from grounding_datasets.shards import open_shards
from grounding_datasets.source_plan import plan_source
from grounding_eval.retrieval import retrieval_report


def retrieval(
    run: ModelLike,
    shards: Sequence[StrPath] | StrPath,
    *,
    split: str | None = None,
    caption_field: str | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Recall and median rank in both directions, with every image and caption of the shards as the gallery.

    `run` is anything that `load` takes or gives.
    """
    plans = [plan_source(source, Columns()) for source in as_strings(shards)]
    for plan in plans:
        if not plan.is_shards:
            raise GroundingError(f"{plan.source} is not shards. Run `grounding pack` on it first.")
        plan.choose(split)
    pairs = open_shards([location for plan in plans for location in plan.locations], caption_field)
    if problems := pairs.problems:
        log.warning("Unusable and skipped: %d. The first: %s", len(problems), problems[0].message)
    model, (locations, captions) = load(run, device=device, precision=precision), pairs.pictures()
    images = np.concatenate([batch for _, batch in model.embedded(photo_in(*location) for location in locations)])
    texts = model.encode_text([caption for of_image in captions for caption in of_image])
    owners = np.repeat(np.arange(len(captions)), list(map(len, captions)))
    return retrieval_report(images, texts, owners) | {"skipped": len(problems), "precision": model.precision}
