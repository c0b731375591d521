"""`classify`: zero-shot classes for images, and their accuracy where labels are given."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import softmax

from grounding.inference.loading import ModelLike, load
from grounding_datasets.common.errors import UsageError, suggestion
from grounding_datasets.common.files import StrPath, as_strings, read_text
from grounding_datasets.importers import Columns
from grounding_datasets.packing import Packer
from grounding_datasets.photos import Found, Photo, find_photos, require_some
from grounding_eval.retrieval import share_interval, unit_length

TEMPLATES = (
    "a photo of a {}.",
    "a photo of the {}.",
    "a close-up photo of the {}.",
    "a picture that shows the {}.",
    "there is a {} in this image.",
)
_SHOWN_CLASSES = 5


def classify(
    model: ModelLike,
    images: Sequence[StrPath] | StrPath = (),
    classes: Sequence[str] | StrPath = (),
    *,
    labels: StrPath | None = None,
    split: str | None = None,
    templates: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """`classes` is a list of names, or a file with one on each line.

    `labels` is a table of images and labels, or a folder for each class. `images` may then name the table's folder.
    """
    prompts, sources = Columns(templates=as_strings(templates) or TEMPLATES), as_strings(images)
    found, truth = _labeled(labels, sources, split) if labels else (find_photos(sources), {})
    names = _class_names(_listed(classes), [label for own in truth.values() for label in own])
    loaded = load(model, device=device, precision=precision)
    embedded = loaded.encode_text([prompt for name in names.values() for prompt in prompts.captions_for(name)])
    centers = unit_length(embedded.reshape(len(names), len(prompts.templates), -1).mean(1))
    shown, rows = list(names.values()), []
    for photos, embeddings in loaded.embedded(found.photos, found.skipped):
        for photo, chances in zip(photos, softmax(loaded.logit_scale * embeddings @ centers.T, axis=1), strict=True):
            best = {shown[n]: float(chances[n]) for n in np.argsort(-chances, kind="stable")[:_SHOWN_CLASSES]}
            row: dict[str, Any] = {"class": next(iter(best)), "probabilities": best}
            rows.append(photo.where() | row | ({"labels": [names[_same(n)] for n in truth[photo]]} if truth else {}))
    require_some(len(rows), found.skipped)
    result = {"classes": shown, "templates": list(prompts.templates), "images": rows, "skipped": found.skipped}
    return result | (_accuracy(rows) if truth else {})


def _same(name: str) -> str:
    """`Sea_lion` and `sea lion` are one class."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def _listed(classes: Sequence[str] | StrPath) -> list[str]:
    if not isinstance(classes, str | os.PathLike):
        return [name.strip() for name in classes]
    # A spreadsheet may have added quotes, and separators at the end.
    return [re.sub(r'^[\s"]+|[\s",;]+$', "", line) for line in read_text(Path(classes)).split("\n")]


def _class_names(given: Iterable[str], labels: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in given or sorted(labels):
        names.setdefault(_same(name), name)
    names.pop("", None)
    if len(names) < 2:
        raise UsageError("Give at least two different classes, with --class, --classes or --labels.")
    if unknown := [label for label in labels if _same(label) not in names]:
        raise UsageError(f"The label '{unknown[0]}' is not among the classes. {suggestion(unknown[0], names.values())}")
    return names


def _labeled(labels: StrPath, folders: list[str], split: str | None) -> tuple[Found, dict[Photo, list[str]]]:
    if len(folders) > 1:
        raise UsageError("With labels, name at most one folder: the one that their paths start from.")
    columns = Columns(templates=["{}"])
    table, truth = Packer(os.fspath(labels), Path(folders[0]) if folders else None, None, split, None, columns), {}
    for picture in table.pictures():
        data = picture.data
        photo = Photo(str(data)) if isinstance(data, Path) else Photo(picture.rows[0], None, data.__bytes__)
        truth[photo] = picture.captions
    found = Found(list(truth), [{"path": row.where, "key": None, "reason": row.reason} for row in table.faults], [])
    require_some(len(truth), found.skipped)
    return found, truth


def _accuracy(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """An image with several labels is right if any is chosen."""
    right, by_class = [row["class"] in row["labels"] for row in rows], defaultdict(list)
    for row, is_right in zip(rows, right, strict=True):
        for label in set(row["labels"]):
            by_class[label].append(is_right)
    return {
        "accuracy": fmean(right),
        "interval": share_interval(np.array(right, float), np.arange(len(rows))),
        "top5": fmean(not row["probabilities"].keys().isdisjoint(row["labels"]) for row in rows),
        "mean_per_class": fmean(map(fmean, by_class.values())),
        "constant": max(map(len, by_class.values())) / len(rows),
    }
