"""Times our trainer beside open_clip's at the sizes of coca_ViT-B-32, on the same shards, batch size and precision.

    GROUNDING_DATA=... python benchmarks/training.py WORK [--device cuda --precision bf16 --batch-size 256 --steps 60]

Each tool runs as its own command and decodes its images at every step. The figure is the batch size over the median
step, less the first ones. Memory is the peak of the whole command in main memory, with its workers.
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from open_clip_trainer import flickr8k_shards, measured, step_seconds, train_open_clip

# The pixel cache is switched off: a data set that deserves this model would not fit it.
OURS = "from grounding import cli, image_store; image_store.MOST_CACHED_PIXEL_BYTES = 0; cli.main()"


def peer(work: Path, shards: Path, options: argparse.Namespace) -> tuple[float, float]:
    flags = ["--model", "coca_ViT-B-32", "--device", options.device, "--epochs", "1", "--save-frequency", "0"]
    flags += ["--precision", {"fp32": "fp32", "bf16": "amp_bf16"}[options.precision]]
    flags += ["--force-context-length", "40", "--grad-clip-norm", "1", "--workers", str(options.workers)]
    run = train_open_clip(work, "peer", shards, options.steps, options.batch_size, flags + shlex.split(options.flags))
    return options.batch_size / statistics.median(step_seconds(run.output)[options.skip :]), run.peak_gb


def ours(work: Path, shards: Path, options: argparse.Namespace) -> tuple[float, float]:
    settings = {"data.train": shards, "device": options.device, "train.precision": options.precision}
    settings |= {"train.steps": options.steps, "train.batch_size": options.batch_size}
    with tempfile.TemporaryDirectory(dir=work) as folder:
        command = [sys.executable, "-c", OURS, "train", "coca-b32", "--out", f"{folder}/run"]
        for setting in [*(f"{key}={value}" for key, value in settings.items()), *options.set]:
            command += ["--set", setting]
        run = measured(command, work / "ours.log")
        rows = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()][options.skip :]
    speed, flops, wait = (
        statistics.median(row[key] for row in rows)
        for key in ("pairs_per_second", "flops_per_second", "data_wait_seconds")
    )
    print(f"grounding did {flops / 1e9:,.0f} GFLOP/s, and waited {wait:.3f} s a step for data")
    return speed, run.peak_gb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--skip", type=int, default=2, help="first steps that are not timed")
    parser.add_argument("--workers", type=int, default=1, help="open_clip's data workers")
    parser.add_argument("--flags", default="", help="more flags for open_clip, such as --flags=--torchcompile")
    parser.add_argument("--set", action="append", default=[], help="changes a key of our config")
    parser.add_argument("--only", choices=["open_clip", "grounding"])
    options = parser.parse_args()
    work = options.work.absolute()
    shards, speeds = flickr8k_shards(work, "train"), {}
    for name, tool in {"open_clip": peer, "grounding": ours}.items():
        if options.only in (None, name):
            speeds[name], peak = tool(work, shards, options)
            print(f"{name}: {speeds[name]:.2f} pairs/s, {peak:.2f} GB", flush=True)
    if not options.only:
        print(f"Ratio: {speeds['grounding'] / speeds['open_clip']:.2f}")


if __name__ == "__main__":
    main()
