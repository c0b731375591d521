"""`index` and `search`: embed a collection once, then find its images by text or by example."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from grounding.inference.gallery import require_gallery_path, write_gallery
from grounding.inference.index_folder import RECORD, IndexFolder, create_index, open_index, read_record
from grounding.inference.loading import ImageLike, Model, ModelLike, load
from grounding.run_folder import sole_writer
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import StrPath, as_strings, require_unused
from grounding_datasets.photos import Found, Photo, find_photos, require_some

_ROUNDING = 2e-3  # A product in 16 bits is wrong by less than half of this.


def index(
    model: ModelLike,
    images: Sequence[StrPath] | StrPath,
    *,
    out: StrPath,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Embed what is new or changed, and forget what has gone from the folders and shards that are named."""
    folder, found = Path(out), find_photos(as_strings(images))
    if not (folder / RECORD).exists():
        require_unused(folder)
    else:
        read_record(folder)  # Someone else's folder may have an index.json too.
    loaded = load(model, device=device, precision=precision)
    if not (folder / RECORD).exists():
        create_index(folder, loaded.name, loaded.digest, loaded.encode_text("a").shape[1])
    with sole_writer(folder), open_index(folder) as stored:
        _require_same_model(stored, loaded)
        entries, stamps = stored.entries(), {photo: photo.stamp() for photo in found.photos}
        searched = _prefixes(found.searched + _former_places(found, stamps, entries))
        unreachable = _prefixes(found.unreachable)
        stale = {
            photo: row
            for photo, (row, stamp) in entries.items()
            if stamps.get(photo, stamp) != stamp
            or (photo not in stamps and _is_in(photo, searched) and not _is_in(photo, unreachable))
        }
        stored.forget(stale.values())
        new, first = [photo for photo in found.photos if photo not in entries or photo in stale], stored.rows
        for photos, embeddings in loaded.embedded(new, found.skipped):
            stored.add(photos, [stamps[photo] for photo in photos], embeddings)
        total = len(entries) - len(stale) + stored.rows - first
    require_some(total, found.skipped)
    counts = {"added": stored.rows - first, "removed": len(stale.keys() - stamps), "kept": len(entries) - len(stale)}
    return {"index": str(folder), "images": total, **counts, "skipped": found.skipped}


def _prefixes(places: list[str]) -> tuple[str, ...]:
    return tuple(os.path.join(place, "") for place in places)


def _is_in(photo: Photo, prefixes: tuple[str, ...]) -> bool:
    return (photo.path + os.sep).startswith(prefixes)


def _former_places(found: Found, stamps: dict[Photo, str], entries: dict[Photo, tuple[int, str]]) -> list[str]:
    """Where the named folders and shards were before a move: places that are gone, and held the same images."""

    def identity(photo: Photo, stamp: str) -> tuple[str, ...]:
        return photo.key or os.path.basename(photo.path), *stamp.split()[:2]  # A move may change the third part.

    arrived = {identity(photo, stamp): photo for photo, stamp in stamps.items() if photo not in entries}
    places = set()
    for old, (_, stamp) in entries.items():
        if old not in stamps and (new := arrived.get(identity(old, stamp))):
            root = next((place for place in found.searched if _is_in(new, _prefixes([place]))), new.path)
            places.add(old.path.removesuffix(new.path.removeprefix(root)))
    return [place for place in places if not os.path.lexists(place)]


def search(
    index: StrPath,
    text: str | None = None,
    *,
    image: ImageLike | None = None,
    top: int = 10,
    html: StrPath | None = None,
    model: ModelLike | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Find the `top` images by cosine similarity. Give `model` if it is loaded already, or has moved."""
    if bool(text and text.strip()) == (image is not None) or top < 1:
        raise UsageError("Give either a text or an image to search for, and ask for at least one result.")
    if html:
        require_gallery_path(Path(html), top)
    loaded = load(model or _stored_model(Path(index)), device=device, precision=precision)
    with open_index(Path(index)) as stored:
        _require_same_model(stored, loaded)
        (query,) = loaded.encode_text(text or "") if image is None else loaded.encode_image(image)
        gone = stored.gone()
        found = nearest(stored.embeddings(), query, top, gone) if stored.rows > len(gone) else []
        results = [photo.where() | {"score": score} for row, score in found if (photo := stored.photo(row))]
    asked = text if image is None else os.fspath(image) if isinstance(image, str | os.PathLike) else "an image"
    result = {"query": asked, "images": stored.rows - len(gone), "results": results}
    if html:
        write_gallery(Path(html), result)
    return result | ({"html": os.fspath(html)} if html else {})


def nearest(embeddings: np.ndarray, query: np.ndarray, top: int, left_out: list[int]) -> list[tuple[int, float]]:
    """One pass in 16 bits, which memory speed limits, then the few that could be best again in 32."""
    rough = torch.mv(torch.from_numpy(embeddings), torch.from_numpy(query).half()).float().numpy()
    rough[left_out] = -np.inf
    top = min(top, len(rough) - len(left_out))
    rows = np.flatnonzero(rough >= np.partition(rough, -top)[-top] - _ROUNDING)
    scores = embeddings[rows].astype(np.float32) @ query
    return [(int(rows[n]), float(scores[n])) for n in np.argsort(-scores, kind="stable")[:top]]


def _stored_model(folder: Path) -> str:
    name = os.path.expanduser(read_record(folder)["model"])  # A record writes the home folder as ~.
    if os.path.isabs(name) and not os.path.isdir(name):
        raise GroundingError(f"{folder} was made with {name}, which is not there now. Give its new place with --model.")
    return name


def _require_same_model(stored: IndexFolder, model: Model) -> None:
    if stored.record["weights"] != model.digest:
        raise GroundingError(
            f"{stored.folder} was made with other weights than {model.name} has (those of {stored.record['model']} at "
            "the time), so their embeddings cannot be compared. Use that model, or index into a new folder."
        )
