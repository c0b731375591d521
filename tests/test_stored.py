"""What earlier releases wrote: each a tiny study, and the checkpoint of its first grounded run at step 2 of 4.

That of 0.2.0 has every objective with parameters, and an index with a search of it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grounding
from grounding.model.stored import read_sight_weights
from grounding.training.loop import Trainer
from grounding_datasets.world import World
from helpers import find

STORED = Path(__file__).parent / "stored/0.1.0"
RUN = STORED / "study/runs/grounded/0"
LATER = STORED.with_name("0.2.0")
LATER_RUN = LATER / "study/runs/grounded/0"


def test_its_study_gives_the_same_report(tmp_path):
    report = grounding.report(shutil.copytree(STORED / "study", tmp_path / "study"))
    before = json.loads((STORED / "study/report.json").read_text())
    assert report["scores"] == before["scores"] and report["held_out"] == before["held_out"]
    assert {row["status"] for row in report["audits"] if row["check"] == "Shared images"} == {"not checked"}


def test_its_run_gives_the_same_recall():
    before = json.loads((RUN / "model/training.json").read_text())["retrieval"]["text_to_image"]
    now = grounding.retrieval(RUN, World(0, 24, 2).shards("test"), device="cpu")["text_to_image"]
    assert {rank: now[rank] for rank in before} == pytest.approx(before)


def test_the_later_study_gives_the_same_scores_and_goes_on(tmp_path):
    study = shutil.copytree(LATER / "study", tmp_path / "study")
    shutil.rmtree(study / "runs/text/1")
    report = grounding.run_study(study / "config.yaml", out=study)
    for row in json.loads((LATER / "study/report.json").read_text())["scores"]:
        assert find(report["scores"], subset=row["subset"], arm=row["arm"])["by_seed"] == pytest.approx(row["by_seed"])
    assert find(report["audits"], check="Matched arms")["status"] == "pass"


def test_the_later_run_gives_the_same_readouts(tmp_path):
    before = json.loads((LATER_RUN / "scores.json").read_text())["tasks"]["world_color"]
    scores = grounding.evaluate(LATER_RUN, "world_color:first6", out=tmp_path, readouts=["similarity", "imagination"])
    (now,) = scores["tasks"].values()
    assert all(now[key] == before[key] for key in ("acc", "acc_similarity", "acc_imagination"))


def test_the_later_index_gives_the_same_search(tmp_path):
    found = grounding.search(shutil.copytree(LATER / "index", tmp_path / "index"), "the red one", model=LATER_RUN)
    before = json.loads((LATER / "search.json").read_text())["results"]
    assert found["results"] == [result | {"score": pytest.approx(result["score"], abs=1e-4)} for result in before]


@pytest.mark.parametrize("release", [STORED, LATER], ids=lambda path: path.name)
def test_a_checkpoint_goes_on_to_the_same_weights(tmp_path, monkeypatch, release):
    train, run = Trainer.train, release / "study/runs/grounded/0"

    def from_the_old_checkpoint(trainer):
        shutil.copy(release / "checkpoint.safetensors", trainer.folder)
        return train(trainer)

    def weights(folder):
        return load_file(folder / "model/model.safetensors") | read_sight_weights(folder)

    monkeypatch.setattr(Trainer, "train", from_the_old_checkpoint)
    grounding.train(run / "config.yaml", out=tmp_path)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["step"] == 3
    torch.testing.assert_close(weights(tmp_path), weights(run), atol=2e-4, rtol=0)
