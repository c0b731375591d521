"""Search results as one HTML file that holds its own thumbnails."""

import base64
import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from grounding_datasets import images
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import write_text
from grounding_datasets.photos import Photo, find_photos

MOST_RESULTS = 1000
_SIDE = 320
_MARK = '<!doctype html>\n<meta name="generator" content="grounding search">\n'
_PAGE = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ query }}</title>
<style>
  :root { color-scheme: light dark; font: 15px system-ui, sans-serif }
  main { display: grid; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)); gap: 1em }
  figure { margin: 0; overflow-wrap: anywhere }
  img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882 }
</style>
<h1>{{ query }}</h1>
<p>The best {{ results | length }} of {{ "{:,}".format(images) }} images, by cosine similarity.</p>
<main>
{% for result in results %}<figure>
  <img alt="{{ '' if result.jpeg else 'Cannot be read now.' }}" src="data:image/jpeg;base64,{{ result.jpeg }}">
  <figcaption><b>{{ "%.3f" % result.score }}</b> {{ result.path }} {{ result.key or "" }}</figcaption>
</figure>
{% endfor %}</main>
"""


def require_gallery_path(path: Path, results: int) -> None:
    """Refuse a path that holds anything but an earlier gallery."""
    if results > MOST_RESULTS:
        raise UsageError(f"A gallery holds at most {MOST_RESULTS:,} images. Lower --top.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_MARK)) not in (_MARK.encode(), b""):
                raise GroundingError(f"{path} is not a gallery, and nothing else is overwritten. Name another file.")


def write_gallery(path: Path, found: dict[str, Any]) -> None:
    in_shards: dict[Photo, Photo] = {}
    for shard in {result["path"] for result in found["results"] if result["key"] is not None}:
        with suppress(GroundingError):
            in_shards |= {photo: photo for photo in find_photos([shard]).photos}
    photos = [Photo(result["path"], result["key"]) for result in found["results"]]
    thumbnails = [_thumbnail(in_shards.get(photo, photo)) for photo in photos]
    results = [result | {"jpeg": jpeg} for result, jpeg in zip(found["results"], thumbnails, strict=True)]
    page = jinja2.Template(_PAGE, autoescape=True).render(found | {"results": results})
    write_text(path, _MARK + page.encode(errors="replace").decode())


def _thumbnail(photo: Photo) -> str:
    try:
        image = images.decode(photo.read(), _SIDE)
    except GroundingError:
        return ""
    image.thumbnail((_SIDE, _SIDE))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return base64.b64encode(jpeg.getvalue()).decode()
