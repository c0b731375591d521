import pytest
import torch
from safetensors.torch import load_file

import grounding
from grounding.inference.evaluation import OpenModel
from grounding.training.loop import Trainer
from helpers import DROPOUT, SMALL_WORLD, as_options, find, read_rows, tiny_model, tiny_vision_tower
from test_gradients import features_of_both_passes, gradients, trainer_for, uneven_data
from test_ranks import torchrun
from test_scoring import logprobs, requests

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_GPU = SMALL_WORLD | {"device": "cuda"}


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_scores_equal_the_plain_path_on_the_cpu(tmp_path, model_type):
    tiny_model(tmp_path, model_type)
    expected = logprobs(OpenModel(tmp_path, "cpu", plain=True).scorer, requests(200))
    assert logprobs(OpenModel(tmp_path, "cuda").scorer, requests(200)) == pytest.approx(expected, abs=1e-3)


def test_training_in_fp32_follows_the_cpu(tmp_path):
    for device in ("cpu", "cuda"):
        overrides = SMALL_WORLD | {"device": device, "train.precision": "fp32", "train.log_every": 1}
        grounding.train(None, out=tmp_path / device, overrides=overrides)
    cpu, cuda = ([row["loss"] for row in read_rows(tmp_path / device / "metrics.jsonl")] for device in ("cpu", "cuda"))
    assert cuda == pytest.approx(cpu, abs=0.01)


def test_a_study_chooses_the_gpu_and_finds_the_planted_effect(tmp_path):
    report = grounding.run_study(
        out=tmp_path, overrides=SMALL_WORLD | {"device": "auto", "seeds": [0], "train.steps": 120}
    )
    assert report["scoring"]["device"] == torch.cuda.get_device_name()
    assert report["verdict"] == "helps" and find(report["audits"], check="Matched arms")["status"] == "pass"


def test_pretrained_towers_resume_to_the_same_weights(tmp_path, monkeypatch):
    overrides = ON_GPU | {"model.text": {"name": str(tiny_model(tmp_path / "lm"))}, "train.checkpoint_every": 3}
    overrides["model.vision"] = {"name": str(tiny_vision_tower(tmp_path / "vision"))}
    grounding.train(None, out=tmp_path / "whole", overrides=overrides)
    take_step = Trainer.take_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "take_step", lambda own, step: take_step(own, step) if own.progress.step < 4 else 1 / 0)
        grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    for name in ("model.safetensors", "sight.safetensors"):
        torch.testing.assert_close(*(load_file(tmp_path / run / "model" / name) for run in ("whole", "broken")))


@pytest.mark.parametrize("changes", [{"train.accumulate": 2}, {"train.activation_checkpointing": True}])
def test_gradients_equal_the_cpus_and_dropout_is_replayed(tmp_path, changes):
    overrides = uneven_data(tmp_path) | {"train.precision": "fp32"}
    on_gpu = overrides | changes | {"device": "cuda"}
    torch.testing.assert_close(gradients(on_gpu), gradients(overrides), atol=1e-3, rtol=1e-2)
    first, second = features_of_both_passes(on_gpu | DROPOUT | {"train.accumulate": 2})
    torch.testing.assert_close(first, second)


def test_a_step_never_waits_for_the_gpu(tmp_path):
    trainer = trainer_for(uneven_data(tmp_path) | {"device": "cuda", "train.accumulate": 2})
    first, second = trainer.loader.step(0), trainer.loader.step(1)
    trainer.take_step(first)
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = trainer.take_step(second)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms["loss"].isfinite()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_gpus_follow_one(tmp_path, parallel):
    overrides = ON_GPU | {"train.precision": "fp32", "train.log_every": 1, "train.parallel": parallel}
    grounding.train(None, out=tmp_path / "one", overrides=overrides)
    torchrun("-m", "grounding", "train", "world", "--out", tmp_path / "two", *as_options(overrides))
    one, two = ([row["loss"] for row in read_rows(tmp_path / run / "metrics.jsonl")] for run in ("one", "two"))
    assert two == pytest.approx(one, abs=0.01)
