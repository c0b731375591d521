"""Decoded images per second on one core, beside open_clip's WebDataset pipeline on the same shards.

Both end with normalized float tensors of the central square. open_clip's side is its own tar reader, decoder and
validation transform; its tokenizer is left out, as ours is. Our one-time index, which verifies every image, is
timed apart. open_clip's reader needs webdataset 0.2.86 or older.
"""

import argparse
import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import webdataset
from open_clip import image_transform
from open_clip_train.data import decode_pil_rgb, tarfile_to_samples_nothrow
from PIL import Image

from grounding.data.image_cache import decode_images
from grounding_datasets.sampling import Mixture
from grounding_datasets.shard_writer import Sample, write_shards
from grounding_datasets.shards import open_shards
from grounding_encoders.vision import normalized

BATCH_SIZE = 32


def photo(paths: list[Path], width: int, height: int, first: int) -> bytes:
    """A mosaic of real photos at twice their size, so that a large image has a photo's detail and file size."""
    canvas = Image.new("RGB", (width, height))
    corners = [(x, y) for x in range(0, width, 288) for y in range(0, height, 288)]
    for number, corner in enumerate(corners, first):
        canvas.paste(Image.open(paths[number % len(paths)]).resize((288, 288)), corner)
    data = io.BytesIO()
    canvas.save(data, "JPEG", quality=90)
    return data.getvalue()


def ours(shards, size: int) -> None:
    order = Mixture([shards], [1], seed=0, shuffle_images=False)
    for start in range(0, len(shards), BATCH_SIZE):
        pixels = decode_images([pair.image for pair in order.pairs(start, start + BATCH_SIZE)], size)
        normalized(pixels, torch.full((3, 1, 1), 120.0), torch.full((3, 1, 1), 60.0))


def theirs(folder: Path, size: int) -> None:
    pipeline = webdataset.DataPipeline(
        webdataset.SimpleShardList([str(path) for path in sorted(folder.glob("*.tar"))]),
        tarfile_to_samples_nothrow,
        webdataset.rename(image="jpg", text="txt", keep=False),
        webdataset.map_dict(image=decode_pil_rgb),
        webdataset.map_dict(image=image_transform(size, is_train=False)),
        webdataset.to_tuple("image", "text"),
        webdataset.batched(BATCH_SIZE),
    )
    for _ in pipeline:
        pass


def seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photos to build the test images from")
    paths = sorted(parser.parse_args().photos.glob("*.jpg"))
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    print("| source | output | ours | open_clip | ratio | our index |\n| --- | --: | --: | --: | --: | --: |")
    for width, height, count, sizes in (
        (2000, 1500, 64, (224, 112)),
        (256, 256, 512, (224, 112)),
        (224, 224, 512, (224,)),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["GROUNDING_CACHE"], folder = scratch, Path(scratch) / "data"
            write_shards(
                (Sample(photo(paths, width, height, 7 * n), "jpg", ["a photo"], "") for n in range(count)), folder
            )
            indexed = count / seconds(open_shards, [str(folder)])
            shards = open_shards([str(folder)])
            for size in sizes:
                times = [(seconds(ours, shards, size), seconds(theirs, folder, size)) for _ in range(3)]
                own, peer = count / np.median(times, axis=0)
                print(
                    f"| {width} x {height} | {size} | {own:.0f} | {peer:.0f} | {own / peer:.1f} | {indexed:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
