import math
import random
import signal

import pytest
import torch

import grounding
from grounding import GroundingError
from grounding.data.loader import Loader
from grounding.data.preparation import prepare
from grounding.model.joint import JointModel
from grounding.run_folder import read_trained
from grounding.training.loop import Trainer
from grounding.training.validation import Validator
from helpers import (
    DROPOUT,
    ONE_TASK,
    find,
    pairs,
    picture,
    read_rows,
    stored,
    tiny_model,
    tiny_vision_tower,
    write_rows,
    write_tar,
)


@pytest.fixture
def pretrained(tmp_path):
    """Overrides for pretrained towers, a corpus and two weighted sources, one with a bad sample."""
    (tmp_path / "corpus.txt").write_text("the apple is red or green\n" * 40 + "turn the lid\n" * 40)
    first = write_tar(tmp_path / "a.tar", [*pairs(range(9)), ("bad.jpg", b"junk"), ("bad.txt", "never read")])
    second = write_tar(tmp_path / "b.tar", pairs(range(9, 30)))
    return ONE_TASK | {
        "seeds": [0],
        "train.steps": 3,
        "train.batch_size": 8,
        "model.text": {"name": str(tiny_model(tmp_path / "lm"))},
        "model.vision": {"name": str(tiny_vision_tower(tmp_path / "vision"))},
        "data": {"train": [{"path": str(first), "weight": 1}, {"path": str(second), "weight": 3}], "test": str(second)},
        "data.text": {"path": str(tmp_path / "corpus.txt"), "length": 8},
    }


def test_arms_of_a_seed_read_identical_tokens_under_identical_dropout(pretrained, tmp_path, monkeypatch):
    seen, forward = [], JointModel.forward

    def spy(model, batch, taps):
        outputs = forward(model, batch, taps)
        seen.append((batch.text.tokens.tolist(), batch.passages.tokens.tolist(), outputs.passage_states.tolist()))
        return outputs

    monkeypatch.setattr(JointModel, "forward", spy)
    report = grounding.run_study(out=tmp_path / "out", overrides=pretrained | {"seeds": [0, 1]})
    text, shuffled, grounded, other_seed = (seen[start : start + 3] for start in range(0, 12, 3))
    assert text[0] == shuffled[0] == grounded[0]  # The states too, until the weights part.
    assert [step[:2] for step in text] == [step[:2] for step in shuffled] == [step[:2] for step in grounded]
    assert text[0][0] != other_seed[0][0] and text[1][2] != grounded[1][2]
    assert list(report["arms"]) == ["base", "text", "shuffled", "grounded"]
    assert (report["data"]["train"]["skipped"], report["data"]["test"]["also_in_train"]) == (1, 21)
    assert {"blind", "contrastive", "caption", "anchor", "anchor_on_text", "step", "pairs_per_second"} <= set(
        read_rows(tmp_path / "out/runs/grounded/0/metrics.jsonl")[0]
    )


def test_a_frozen_tower_decodes_nothing_twice_and_any_change_renews_its_cache(pretrained, tmp_path, monkeypatch):
    from grounding.data import image_cache

    decoded, decode = [], image_cache.square_pixels
    monkeypatch.setattr(image_cache, "square_pixels", lambda *arguments: decoded.append(1) or decode(*arguments))
    monkeypatch.setenv("GROUNDING_CACHE", str(tmp_path / "cache"))

    def count(**changes):
        decoded.clear()
        prepare(grounding.load_config(overrides=pretrained | changes))
        return len(decoded)

    assert (count(), count()) == (30, 0)
    result = grounding.train(None, out=tmp_path / "run", overrides=pretrained)
    assert not decoded
    again = grounding.retrieval(tmp_path / "run", tmp_path / "b.tar", device="cpu")
    assert again["text_to_image"]["r5"] == pytest.approx(result["retrieval"]["text_to_image"]["r5"], abs=0.05)
    assert (count(**{"model.vision.image_size": 42}), count(**{"model.vision.grid": 1})) == (30, 30)
    write_tar(tmp_path / "a.tar", pairs(range(50, 54)))
    assert count() == 4
    tiny_vision_tower(tmp_path / "vision", seed=1)
    assert count() == 25
    with pytest.raises(GroundingError, match="other weights"):
        grounding.retrieval(tmp_path / "run", tmp_path / "b.tar")


def test_a_fine_tuned_tower_gives_the_same_run_with_and_without_the_pixel_cache(pretrained, tmp_path, monkeypatch):
    overrides = pretrained | {"model.vision.mode": "finetune"}
    grounding.train(None, out=tmp_path / "cached", overrides=overrides)
    monkeypatch.setattr("grounding.data.image_cache.MOST_CACHED_PIXEL_BYTES", 0)
    grounding.train(None, out=tmp_path / "decoded", overrides=overrides)
    assert stored(tmp_path / "cached") == stored(tmp_path / "decoded")


def test_a_run_stopped_twice_equals_an_unbroken_one_and_another_seed_does_not(tmp_path, monkeypatch):
    overrides = ONE_TASK | DROPOUT | {"train.batch_size": 100, "train.log_every": 1}
    grounding.train(None, out=tmp_path / "whole", overrides=overrides)
    grounding.train(None, out=tmp_path / "other", overrides=overrides | {"seeds": [1]})
    steps, take_step = [], Trainer.take_step
    stops = {3: signal.SIGINT, 5: signal.SIGTERM}  # The second is in the second epoch.

    def stopping(trainer, step):
        steps.append(trainer.progress.step)
        if len(steps) in stops:
            signal.raise_signal(stops[len(steps)])
        return take_step(trainer, step)

    monkeypatch.setattr(Trainer, "take_step", stopping)
    for stop in (KeyboardInterrupt, SystemExit):
        with pytest.raises(stop):
            grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    assert steps == list(range(7)) and stored(tmp_path / "broken") == stored(tmp_path / "whole")
    assert stored(tmp_path / "other")[2] != stored(tmp_path / "whole")[2]
    whole, broken = (
        [row["loss"] for row in read_rows(tmp_path / run / "metrics.jsonl")] for run in ("whole", "broken")
    )
    assert whole == broken


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    from safetensors.torch import load_file

    make = Loader.step

    def poisoned(loader, number):
        step = make(loader, number)
        step.microbatches[0].images = step.microbatches[0].images * (torch.nan if number == 2 else 1)
        return step

    monkeypatch.setattr(Loader, "step", poisoned)
    with pytest.raises(GroundingError, match="diverged"):
        grounding.train(None, out=tmp_path, overrides=ONE_TASK | {"train.checkpoint_every": 2})
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())
    assert not (tmp_path / "model").exists()


def test_random_captions_cannot_be_predicted(tmp_path):
    rng, words = random.Random(0), [f"{letter}x" for letter in "abcdefghijklmnop"]
    for split, count in (("train", 1500), ("test", 100)):
        captions = (" ".join(rng.choices(words, k=9)) for _ in range(count))
        members = [m for n, caption in enumerate(captions) for m in ((f"{n}.jpg", picture(n)), (f"{n}.txt", caption))]
        write_tar(tmp_path / f"{split}.tar", members)
    data = {split: str(tmp_path / f"{split}.tar") for split in ("train", "test")}
    result = grounding.train(None, out=tmp_path / "run", overrides=ONE_TASK | {"data": data, "train.steps": 80})
    entropy = math.log(len(words)) * 9 / 10  # The tenth token is the end.
    losses = [result["caption_loss"][f"{kind}_image"] for kind in ("no", "right", "wrong")]
    assert all(entropy - 0.02 < loss < entropy + 0.6 for loss in losses)
    assert result["caption_loss"]["image_gain_low"] < 0 < result["caption_loss"]["image_gain_high"]


def test_a_config_may_name_anything_that_pack_takes(tmp_path):
    def samples():
        overrides = ONE_TASK | {"data": {"train": str(tmp_path / "metadata.jsonl")}}
        shards = prepare(grounding.load_config(overrides=overrides)).train.pooled
        return [shard.image(row) for shard, row in shards.spread(9)]

    write_rows(tmp_path / "metadata.jsonl", [{"file_name": f"{n}.jpg", "text": f"photo {n}"} for n in range(2)])
    for number in range(2):
        (tmp_path / f"{number}.jpg").write_bytes(picture(number))
    assert samples() == [picture(0), picture(1)]
    (tmp_path / "1.jpg").write_bytes(picture(2))
    assert samples() == [picture(0), picture(2)]


def test_frozen_layers_stay_and_each_part_has_its_rate(pretrained, tmp_path):
    from safetensors.torch import load_file

    def moved(run, **changes):
        settings = {"model.vision.mode": "finetune", "train.steps": 1, "train.weight_decay": 0, "train.warmup": 0}
        grounding.train(None, out=tmp_path / run, overrides=pretrained | settings | changes)
        before = load_file(tmp_path / "lm/model.safetensors")
        before |= {f"vision.network.{k}": v for k, v in load_file(tmp_path / "vision/model.safetensors").items()}
        after = load_file(tmp_path / run / "model/model.safetensors") | load_file(
            tmp_path / run / "model/sight.safetensors"
        )
        names = ["transformer.wte.weight", *(f"transformer.h.{n}.mlp.c_fc.weight" for n in (0, 1))]
        names += ["vision.network.encoder.layer.0.norm1.weight", "vision.network.layernorm.weight"]
        return [(after[name] - before[name]).abs().max().item() for name in names]

    # Adam's first step moves a weight by its rate.
    rates = {"train.embedding_lr": 0.03, "train.lr": 0.02, "train.vision_lr": 0.01}
    assert moved("all", **rates) == pytest.approx([0.03, 0.02, 0.02, 0.01, 0.01], rel=0.02)
    frozen = {"train.frozen_text_layers": 1, "train.frozen_vision_layers": 1}
    assert moved("frozen", **rates, **frozen) == pytest.approx([0, 0, 0.02, 0, 0], rel=0.02)


def test_trackers_get_the_rows_of_the_log(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    grounding.train(None, out=tmp_path / "run", overrides=ONE_TASK | {"train.trackers": ["tensorboard", "wandb"]})
    rows, events = (
        read_rows(tmp_path / "run/metrics.jsonl"),
        EventAccumulator(str(tmp_path / "run/tensorboard")).Reload(),
    )
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(r["step"], r["loss"]) for r in rows]
    (record,) = (tmp_path / "run/wandb").glob("offline-*/*.wandb")
    assert repr(rows[-1]["loss"]).encode() in record.read_bytes()
    assert rows[-1]["flops_per_second"] > 0 and rows[-1]["data_wait_seconds"] > 0 and "validation_no_image" in rows[-1]


def test_a_word_projection_and_a_larger_test_size_are_used_again_after_loading(pretrained, tmp_path, monkeypatch):
    read, lengths = JointModel.encode_text, []
    monkeypatch.setattr(
        JointModel, "encode_text", lambda model, text: lengths.append(len(text.lengths)) or read(model, text)
    )
    overrides = pretrained | {"model.word_projection.hidden": 16, "train.read_every": 4, "train.steps": 30}
    overrides |= {"model.vision.grid": 2, "model.vision.test_image_size": 56, "data.text": None}
    overrides |= {"model.hub_correction": 0.75, "losses.anchor": 0}
    trained = grounding.train(None, out=tmp_path / "run", overrides=overrides)["retrieval"]
    assert lengths[1:31] == [2] * 30
    model = grounding.load(tmp_path / "run", device="cpu")
    again = grounding.retrieval(model, tmp_path / "b.tar")
    assert again["image_to_text"]["r5"] == pytest.approx(trained["image_to_text"]["r5"], abs=0.05)
    assert model._embedder.network.vision.image_size == 56 and model.encode_text("red")[0, -3] != 0
    first, second, third = model.encode_text([" is red", " red is", " is green"])
    assert first == pytest.approx(second, abs=1e-5) and first != pytest.approx(third, abs=1e-3)


def test_an_arm_records_only_the_captions_that_it_consumes(tmp_path):
    overrides = ONE_TASK | {"seeds": [0], "model.word_projection.hidden": 8, "train.read_every": 16, "train.steps": 2}
    report = grounding.run_study(out=tmp_path, overrides=overrides)
    assert find(report["audits"], check="Matched arms")["status"] == "warning"
    assert (
        "do not share the captions"
        in grounding.compare(tmp_path / "runs/grounded/0", tmp_path / "runs/text/0")["notes"][1]
    )
    text, shuffled, grounded = (read_trained(tmp_path / f"runs/{arm}/0") for arm in ("text", "shuffled", "grounded"))
    assert text["tokens_digest"] != grounded["tokens_digest"] == shuffled["tokens_digest"]
    assert text["lm_digest"] == grounded["lm_digest"] and 8 * text["tokens"] < grounded["tokens"]


@pytest.mark.parametrize("measure", ["data.test", "data.validation"])
def test_a_failure_in_measuring_costs_no_training(tmp_path, monkeypatch, measure):
    overrides = ONE_TASK | {"data.test": [], "data.validation": []} | {measure: "world"}
    grounding.train(None, out=tmp_path / "whole", overrides=overrides)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Validator, "retrieval", lambda *_, **__: 1 / 0)
        grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    monkeypatch.setattr(Trainer, "take_step", None)
    result = grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole") and ("retrieval" in result) == ("test" in measure)


def test_a_batch_far_larger_than_the_data_is_refused(tmp_path):
    with pytest.raises(grounding.UsageError, match="far more than the 384 training samples"):
        grounding.train(None, out=tmp_path / "run", overrides=ONE_TASK | {"train.batch_size": 20_000})
    assert not (tmp_path / "run").exists()
