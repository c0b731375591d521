"""The names of the built-in objectives. A config is read without importing any of them, or torch."""

import re
from typing import Literal

Input = Literal["captions", "images", "corpus", "a later stage"]

# What an arm must have for each to apply. A test holds this to the objectives' own `needs`.
OBJECTIVES: dict[str, Input] = {
    "blind": "captions",
    "contrastive": "images",
    "caption": "images",
    "replay": "corpus",
    "anchor": "captions",
    "siglip": "images",
    "token_contrastive": "images",
    "imagine": "images",
    "distill": "captions",
    "balance": "captions",
    "say": "a later stage",
    "instruct": "a later stage",
}
DEFAULT_WEIGHTS = {"blind": 1.0, "contrastive": 1.0, "caption": 1.0}
# A pretrained LM is harmed by learning a corpus's next tokens, and a new one has nothing to be anchored to.
FOR_PRETRAINED_LM, FOR_NEW_LM = {"anchor": 3.0}, {"replay": 1.0}


def is_import_path(name: str) -> bool:
    """Whether it names a user's objective, as `package.module:Class` or `file.py:Class`."""
    return re.fullmatch(r".+:[A-Za-z_]\w*", name) is not None
