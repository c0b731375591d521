"""What counts as a caption, wherever it comes from."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import parse_json

MAX_CAPTION_CHARACTERS = 10_000
TEXT_SUFFIXES = ("txt", "text", "caption")
# The keys under which other tools put the text when a caption is an object.
_TEXT_KEYS = ("raw", "caption", "text")
_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# What pandas and databases write where there is no value.
_NO_VALUE = re.compile(r"nan|NaN|NULL|N/A|<NA>|\[\]")


class BadCaption(GroundingError):
    """One sample's captions cannot be used."""


def clean_captions(value: Any) -> list[str]:
    """One caption or a list of them, as a non-empty list with runs of white space made single spaces."""
    captions = []
    for caption in value if isinstance(value, list) else [value]:
        if isinstance(caption, dict):
            caption = next((caption[key] for key in _TEXT_KEYS if key in caption), caption)
        if caption is None:
            continue
        if not isinstance(caption, str):
            raise BadCaption("the caption is not text")
        if len(caption) > MAX_CAPTION_CHARACTERS:
            raise BadCaption(f"the caption is longer than {MAX_CAPTION_CHARACTERS:,} characters")
        # JSON can hold half of an emoji, which no tokenizer accepts.
        captions.append(" ".join(caption.encode(errors="ignore").decode().replace("\0", "").split()))
    if not any(captions):
        raise BadCaption("the caption is empty")
    return [caption for caption in captions if caption]


def captions_in_cell(cell: Any) -> list[Any]:
    """The captions of a table's cell: one, a list (also as JSON, Python or NumPy prints it), or a chat's answers."""
    if isinstance(cell, str):
        if _NO_VALUE.fullmatch(text := cell.strip()):
            return []
        if re.match(r"""\[\s*\{?['"]""", text) and text.endswith("]"):
            cell = _parse_list(text)
    values = [value for value in (cell if isinstance(cell, list) else [cell]) if value is not None]
    if values and all(isinstance(turn, dict) and ("from" in turn or "role" in turn) for turn in values):
        answers = (turn for turn in values if turn.get("from", turn.get("role")) in ("gpt", "assistant"))
        return [turn.get("value", turn.get("content")) for turn in answers]
    return values


def _parse_list(text: str) -> list[Any]:
    with suppress(ValueError):
        return parse_json(text)
    # String by string, because NumPy writes no commas, and Python would join its strings into one.
    if re.fullmatch(rf"\[\s*+(?:(?:{_QUOTED})[\s,]*+)*+\]", text):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(string) for string in re.findall(_QUOTED, text)]
    raise BadCaption("the caption looks like a list but cannot be read as one")


def sidecar_captions(text: str | None, record: Any, caption_field: str | None) -> Any:
    """The captions in the text file and the JSON record that go with an image, or None."""
    fields = record if isinstance(record, dict) else {}
    if caption_field:
        return fields.get(caption_field)
    if fields.get("captions"):
        return fields["captions"]
    if text is not None:
        # One caption a line, unless the record shows that the lines are one caption, as img2dataset's does.
        return text if fields.get("caption") == text else text.split("\n")
    return next((fields[name] for name in ("caption", "text", "txt") if name in fields), None)
