"""Five questions about the things study, each answered by probe under three seeds. Run again, it resumes.

Each variant is one arm, set against the untouched model of its LM. Several processes can share WORK.
"""

import argparse
import csv
import os
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F

import grounding
from grounding.model.batch import TextBatch
from grounding.objectives.contrastive import Contrastive
from grounding.run_folder import Taken, is_finished, sole_writer
from grounding_encoders.text import load_language_model
from grounding_encoders.tokenization import load_tokenizer

TASKS = ["things_size:test:probe", "forbes:test:probe", "coda+memory_colors:test:probe"]
LARGER_LM, SEEDS = "HuggingFaceTB/SmolLM2-135M", (0, 1, 2)
SCRATCH = {"mode": "new", "image_size": 32, "grid": 2}
SCRATCH |= {"options": {"model_type": "resnet", "embedding_size": 32, "hidden_sizes": [64, 128], "depths": [1, 1]}}


class LargerLM(Contrastive):
    """The contrastive loss, with a larger LM's states for a caption in the place of its image."""

    def __init__(self, setup):
        super().__init__(setup)
        self.tokenizer = setup.tokenizer
        self.linear = torch.nn.Linear(3 * 576, setup.model.text_width, bias=False)
        self.linear.weight.data *= 0.01

    def features(self, model, batch, outputs):
        text: TextBatch = batch.all_captions
        captions = self.tokenizer.batch_decode(
            [tokens[1:-1] for tokens in text.unpacked(text.tokens).split(text.lengths.tolist())]
        )
        states = torch.stack([larger_lm_states()[caption] for caption in captions])
        return F.normalize(self.linear(states).float()) * model.logit_scale, model.text_features(text)


@cache
@torch.no_grad()
def larger_lm_states() -> dict[str, torch.Tensor]:
    """For each caption, the standardized states of three layers at its last token."""
    captions = sorted({texts[0] for texts in all_captions()})
    lm, tokenizer = load_language_model(LARGER_LM), load_tokenizer(LARGER_LM)
    by_length: dict[int, list[str]] = {}
    for caption in captions:
        by_length.setdefault(len(tokenizer.encode(caption)), []).append(caption)
    rows = []
    for group in by_length.values():
        hidden = lm.base_model(torch.tensor(tokenizer(group)["input_ids"]), output_hidden_states=True).hidden_states
        rows.append(torch.cat([hidden[layer][:, -1] for layer in (6, 15, 24)], 1))
    states = torch.cat(rows)
    ordered = [caption for group in by_length.values() for caption in group]
    return dict(zip(ordered, (states - states.mean(0)) / states.std(0), strict=True))


def all_captions() -> list[list[str]]:
    shards = grounding.dataset([source.path for source in grounding.load_config("things").data.train]).shards
    return [shard.captions(row) for shard, row in shards.spread(len(shards))]


def with_few_photos(count: int, work: Path) -> list[dict[str, str]]:
    """The study's sources, with the first `count` photos of each kind."""
    seen, sources = Counter[str](), []
    for source in grounding.load_config("things").data.train:
        table, listed = Path(os.path.expandvars(source.path)), []
        for row in csv.DictReader(table.open(encoding="utf-8")):
            seen[row["label"]] += 1
            listed += [row["filepath"]] if seen[row["label"]] <= count else []
        only = work / f"{table.parent.name}-{count}.txt"
        if not only.exists():
            only.write_text("\n".join(listed), encoding="utf-8")
        sources.append({"path": source.path, "only": str(only)})
    return sources


def variants(work: Path) -> dict[str, dict]:
    return {
        "contrastive alone": {"losses.blind": 0, "losses.caption": 0},
        "caption and blind alone": {"losses.contrastive": 0},
        "1 photo of each kind": {"data.train": with_few_photos(1, work), "data.holdout": 0},
        "3 photos of each kind": {"data.train": with_few_photos(3, work), "data.holdout": 0},
        "a vision tower from scratch": {"model.vision": SCRATCH, "train.vision_lr": 2e-3},
        "a larger LM in the photos' place": {
            "losses.contrastive": 0,
            "losses.caption": 0,
            "losses.things_questions:LargerLM": 1,
        },
        "SmolLM2-135M": {"model.text.name": LARGER_LM, "train.max_change": 0.15, "eval.tasks": [*TASKS, "wikitext2:3"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="*", help="Variants whose names hold one of these words.")
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    for name, changes in variants(work).items():
        if arguments.only and not any(word in name for word in arguments.only):
            continue
        settings = {"arms": ["grounded"], "eval.tasks": TASKS, "verdict.primary": None, "train.precision": "auto"}
        settings |= changes
        folder = work / "".join(letter if letter.isalnum() else "-" for letter in name)
        base = work / ("base-smollm2" if name.startswith("Smol") else "base")
        untouched = {
            key: settings[key] for key in ("eval.tasks", "verdict.primary", "model.text.name") if key in settings
        }
        runs = {base: untouched | {"arms": ["base"]}} | {folder / str(s): settings | {"seeds": [s]} for s in SEEDS}
        for run, overrides in runs.items():
            with suppress(Taken), sole_writer(run.with_name(f"{run.name}.claim"), patience=0):
                if not is_finished(run):
                    grounding.train("things", out=run, overrides=overrides)
        if all(map(is_finished, runs)):
            print(f"| {name} | {' | '.join(gains(list(runs)[1:], base))} |", flush=True)


def gains(runs: list[Path], base: Path) -> list[str]:
    contrasts = grounding.compare(runs, base)["contrasts"]
    rows = [row for task in TASKS for row in contrasts if (row["task"], row["subset"]) == (task, "pictured")]
    return ["{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * row[key] for key in ("delta", "low", "high"))) for row in rows]


if __name__ == "__main__":
    main()
