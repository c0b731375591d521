"""Times `grounding.retrieval` beside CLIP_benchmark on one open_clip model and one set of shards.

    pip install --no-deps clip_benchmark==1.6.2
    python benchmarks/retrieval.py hf-hub:timm/ViT-B-16-SigLIP SHARDS --images 64

A bare architecture, such as ViT-B-32, gets random weights, which cost the same time. Loading the model is left out for
both.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import open_clip
import torch
from clip_benchmark.metrics.zeroshot_retrieval import evaluate
from safetensors.torch import save_file

import grounding
from grounding_datasets.images import decode
from grounding_datasets.shard_writer import Sample, write_shards
from grounding_datasets.shards import open_shards
from grounding_encoders.embedders import open_clip_folder
from grounding_eval.retrieval import RANKS

WAYS = {"text_to_image": "image_retrieval", "image_to_text": "text_retrieval"}


def largest_difference(ours: dict, theirs: dict) -> float:
    return 100 * max(
        abs(ours[way][f"r{k}"] - theirs[f"{name}_recall@{k}"]) for way, name in WAYS.items() for k in RANKS
    )


def with_random_weights(architecture: str, folder: Path) -> str:
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": open_clip.get_model_config(architecture)}))
    save_file(open_clip.create_model(architecture).state_dict(), folder / "open_clip_model.safetensors")
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("shards")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="bf16 turns on the peer's AMP")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 64], help="the peer's; the best counts")
    options = parser.parse_args()
    locations, captions = open_shards([options.shards]).pictures(options.images)
    samples = [Sample(shard.image(row), "jpg", own, "") for (shard, row), own in zip(locations, captions, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        name = options.model
        name = with_random_weights(name, Path(folder, "model")) if name in open_clip.list_models() else name
        write_shards(samples, Path(folder, "shards"))
        model = grounding.load(name, device=options.device, precision=options.precision)
        start = time.perf_counter()
        ours = grounding.retrieval(model, Path(folder, "shards"))
        seconds = time.perf_counter() - start
        print(f"grounding: {seconds:.1f} s; R@1", *(f"{100 * ours[way]['r1']:.1f}" for way in WAYS))

        source = f"local-dir:{open_clip_folder(name)}"
        network, _, preprocess = open_clip.create_model_and_transforms(source, device=options.device)
        tokenizer = open_clip.get_tokenizer(source)

    def collate(batch: list[Sample]) -> tuple:
        return torch.stack([preprocess(decode(sample.image)) for sample in batch]), [s.captions for s in batch]

    for size in options.batch_sizes:
        loader = torch.utils.data.DataLoader(samples, size, collate_fn=collate, num_workers=1)
        start = time.perf_counter()
        theirs = evaluate(network.eval(), loader, tokenizer, options.device, options.precision == "bf16", RANKS)
        taken = time.perf_counter() - start
        print(f"CLIP_benchmark at batch size {size}: {taken:.1f} s, {taken / seconds:.2f} times ours;", end=" ")
        print(f"recall differs by at most {largest_difference(ours, theirs):.2f} points")


if __name__ == "__main__":
    main()
