"""What trains in a pretrained LM, what a run stores of it, and the anchor."""

import json
import signal

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import grounding
from grounding.data.preparation import prepare
from grounding.model.stored import load_run_lm
from grounding.training.loop import Trainer
from grounding_encoders import tuning
from grounding_encoders.colors import color_histogram
from grounding_encoders.hardware import FusedLinear, remove_fused_kernels, use_onednn
from grounding_encoders.text import load_language_model
from grounding_encoders.tokenization import load_tokenizer
from helpers import ONE_TASK, picture, read_rows, stored, tiny_model, tiny_vision_tower, write_tar
from test_gradients import trainer_for

NOUNS = ["apple", "jar", "lid", "green", "turn", "open"]
TOKENS = torch.tensor([[0, 5, 6, 7, 8, 9, 5]])


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    members = [m for n in range(36) for m in ((f"{n}.jpg", picture(n)), (f"{n}.txt", f"the {NOUNS[n % 6]}"))]
    return ONE_TASK | {
        "seeds": [0],
        "train.steps": 4,
        "train.lr": None,
        "train.embedding_lr": None,
        "train.batch_size": 6,
        "eval.limit": 4,
        "model.text": {"name": str(tiny_model(folder / "lm"))},
        "model.vision": {"name": str(tiny_vision_tower(folder / "vision"))},
        "data": {"train": str(write_tar(folder / "a.tar", members)), "text": {"passages": 2, "length": 8}},
    }


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma2", "bert"])
@torch.no_grad()
def test_merged_changes_give_the_tuned_models_logits(tmp_path, model_type):
    lm, plain = (load_language_model(str(tiny_model(tmp_path, model_type))) for _ in range(2))
    before, output = lm(TOKENS).logits, lm.get_output_embeddings().weight.clone()
    tuning.add_adapters(lm, 2)
    tuning.add_embedding_change(lm, [5, 8])
    torch.testing.assert_close(lm(TOKENS).logits, before)
    for parameter in (parameter for parameter in lm.parameters() if parameter.requires_grad):
        parameter.normal_(std=0.1)
    tuning.merge_changes(plain, tuning.stored_changes(lm))
    torch.testing.assert_close(plain(TOKENS).logits, lm(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(plain(TOKENS).logits, before, atol=1e-2)
    assert plain.get_output_embeddings().weight.equal(output)


@pytest.mark.parametrize(
    ("tune", "moved"),
    [(None, {"wte"}), ("adapters", {"h"}), (["embeddings", "adapters"], {"wte", "h"}), ("nothing", set())],
)
def test_only_what_is_chosen_trains_and_is_stored(pretrained, tmp_path, tune, moved):
    grounding.train(None, out=tmp_path / "run", overrides=pretrained | {"train.tune": tune})
    assert not (tmp_path / "run/model/model.safetensors").exists()
    assert all(map(tuning.is_change, load_file(tmp_path / "run/model/changes.safetensors")))
    grounding.export(tmp_path / "run", tmp_path / "lm")
    base, exported = map(
        transformers.AutoModelForCausalLM.from_pretrained, (pretrained["model.text"]["name"], tmp_path / "lm")
    )
    weights = exported.state_dict()
    assert {name.split(".")[1] for name, old in base.state_dict().items() if not old.equal(weights[name])} == moved
    scores = grounding.evaluate(tmp_path / "lm", "world_size:4", out=tmp_path / "a")
    assert scores["weights"] == json.loads((tmp_path / "run/scores.json").read_text())["weights"]


def test_frozen_parts_have_no_gradients_and_no_optimizer_state(pretrained):
    trainer = trainer_for(pretrained)
    trainer.accumulator.backpropagate(trainer.loader.step(0), trainer.weighted_objectives)
    text = trainer.model.text
    assert [name for name, each in text.named_parameters() if each.grad is not None] == [
        "transformer.wte.change.weight"
    ]
    optimized = {each for group in trainer.stage.optimizer.param_groups for each in group["params"]}
    assert optimized & set(text.parameters()) == {tuning.embedding_parameter(text)}


def test_uncommon_words_move_up_to_the_limit_and_no_others(pretrained, tmp_path):
    grounding.train(None, out=tmp_path, overrides=pretrained | {"train.change_lr": 1e4, "train.max_change": 0.2})
    name = pretrained["model.text"]["name"]
    before, after = (lm.get_input_embeddings().weight for lm in (load_language_model(name), load_run_lm(tmp_path)))
    shares, tokenizer = (after - before).norm(dim=1) / before.norm(dim=1), load_tokenizer(name)
    nouns = {token for noun in NOUNS for token in tokenizer.encode(f" {noun}", add_special_tokens=False)}
    assert set(shares.nonzero()[:, 0].tolist()) == nouns and shares.max().item() == pytest.approx(0.2, abs=1e-4)


def test_the_embeddings_take_a_plain_sgd_step(pretrained):
    trainer = trainer_for(
        pretrained
        | {"train.change_lr": 0.01, "train.warmup": 0, "losses": {"contrastive": 0.01, "caption": 0, "blind": 0.01}}
    )
    trainer.accumulator.backpropagate(trainer.loader.step(0), trainer.weighted_objectives)
    change = tuning.embedding_parameter(trainer.model.text)
    expected = -0.01 * change.grad
    trainer.stage.optimizer.zero_grad()
    trainer.take_step(trainer.loader.step(0))
    torch.testing.assert_close(change.data, expected, atol=0, rtol=0.05)


@pytest.mark.parametrize("tune", ["everything", ["embeddings", "adapters"]])
def test_the_anchor_is_the_divergence_from_the_untouched_model(pretrained, tune):
    trainer = trainer_for(pretrained | {"train.tune": tune})
    model, (batch,) = trainer.model.eval(), trainer.loader.step(0).microbatches
    for parameter in trainer.run.text_parameters:
        parameter.data += 0.05 * torch.randn_like(parameter)
    ours = trainer.objectives["anchor"].losses(model, batch, model(batch))
    untouched = load_language_model(pretrained["model.text"]["name"])
    texts = {"anchor": [text for (text,) in trainer.loader.samples(0)[1]]}
    texts["anchor_on_text"] = [passage.inputs for passage in trainer.loader.passages(0)]
    for name, group in texts.items():
        now, before = (
            torch.cat([lm(torch.tensor([t])).logits[0, :-1] for t in group]) for lm in (model.text, untouched)
        )
        torch.testing.assert_close(ours[name], F.kl_div(now.log_softmax(1), before.softmax(1), reduction="batchmean"))
        assert ours[name] > 1e-3


def test_the_anchor_keeps_a_model_near_what_it_was(pretrained, tmp_path):
    def drift(weight):
        settings = {"train.tune": "everything", "train.lr": 3e-3, "train.steps": 30, "losses.anchor": weight}
        grounding.train(None, out=tmp_path / str(weight), overrides=pretrained | settings)
        return read_rows(tmp_path / f"{weight}/metrics.jsonl")[-1]["anchor_on_text"]

    assert drift(10) < drift(1e-6) / 2


@pytest.mark.parametrize("tune", [None, ["embeddings", "adapters"]])
def test_a_stopped_run_goes_on_to_the_same_changes(pretrained, tmp_path, monkeypatch, tune):
    overrides, take_step = pretrained | {"train.tune": tune}, Trainer.take_step
    grounding.train(None, out=tmp_path / "whole", overrides=overrides)

    def stopping(trainer, step):
        if trainer.progress.step == 1:
            signal.raise_signal(signal.SIGINT)
        return take_step(trainer, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "take_step", stopping)
        grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    names = [name for name in load_file(tmp_path / "broken/checkpoint.safetensors") if "/text." in name]
    assert names and all(map(tuning.is_change, names))
    grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole")


def test_a_run_refuses_a_pretrained_model_that_has_changed(pretrained, tmp_path):
    overrides = pretrained | {"model.text": {"name": str(tiny_model(tmp_path / "lm"))}}
    grounding.train(None, out=tmp_path / "run", overrides=overrides)
    tiny_model(tmp_path / "lm", initializer_range=0.1)
    with pytest.raises(grounding.GroundingError, match="other weights"):
        grounding.evaluate(tmp_path / "run", "world_color", out=tmp_path / "scores")


def test_a_whole_study_runs_with_a_frozen_lm_and_later_stages(pretrained, tmp_path):
    report = grounding.run_study(out=tmp_path / "frozen", overrides=pretrained | {"train.tune": "nothing"})
    assert {row["delta"] for row in report["contrasts"]} == {0}
    say = {"properties": {"color": {"words": ["green", "red"], "frames": ["some {noun} is"]}}, "steps": 2}
    members = [m for n in range(8) for m in ((f"{n}.jpg", picture(n)), (f"{n}.txt", f"a green {NOUNS[n % 3]}"))]
    stages = {"say": say | {"batch_size": 4}, "instruct": {"data": "world", "steps": 2, "batch_size": 4}}
    stages |= {"arms": {"grounded": {"says": True}}, "data.train": str(write_tar(tmp_path / "b.tar", members))}
    grounding.train(None, out=tmp_path / "staged", overrides=pretrained | stages)
    changes = load_file(tmp_path / "staged/model/changes.safetensors")
    assert all(tensor.any() for tensor in changes.values()) and any("lora_B" in name for name in changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.tune": ["everything", "adapters"]}, "give one of"),
        ({"train.tune": "embeddings", "train.lr": 1e-3}, "change_lr"),
        ({"train.tune": "adapters", "train.frozen_text_layers": 1}, "everything"),
        ({"train.tune": "embeddings", "instruct": {"data": "world"}}, "needs adapters"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(pretrained, changes, message):
    with pytest.raises(grounding.UsageError, match=message):
        grounding.load_config(overrides=pretrained | changes)


def test_a_holdout_is_never_trained_on(pretrained):
    prepared = prepare(grounding.load_config(overrides=pretrained | {"data.holdout": 0.3}))
    train, test = (
        {i for shard in part.shards for i in shard.image_ids} for part in (prepared.train.pooled, prepared.test)
    )
    assert not train & test and len(train | test) == 36 and 4 < len(test) < 18


def test_the_color_histogram_favors_the_center():
    pixels = torch.zeros(1, 40, 40, 3, dtype=torch.uint8)
    pixels[:, 8:32, 8:32, 0] = 255  # 36% of the area
    shares = color_histogram(pixels)[0].square()
    assert shares.sum().item() == pytest.approx(1) and shares[48] > 0.7 and shares.nonzero()[:, 0].tolist() == [0, 48]


def test_fused_frozen_layers_change_no_gradient(pretrained):
    def gradients(narrowest):
        trainer = trainer_for(pretrained | {"train.tune": ["embeddings", "adapters"], "train.precision": "fp32"})
        torch.manual_seed(0)
        for parameter in trainer.run.text_parameters:
            parameter.data += 0.05 * torch.randn_like(parameter)
        remove_fused_kernels(trainer.model)
        frozen = [each for each in trainer.model.text.modules() if not any(p.requires_grad for p in each.parameters())]
        use_onednn(frozen, narrowest)
        assert isinstance(trainer.model.text.lm_head.forward, FusedLinear) == (narrowest == 1)
        trainer.accumulator.backpropagate(trainer.loader.step(0), trainer.weighted_objectives)
        return [parameter.grad for parameter in trainer.run.text_parameters]

    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    torch.testing.assert_close(gradients(1), gradients(10**6), atol=1e-4, rtol=1e-3)


def test_a_token_that_is_common_in_plain_text_stays(pretrained, tmp_path):
    (tmp_path / "corpus.txt").write_text("the apple apple apple\n" * 20)
    rare, common = (
        prepare(grounding.load_config(overrides=pretrained | {"data.text.path": path})).words.moving
        for path in (None, str(tmp_path / "corpus.txt"))
    )
    apple = load_tokenizer(pretrained["model.text"]["name"]).encode(" apple", add_special_tokens=False)
    assert set(rare) - set(common) == set(apple)
