"""What release 0.1.0 wrote: a tiny study, and the checkpoint of its grounded run at step 2 of 4."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grounding
from grounding_datasets.world import World

STORED = Path(__file__).parent / "stored/0.1.0"
RUN = STORED / "study/runs/grounded/0"


def test_its_study_gives_the_same_report(tmp_path):
    report = grounding.report(shutil.copytree(STORED / "study", tmp_path / "study"))
    before = json.loads((STORED / "study/report.json").read_text())
    assert report["scores"] == before["scores"] and report["held_out"] == before["held_out"]
    assert {row["status"] for row in report["audits"] if row["check"] == "Shared images"} == {"not checked"}


def test_its_run_gives_the_same_recall():
    before = json.loads((RUN / "model/training.json").read_text())["retrieval"]["text_to_image"]
    now = grounding.retrieval(RUN, World(0, 24, 2).shards("test"), device="cpu")["text_to_image"]
    assert {rank: now[rank] for rank in before} == pytest.approx(before)


def test_its_checkpoint_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    from grounding.training.loop import Trainer

    train = Trainer.train

    def from_the_old_checkpoint(trainer):
        shutil.copy(STORED / "checkpoint.safetensors", trainer.folder)
        return train(trainer)

    monkeypatch.setattr(Trainer, "train", from_the_old_checkpoint)
    grounding.train(RUN / "config.yaml", out=tmp_path)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["step"] == 3
    for name in ("model/model.safetensors", "model/sight.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / name), load_file(RUN / name), atol=2e-4, rtol=0)
