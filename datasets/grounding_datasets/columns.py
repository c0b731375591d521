"""Which columns of a table hold the image, the captions, the label and the split, and how labels become captions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from grounding_datasets.common.errors import UsageError
from grounding_datasets.tables import column_name

IMAGE_COLUMNS = ["filepath", "file_path", "file_name", "filename", "image", "image_path", "image_name", "image_file"]
IMAGE_COLUMNS += ["img", "img_path", "jpg", "png", "photo", "picture", "path", "file"]
CAPTION_COLUMNS = ("captions", "caption", "text", "txt", "sentences", "sentence")
# Each of these may hold the captions, or something else.
DOUBTFUL_CAPTION_COLUMNS = ("title", "description", "comment")
LABEL_COLUMNS = ["label_name", "label", "class_name", "class", "category_name", "category"]
LABEL_COLUMNS += ["labels_name", "labels", "fine_label_name"]
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data_set", "dataset", "is_train", "is_test", "is_valid")
DEFAULT_TEMPLATE = "a photo of the {}"  # "a" would be wrong before a vowel, and the tower would learn that.


@dataclass(frozen=True)
class Header:
    """The use of each of a table's columns."""

    images: tuple[str, ...]  # the first, unless another holds the image itself
    captions: tuple[str, ...]
    label: str | None
    split: str | None
    rivals: tuple[str, ...]  # columns that could each be the captions

    @property
    def is_usable(self) -> bool:
        return bool(self.images and (self.captions or self.label))


@dataclass(frozen=True)
class Columns:
    """The user's word on where the image and the text are."""

    image: str | None = None
    caption: str | None = None
    label: str | None = None
    templates: Sequence[str] = ()
    whole_labels: bool = False  # whether `tench, Tinca tinca` keeps its synonyms

    def __post_init__(self) -> None:
        for template in self.templates:
            if "{}" not in template and "{label}" not in template:
                raise UsageError(f"The template '{template}' has no place for the label. Write, say, 'a {{}}'.")

    @property
    def by_label(self) -> bool:
        return bool(self.label or self.templates) and not self.caption

    def header(self, names: Sequence[str]) -> Header:
        def present(chosen: str | None, usual: Sequence[str]) -> tuple[str, ...]:
            wanted = [f"{column_name(chosen)}_name", column_name(chosen)] if chosen else usual
            return tuple(name for name in wanted if name in names)

        def numbered(stems: Sequence[str]) -> list[tuple[str, ...]]:
            ordered = sorted(names, key=lambda name: (len(name), name))  # `caption_10` follows `caption_9`.
            families = (tuple(name for name in ordered if re.fullmatch(rf"{stem}[_.#]*\d*", name)) for stem in stems)
            return list(filter(None, families))

        rivals: tuple[str, ...] = ()
        if self.caption:
            families = [present(self.caption, ())[:1], *numbered([re.escape(column_name(self.caption))])]
        elif self.by_label:
            families = []
        elif not (families := numbered(CAPTION_COLUMNS)):
            families = numbered(DOUBTFUL_CAPTION_COLUMNS)
            rivals = tuple(family[0] for family in families) if len(families) > 1 else ()
        label = None if self.caption else next(iter(present(self.label, LABEL_COLUMNS)), None)
        split = next(iter(present(None, SPLIT_COLUMNS)), None)
        return Header(present(self.image, IMAGE_COLUMNS), next(filter(None, families), ()), label, split, rivals)

    def captions_for(self, label: str) -> list[str]:
        words = label.replace("_", " ").strip()
        templates = self.templates or [DEFAULT_TEMPLATE]
        return [template.replace("{label}", "{}").replace("{}", words) for template in templates] if words else []


def is_id(label: str) -> bool:
    """Whether a label is a number, a date or an id such as `n01440764`, and so not the name of a thing."""
    return re.fullmatch(r"[\d\W_]+|[a-z]\d{4,}|(class|label)[ _-]?\d+", label.strip().lower()) is not None
