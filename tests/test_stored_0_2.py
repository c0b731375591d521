"""What release 0.2.0 wrote: a tiny study with every objective that has parameters, the checkpoint of its first
grounded run at step 2 of 4, and an index with a search of it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grounding
from grounding.model.stored import read_sight_weights
from grounding.training.loop import Trainer
from helpers import find

STORED = Path(__file__).parent / "stored/0.2.0"
RUN = STORED / "study/runs/grounded/0"


def test_its_study_gives_the_same_scores_and_goes_on(tmp_path):
    study = shutil.copytree(STORED / "study", tmp_path / "study")
    shutil.rmtree(study / "runs/text/1")
    report = grounding.run_study(study / "config.yaml", out=study)
    for row in json.loads((STORED / "study/report.json").read_text())["scores"]:
        assert find(report["scores"], subset=row["subset"], arm=row["arm"])["by_seed"] == pytest.approx(row["by_seed"])
    assert find(report["audits"], check="Matched arms")["status"] == "pass"


def test_its_run_gives_the_same_readouts(tmp_path):
    before = json.loads((RUN / "scores.json").read_text())["tasks"]["world_color"]
    scores = grounding.evaluate(RUN, "world_color:first6", out=tmp_path, readouts=["similarity", "imagination"])
    (now,) = scores["tasks"].values()
    assert all(now[key] == before[key] for key in ("acc", "acc_similarity", "acc_imagination"))


def test_its_checkpoint_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    train = Trainer.train

    def from_the_old_checkpoint(trainer):
        shutil.copy(STORED / "checkpoint.safetensors", trainer.folder)
        return train(trainer)

    monkeypatch.setattr(Trainer, "train", from_the_old_checkpoint)
    grounding.train(RUN / "config.yaml", out=tmp_path)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["step"] == 3
    torch.testing.assert_close(read_sight_weights(tmp_path), read_sight_weights(RUN), atol=2e-4, rtol=0)
    torch.testing.assert_close(
        *(load_file(run / "model/model.safetensors") for run in (tmp_path, RUN)), atol=2e-4, rtol=0
    )


def test_its_index_gives_the_same_search(tmp_path):
    found = grounding.search(shutil.copytree(STORED / "index", tmp_path / "index"), "the red one", model=RUN)
    before = json.loads((STORED / "search.json").read_text())["results"]
    assert found["results"] == [result | {"score": pytest.approx(result["score"], abs=1e-4)} for result in before]
