"""What counts as a caption, wherever it comes from."""

from typing import Any

from grounding_datasets.common.errors import GroundingError

MAX_CAPTION_CHARACTERS = 10_000
# The keys under which other tools put the text when a caption is an object.
_TEXT_KEYS = ("raw", "caption", "text")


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
