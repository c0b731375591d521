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
from grounding_datasets.columns import Columns
from grounding_datasets.common.errors import UsageError, suggestion
from grounding_datasets.common.files import StrPath, as_strings, read_text
from grounding_datasets.packing import Packer
from grounding_datasets.photos import Found, Photo, Unreadable, find_photos, photo_in, require_some
from grounding_datasets.shard_index import CLASS_NUMBERS
from grounding_datasets.shards import open_shards
from grounding_datasets.source_plan import Plan, plan_source
from grounding_eval.retrieval import share_interval, unit_length

TEMPLATES = (
    "a photo of a {}.",
    "a photo of the {}.",
    "a close-up photo of the {}.",
    "a picture that shows the {}.",
    "there is a {} in this image.",
)
_SHOWN_CLASSES = 5
Labels = dict[Photo, list[str]]


def classify(
    model: ModelLike,
    images: Sequence[StrPath] | StrPath = (),
    classes: Sequence[str] | StrPath = (),
    *,
    labels: StrPath | None = None,
    split: str | None = None,
    label_column: str | None = None,
    templates: Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Give each image its likeliest class. `classes` is a list of names, or a file with one on each line.

    `labels` is a table of images and labels, a folder for each class, or shards with class numbers. `images` may then
    name the folder of the table's images.
    """
    prompts, sources = Columns(templates=as_strings(templates) or TEMPLATES), as_strings(images)
    listed = _listed(classes)
    truth: Labels = {}
    if labels:
        found, truth, plan = _labeled(os.fspath(labels), sources, split, label_column, listed)
    else:
        found, plan = find_photos(sources), []
    names = _class_names(listed, [label for of_photo in truth.values() for label in of_photo])
    loaded = load(model, device=device, precision=precision)
    embedded = loaded.encode_text([prompt for name in names.values() for prompt in prompts.captions_for(name)])
    centers = unit_length(embedded.reshape(len(names), len(prompts.templates), -1).mean(1))
    shown, rows = list(names.values()), []
    for photos, embeddings in loaded.embedded(found.photos, found.skipped):
        for photo, probs in zip(photos, softmax(loaded.logit_scale * embeddings @ centers.T, axis=1), strict=True):
            best = {shown[n]: float(probs[n]) for n in np.argsort(-probs, kind="stable")[:_SHOWN_CLASSES]}
            row: dict[str, Any] = {"class": next(iter(best)), "probabilities": best}
            rows.append(photo.where() | row | ({"labels": [names[_same(n)] for n in truth[photo]]} if truth else {}))
    require_some(len(rows), found.skipped)
    result = {"classes": shown, "templates": list(prompts.templates), "images": rows, "skipped": found.skipped}
    return result | ({"plan": plan, **_accuracy(rows)} if truth else {})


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


def _labeled(
    source: str, folders: list[str], split: str | None, label_column: str | None, classes: list[str]
) -> tuple[Found, Labels, list[str]]:
    """The labeled images, their labels, and how the source was read."""
    if len(folders) > 1:
        raise UsageError("With labels, name at most one folder: the one that their paths start from.")
    columns = Columns(label=label_column, templates=["{}"], whole_labels=True)
    plan = plan_source(source, columns, images_elsewhere=bool(folders))
    if plan.is_shards:
        plan.choose(split)
        truth, skipped = _numbered(plan, classes)
        lines = plan.describe()
    else:
        table, truth = Packer(plan, Path(folders[0]) if folders else None, None, split, None, columns), {}
        for picture in table.pictures():
            data = picture.data
            photo = Photo(str(data)) if isinstance(data, Path) else Photo(picture.rows[0], None, data.__bytes__)
            truth[photo] = picture.captions
        skipped = [{"path": row.where, "key": None, "reason": row.reason} for row in table.faults]
        lines = table.describe()
    require_some(len(truth), skipped)
    return Found(list(truth), skipped, []), truth, lines


def _numbered(plan: Plan, classes: list[str]) -> tuple[Labels, list[Unreadable]]:
    """Labels from the shards' `.cls` members, which count the classes from 0."""
    names = {str(number): name for number, name in enumerate(filter(None, classes))}
    if not names:
        raise UsageError(f"The shards of {plan.source} give classes by number. Name them, in order, with --classes.")
    shards, truth = open_shards(plan.locations, CLASS_NUMBERS, max_bad_share=1), {}
    for shard, row in shards.locate(range(len(shards))):
        if unknown := [number for number in shard.captions(row) if number not in names]:
            raise UsageError(
                f"{shard.file.name} has the class '{unknown[0]}', but the classes given are 0 to {len(names) - 1}. "
                "List them all, in order, with --classes."
            )
        truth[photo_in(shard, row)] = [names[number] for number in shard.captions(row)]
    return truth, [{"path": bad.shard, "key": bad.key, "reason": bad.message} for bad in shards.problems]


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
