"""What the model is given for an image: pixels, or a frozen tower's tokens. Computed once and shared by all runs."""

import math
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from grounding_datasets.common.cache import ensure_cached, is_cached
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import cache_dir, digest
from grounding_datasets.common.process import keep_freed_memory
from grounding_datasets.common.progress import bar, chunks
from grounding_datasets.images import Encoded, central_square
from grounding_datasets.shards import Shard
from grounding_encoders.hardware import tune_for_inference
from grounding_encoders.vision import VisionTower

PREPROCESSING_VERSION = 1
MOST_CACHED_PIXEL_BYTES = 2e9  # Beyond this, pixels are decoded at each step.
Location = tuple[Shard, int]


@dataclass(frozen=True)
class ImageCache:
    size: int
    key: str | None = None  # names the cache; None if there is none

    def path(self, shard: Shard) -> Path:
        return cache_dir("images") / f"{self.key}-{shard.notes['images']}.npy"

    def get(self, images: Sequence[Location]) -> torch.Tensor:
        if self.key is None:
            return decode_images(images, self.size)
        arrays = {shard: _mapped(self.path(shard)) for shard in {shard for shard, _ in images}}
        return torch.from_numpy(np.stack([arrays[shard][row] for shard, row in images]))


@lru_cache(maxsize=128)  # Each holds a file open.
def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))


def square_pixels(data: Encoded, size: int) -> np.ndarray:
    """uint8 [size, size, 3]. torch resizes as Pillow does, four times as fast."""
    pixels = np.array(central_square(data, size))
    if len(pixels) == size:
        return pixels
    channels_last = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(channels_last, (size, size), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def decode_images(images: Sequence[Location], size: int) -> torch.Tensor:
    """uint8 [images, size, size, 3]."""
    pixels, threads = np.empty((len(images), size, size, 3), np.uint8), torch.get_num_threads()

    def decode(first: int) -> None:
        for number in range(first, len(images), threads):
            shard, row = images[number]
            pixels[number] = square_pixels(shard.image(row), size)

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(decode, range(1, threads))
        decode(0)
        list(others)  # Raises what they raised.
    return torch.from_numpy(pixels)


def bytes_per_image(tower: VisionTower, frozen: bool) -> int:
    return 2 * tower.token_count * tower.width if frozen else 3 * tower.image_size**2


def fill_pixels(shards: Sequence[Shard], size: int) -> ImageCache:
    if 3 * size**2 * sum(map(len, shards)) > MOST_CACHED_PIXEL_BYTES:
        return ImageCache(size)
    return _fill(
        ImageCache(size, digest(PREPROCESSING_VERSION, size, False)), shards, 3 * size**2, torch.as_tensor, 256
    )


def fill_features(shards: Sequence[Shard], tower: VisionTower, identity: object, device: torch.device) -> ImageCache:
    """Cache a frozen tower's tokens, under a name made of its `identity` (weights and settings) and the images."""

    @torch.inference_mode()
    def encode(pixels: torch.Tensor) -> torch.Tensor:
        tokens = tower(pixels.to(device)).half().cpu()
        if not tokens.isfinite().all():
            raise GroundingError("The vision tower's features do not fit 16-bit floats. Set its mode to finetune.")
        return tokens

    keep_freed_memory()
    tune_for_inference(tower.to(device).eval())
    size = tower.image_size
    store = ImageCache(size, digest(PREPROCESSING_VERSION, size, identity))
    batch_size = 256 if device.type == "cuda" else math.ceil(2e5 / size**2)
    return _fill(store, shards, bytes_per_image(tower, True), encode, batch_size)


def _fill(
    store: ImageCache,
    shards: Sequence[Shard],
    each: int,
    encode: Callable[[torch.Tensor], torch.Tensor],
    batch_size: int,
) -> ImageCache:
    missing = [shard for shard in shards if len(shard) and not is_cached(store.path(shard))]
    count, free = sum(map(len, missing)), shutil.disk_usage(cache_dir("images")).free
    if count * each > free:
        raise GroundingError(
            f"Caching the images needs {count * each / 1e9:.1f} GB, and {cache_dir('images')} has {free / 1e9:.1f} GB "
            "free. Point GROUNDING_CACHE at a larger disk, or lower model.vision.grid."
        )
    with bar("Caching images", total=count, unit=" images") as progress:
        for shard in missing:
            ensure_cached(store.path(shard), partial(_write, shard, store.size, encode, batch_size, progress.update))
    _mapped.cache_clear()  # An entry may have been replaced.
    return store


def _write(
    shard: Shard,
    size: int,
    encode: Callable[[torch.Tensor], torch.Tensor],
    batch_size: int,
    advance: Callable[[int], object],
    path: Path,
) -> None:
    with path.open("wb") as file:
        for rows in chunks(range(len(shard)), batch_size):
            values = encode(decode_images([(shard, row) for row in rows], size)).contiguous().numpy()
            if rows[0] == 0:
                header = np.lib.format.header_data_from_array_1_0(values) | {"shape": (len(shard), *values.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(values.tobytes())
            advance(len(rows))
