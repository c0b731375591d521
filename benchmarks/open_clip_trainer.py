"""Runs open_clip's own trainer, and makes the Flickr8k shards that both tools read.

Its trainer needs webdataset 0.2.86, which is installed beside the work and put on its path alone.
"""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from webdataset import TarWriter

from grounding.config.sections.data import Source
from grounding.data.sources import packer_for

_CAPTION_KEYS = [f"caption{number}" for number in range(5)]
_SHARD_SIZE = 1000


def flickr8k_shards(work: Path, split: str, size: int | None = None) -> Path:
    """open_clip draws one of several JSON fields and cannot read a list, so each caption is there both ways."""
    folder, photos = work / f"{split}-{size or 'whole'}", "${GROUNDING_DATA}/photos/flickr8k"
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        source = Source(path=f"{photos}/Flickr8k.token.txt", only=f"{photos}/Flickr_8k.{split}Images.txt", size=size)
        samples = list(packer_for(source).samples())
        for first in range(0, len(samples), _SHARD_SIZE):
            with (folder / f"{first // _SHARD_SIZE}.tar").open("wb") as file, TarWriter(file, mtime=0) as shard:
                for number, sample in enumerate(samples[first : first + _SHARD_SIZE], first):
                    record = {"captions": sample.captions, **dict(zip(_CAPTION_KEYS, sample.captions, strict=True))}
                    shard.write({"__key__": f"{number:06d}", sample.suffix: sample.image, "json": record})
        (folder / "done").touch()
    return folder


@dataclass
class Finished:
    output: str
    seconds: float
    peak_gb: float  # of the process and its children, with shared pages counted once


def measured(command: list[str], log: Path, **environment: str) -> Finished:
    start, peak = time.perf_counter(), 0
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=file, env=os.environ | environment)
        while process.poll() is None:
            try:
                children = process.children(recursive=True)
                peak = max(peak, process.memory_info().rss + sum(child.memory_full_info().uss for child in children))
            except psutil.Error:
                continue
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"A command failed. See {log}.")
    return Finished(log.read_text(), time.perf_counter() - start, peak / 1e9)


def train_open_clip(work: Path, name: str, shards: Path, steps: int, batch_size: int, flags: list[str]) -> Finished:
    """`steps` is for each of `--epochs`."""
    old_webdataset = work / "webdataset"
    if not old_webdataset.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(old_webdataset), "webdataset==0.2.86"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    pattern = f"{shards}/{{0..{len(list(shards.glob('*.tar'))) - 1}}}.tar"
    command = [sys.executable, "-m", "open_clip_train.main", "--train-data", pattern, "--dataset-type", "webdataset"]
    command += ["--dataset-resampled", "--train-num-samples", str(steps * batch_size), "--batch-size", str(batch_size)]
    command += ["--json-text-key", ";".join(_CAPTION_KEYS), "--json-text-key-probs", *["0.2"] * len(_CAPTION_KEYS)]
    command += ["--fused-caption-loss", "--opt-kwargs", "fused=True", "--logs", str(work / "logs")]
    command += ["--log-every-n-steps", "1", "--log-metric-every-n-steps", "1", "--name", f"{name}-{time.time_ns()}"]
    return measured([*command, *flags], work / f"{name}.log", PYTHONPATH=str(old_webdataset))


def step_seconds(output: str) -> list[float]:
    """Each includes the wait for its batch."""
    return [float(seconds) for seconds in re.findall(r"Batch \(t\): ([\d.]+)", output)]


def remembered(path: Path, measure):
    """Long measurements are kept in the work folder, so that a benchmark can be resumed."""
    if not path.exists():
        path.write_text(json.dumps(measure(), indent=1))
    return json.loads(path.read_text())
