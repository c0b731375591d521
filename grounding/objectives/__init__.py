"""The training objectives. Each is a module of this package, of one of two kinds.

- `losses(model, batch, outputs)` gives named terms: this batch's share of the step's.
- An objective that needs the whole step has `features(model, batch, outputs)`, which gives two tensors, such as the
  images' and the texts'. `compare(first, second, pairing, ranks)` gets the rows of all this rank's batches, gives its
  share of the terms, and uses no parameter.

A term with a `/` in its name is only logged.
"""

import importlib
from typing import Any


def objective(name: str) -> Any:
    """Imported on use, so that reading a config does not import torch."""
    return importlib.import_module(f"{__name__}.{name}")
