"""Each kind of teacher's own accuracy on the pictured dev objects of configs/objects.yaml.

    GROUNDING_DATA=... python benchmarks/teachers.py

The study's joint stage is too short to train the contrastive space or the head, so this one trains them for longer, on
a frozen text tower.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

import grounding
from grounding.data.preparation import prepare
from grounding.distributed import Distributed
from grounding.model.building import build_model
from grounding.training.loop import Trainer
from grounding.training.stages.say.teachers import Teacher
from grounding_datasets.nouns import words_of
from grounding_encoders.tokenization import load_tokenizer

JOINT = {"model.word_projection": {"hidden": 512}, "model.image_projection": {"patches": True, "dropout": 0.2}}
JOINT |= {"train.batch_size": 120, "train.captions_per_image": 5, "train.read_every": 15, "train.new_lr": 2e-3}
JOINT |= {
    "train.tune": "nothing",
    "losses": {"blind": 0, "anchor": 0},
    "data.text": None,
    "say": None,
    "arms": ["grounded"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150)
    study = grounding.load_config("objects", {"eval.tasks": ["coda+memory_colors:dev"], "verdict.primary": None})
    changes = JOINT | {"verdict.subset": "all", "train.steps": parser.parse_args().steps}
    joint, prepared = grounding.load_config(study, changes).for_run("grounded", 0), prepare(study)
    tokenizer = load_tokenizer(prepared.tokenizer)
    model = build_model(joint, tokenizer, prepared.image_width)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(joint, prepared, model, tokenizer, Path(folder), Distributed())
        trainer.train()
    teacher = Teacher("color", replace(trainer.run, config=study.for_run("distilled", 0)), prepared.vocabulary)
    model.eval()
    with torch.no_grad():
        evidence = {kind: measure() for kind, measure in teacher.evidence.items()}
    for kind in ("probe", "contrastive", "head"):
        evidence[f"pixels + 0.5 {kind} + 0.2 text"] = evidence["pixels"] + 0.5 * evidence[kind] + 0.2 * evidence["text"]
    rows = {words_of(noun): row for row, noun in enumerate(prepared.vocabulary.nouns)}
    objects = {q.item: q for q in prepared.tasks[0].questions if q.pictured}.values()
    for kind, logits in evidence.items():
        chosen = {name: int(logits[row].argmax()) for name, row in rows.items()}
        right = [(q.subset, chosen.get(words_of(q.objects[0])) == q.label) for q in objects]
        unstated = [is_right for subset, is_right in right if subset == "unstated"]
        print(f"{kind}: {100 * fmean(r for _, r in right):.1f} of {len(right)}; unstated {100 * fmean(unstated):.1f}")


if __name__ == "__main__":
    main()
