"""The training objectives. Each is a module of this package, of one of two kinds.

- `losses(model, batch, outputs)` gives named terms: this batch's share of the step's.
- An objective that needs the whole step's negatives has `features(model, batch, outputs)`, which gives a matrix for the
  images and one for the text, and `compare(images, texts, pairing, ranks)`, which gives this rank's share of the terms
  and uses no parameter.
"""

import importlib
from typing import Any

# Each objective's module, and the input that an arm must have for it to apply.
OBJECTIVES = {"blind": "captions", "contrastive": "images", "caption": "images", "replay": "corpus", "siglip": "images"}
OBJECTIVES |= {"token_contrastive": "images", "imagine": "images", "say": "lesson"}
ON_BY_DEFAULT = ("blind", "contrastive", "caption", "replay")


def objective(name: str) -> Any:
    """Imported on use, so that reading a config does not import torch."""
    return importlib.import_module(f"{__name__}.{name}")
