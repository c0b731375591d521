"""How long we take, from scratch on Flickr8k, to reach the dev R@10 of open_clip's CoCa of the same size.

    GROUNDING_DATA=... python benchmarks/time_to_recall.py WORK --minutes 20

open_clip's speed is measured first. It then gets as many steps as fit the time at that speed, with its schedule ending
there and its start-up not counted, and the best of its checkpoints sets the mark. Our time is the whole command's,
from an empty cache. Recall is the mean of both directions, among 1,000 images and their 5,000 captions.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import open_clip
import torch

from grounding_datasets.common.progress import chunks
from grounding_datasets.images import decode
from grounding_datasets.shards import open_shards
from grounding_eval.retrieval import retrieval_recall
from open_clip_trainer import flickr8k_shards, measured, remembered, step_seconds, train_open_clip

IMAGE_SIZE, BATCH_SIZE, CHECKPOINTS = 64, 64, 5
_TEXT = {"context_length": 24, "vocab_size": 49408, "width": 128, "heads": 4, "layers": 2}
_VISION = {"image_size": IMAGE_SIZE, "layers": 4, "width": 192, "patch_size": 16, "output_tokens": True}
SMALL_COCA = {  # the sizes of configs/coca-small.yaml
    "embed_dim": 128,
    "vision_cfg": _VISION | {"attentional_pool": True, "attn_pooler_heads": 4, "attn_pooler_queries": 17},
    "text_cfg": _TEXT | {"embed_cls": True, "output_tokens": True},
    "multimodal_cfg": _TEXT | {"attn_pooler_heads": 4},
    "custom_text": True,
}


def mean_recall(recall: dict) -> float:
    return (recall["text_to_image"]["r10"] + recall["image_to_text"]["r10"]) / 2


@torch.inference_mode()
def open_clip_recall(name: str, checkpoint: Path, dev: Path) -> float:
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    open_clip.load_checkpoint(model.eval(), str(checkpoint))
    tokenizer, samples = open_clip.get_tokenizer(name), open_shards([str(dev)]).spread(10**6)
    pixels = [preprocess(decode(shard.image(row))) for shard, row in samples]
    owners, captions = zip(
        *((n, c) for n, (shard, row) in enumerate(samples) for c in shard.captions(row)), strict=True
    )
    images = torch.cat([model.encode_image(torch.stack(part)) for part in chunks(pixels, 250)])
    texts = torch.cat([model.encode_text(tokenizer(part)) for part in chunks(captions, 250)])
    return mean_recall(retrieval_recall(images.numpy(), texts.numpy(), np.array(owners)))


def peer(work: Path, train: Path, dev: Path, minutes: float, device: str) -> dict:
    (work / "small-coca").mkdir(exist_ok=True)
    (work / "small-coca/open_clip_config.json").write_text(json.dumps({"model_cfg": SMALL_COCA}))
    name = f"local-dir:{work / 'small-coca'}"
    flags = ["--model", name, "--device", device, "--precision", "fp32", "--workers", "1", "--lr", "1e-3"]
    flags += ["--wd", "0.1", "--grad-clip-norm", "1", "--coca-caption-loss-weight", "1"]
    flags += ["--caption-loss-chunk-size", "128"]

    def speed() -> float:
        run = train_open_clip(work, "speed", train, 25, BATCH_SIZE, [*flags, "--epochs", "1", "--save-frequency", "0"])
        return statistics.median(step_seconds(run.output)[5:])

    steps = round(60 * minutes / remembered(work / "step_seconds.json", speed) / CHECKPOINTS)
    flags += ["--epochs", str(CHECKPOINTS), "--warmup", str(steps * CHECKPOINTS // 10)]
    train_open_clip(work, "long", train, steps, BATCH_SIZE, flags)
    checkpoints = sorted(max((work / "logs").glob("long-*")).glob("checkpoints/epoch_*.pt"))
    return {"steps": steps * CHECKPOINTS, "r10": [open_clip_recall(name, path, dev) for path in checkpoints]}


def ours(work: Path, train: Path, dev: Path, device: str, overrides: list[str]) -> dict:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        command = [sys.executable, "-m", "grounding", "train", "coca-small", "--out", f"{folder}/run"]
        for setting in (f"data.train={train}", f"data.test={dev}", f"device={device}", *overrides):
            command += ["--set", setting]
        run = measured(command, work / "ours.log", GROUNDING_CACHE=f"{folder}/cache")
        record = json.loads(Path(folder, "run/model/training.json").read_text())
    return {"seconds": run.seconds, "steps": record["step"], "r10": mean_recall(record["retrieval"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[], help="changes a key of our config")
    options = parser.parse_args()
    work = options.work.absolute()
    train, dev = (flickr8k_shards(work, split, IMAGE_SIZE) for split in ("train", "dev"))
    theirs = remembered(work / "peer.json", lambda: peer(work, train, dev, options.minutes, options.device))
    print(f"open_clip, {theirs['steps']} steps: R@10", *(f"{100 * recall:.1f}" for recall in theirs["r10"]), flush=True)
    mine = ours(work, train, dev, options.device, options.set)
    print(f"grounding, {mine['steps']} steps in {mine['seconds']:.0f} s: R@10 {100 * mine['r10']:.1f}")
    print("Reached" if mine["r10"] >= max(theirs["r10"]) else "Not reached", end=" ")
    print(f"in {mine['seconds'] / 60 / options.minutes:.0%} of the time.")


if __name__ == "__main__":
    main()
