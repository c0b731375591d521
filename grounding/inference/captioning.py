"""`caption`: a sentence for each image of files, folders or shards."""

from collections.abc import Sequence
from typing import Any

from grounding.inference.decoding import Decoding
from grounding.inference.loading import ModelLike, load
from grounding_datasets.common.files import StrPath, as_strings
from grounding_datasets.photos import find_photos, require_some


def caption(
    model: ModelLike,
    images: Sequence[StrPath] | StrPath,
    *,
    beams: int = 1,
    temperature: float = 0.0,
    top_p: float = 1.0,
    max_tokens: int | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Unreadable images are listed under `skipped`."""
    decoding, found = Decoding(beams, temperature, top_p, max_tokens, seed), find_photos(as_strings(images))
    batches = load(model, device=device, precision=precision).captioned(found.photos, decoding, found.skipped)
    rows = [photo.where() | {"caption": text} for batch in batches for photo, text in zip(*batch, strict=True)]
    require_some(len(rows), found.skipped)
    return {"captions": rows, "skipped": found.skipped}
