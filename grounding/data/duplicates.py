"""Finds held-out images that are training images too, even after resizing or re-encoding.

Each image gets a perceptual hash (pHash) and its quarters' colors, which are cached for each shard. The hash sees
neither color nor detail, so two images count as one only if their thumbnails agree as well.
"""

from collections import defaultdict
from pathlib import Path

import imagehash
import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from grounding_datasets.common.cache import ensure_cached, is_cached
from grounding_datasets.common.files import cache_dir, digest
from grounding_datasets.common.progress import bar, core_count, in_processes
from grounding_datasets.images import BadImage, decode, open_header
from grounding_datasets.shards import Shard, Shards

_SIGNATURE_VERSION = 1
_SIGNATURE = np.dtype([("hash", np.uint8, 8), ("colors", np.uint8, 12), ("readable", bool)])
_SIZE = 64
_MOST_BITS = 10  # of 64
_MOST_COLOR = 4  # of 255, in any quarter and channel
_FLAT_NOISE, _NOISE_PER_CONTRAST = 0.5, 0.03  # the brightness error of a copy: a constant, and a share of its contrast
_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF")
_NEIGHBORS = 4  # so that many images alike take no more time than a few
_IMAGES_WORTH_A_PROCESS = 20_000


def find_shared(held_out: Shards, train: Shards) -> tuple[np.ndarray, np.ndarray]:
    """For each held-out sample: whether the same file is in `train`, and whether only a changed copy is."""
    ids = np.concatenate([shard.image_ids for shard in held_out.shards])
    same = np.isin(ids, np.concatenate([shard.image_ids for shard in train.shards]))
    copied = np.zeros(len(ids), bool)
    if same.all():
        return same, copied
    # Samples with one image, such as one for each caption, are looked up once.
    _, first, image_of = np.unique(ids, return_index=True, return_inverse=True)
    for image, candidates in _candidates(_signatures(held_out)[first], _signatures(train)).items():
        if not same[first[image]]:
            ((shard, row),) = held_out.locate([first[image]])
            theirs = (other.image(place) for other, place in train.locate(candidates))
            copied[first[image]] = any(_is_copy(shard.image(row), candidate) for candidate in theirs)
    return same, copied[first][image_of]


def _candidates(held_out: np.ndarray, train: np.ndarray) -> dict[int, list[int]]:
    """For each held-out image, the few training images that are nearest to it in both hash and colors."""
    usable, rows = np.flatnonzero(held_out["readable"]), np.flatnonzero(train["readable"])
    if not len(usable) or not len(rows):
        return {}
    # A k-d tree cannot split equal points, so each set of colors goes in once.
    colors, color_of = np.unique(held_out["colors"][usable], axis=0, return_inverse=True)
    having: dict[int, list[int]] = defaultdict(list)
    for image, color in zip(usable.tolist(), color_of.ravel().tolist(), strict=True):
        if len(having[color]) < 16 * _NEIGHBORS:
            having[color].append(image)
    _, near = KDTree(colors).query(train["colors"][rows], _NEIGHBORS, p=np.inf, distance_upper_bound=_MOST_COLOR + 0.5)
    found = defaultdict(list)
    for number, rank in np.argwhere(near < len(colors)).tolist():
        images, theirs = having[near[number, rank]], train[rows[number]]
        bits = np.unpackbits(held_out["hash"][images] ^ theirs["hash"], axis=1).sum(1)
        color_error = float(np.abs(colors[near[number, rank]].astype(int) - theirs["colors"]).mean())
        for place in np.flatnonzero(bits <= _MOST_BITS):
            found[images[place]].append((bits[place] + color_error, int(rows[number])))
    return {image: [row for _, row in sorted(pairs)[:_NEIGHBORS]] for image, pairs in found.items()}


def _thumbnail(data: bytes) -> Image.Image:
    """The whole image as a square. A crop would fall differently at each size."""
    return decode(data, 2 * _SIZE).resize((_SIZE, _SIZE), Image.Resampling.BICUBIC)


def _brightness(data: bytes) -> np.ndarray:
    return np.asarray(_thumbnail(data).convert("F").resize((16, 16), Image.Resampling.BOX))


def _is_copy(first: bytes, second: bytes) -> bool:
    headers = open_header(first), open_header(second)
    if headers[0].size == headers[1].size and not any(header.format in _LOSSY for header in headers):
        # Nothing has blurred either, so scenes that were drawn almost alike can be told apart.
        return decode(first).tobytes() == decode(second).tobytes()
    ours, theirs = _brightness(first), _brightness(second)
    error = np.sqrt(np.mean((ours - theirs) ** 2))
    return bool(error <= _FLAT_NOISE + _NOISE_PER_CONTRAST * min(ours.std(), theirs.std()))


def _signatures(shards: Shards) -> np.ndarray:
    new = [shard for shard in shards.shards if not is_cached(_cache_path(shard))]
    processes = core_count() if sum(map(len, new)) > _IMAGES_WORTH_A_PROCESS else 1
    list(
        bar("Hashing images", in_processes(_ensure_signatures, [(shard,) for shard in new], processes), total=len(new))
    )
    return np.concatenate([np.load(_cache_path(shard)) for shard in shards.shards])


def _cache_path(shard: Shard) -> Path:
    return cache_dir("signatures") / f"{digest(_SIGNATURE_VERSION, shard.image_ids.tolist())}.npy"


def _ensure_signatures(shard: Shard) -> None:
    def write(scratch: Path) -> None:
        signatures = np.zeros(len(shard), _SIGNATURE)
        for row in range(len(shard)):
            try:
                image = _thumbnail(shard.image(row))
            except BadImage:
                continue
            quarters = np.asarray(image.resize((2, 2), Image.Resampling.BOX)).ravel()
            signatures[row] = np.packbits(imagehash.phash(image).hash), quarters, True
        with scratch.open("wb") as file:
            np.save(file, signatures)

    ensure_cached(_cache_path(shard), write)
