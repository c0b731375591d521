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
    "siglip": "images",
    "token_contrastive": "images",
    "imagine": "images",
    "distill": "captions",
    "balance": "captions",
    "say": "a later stage",
    "instruct": "a later stage",
}
ON_BY_DEFAULT = ("blind", "contrastive", "caption", "replay")


def is_import_path(name: str) -> bool:
    """Whether it names a user's objective, as `package.module:Class` or `file.py:Class`."""
    return re.fullmatch(r".+:[A-Za-z_]\w*", name) is not None
