"""The teacher LM, instruction tuning, ablations, sweeps, and configs that extend others."""

import json
import signal

import pytest
import torch
import torch.nn.functional as F

import grounding
from grounding.config.files import shipped_configs, sweep_points
from grounding.training.loop import Trainer
from grounding.training.stages.instruct import InstructionLoader
from grounding_datasets.instructions import read_instructions
from grounding_encoders import output_layer, switching
from helpers import ONE_TASK, SAY, as_options, find, read_rows, stored, tiny_model
from test_gradients import trainer_for
from test_scoring import load

INSTRUCT = {"data": "world", "steps": 4, "batch_size": 8, "templates": ["q {instruction} a", "{instruction}\n"]}
QUICK = ONE_TASK | {"seeds": [0], "data.validation": [], "data.test": []}


def test_the_distill_loss_is_the_divergence_from_the_teachers_own_logits(monkeypatch):
    monkeypatch.setitem(output_layer.LOGITS_AT_ONCE, "cpu", 20_000)
    teacher = {"config": {"model_type": "bloom", "hidden_size": 16, "initializer_range": 0.5}, "temperature": 2}
    trainer = trainer_for(ONE_TASK | {"model.teacher": teacher, "losses.distill": 1})
    model, distill = trainer.model, trainer.objectives["distill"]
    (batch,) = trainer.loader.step(0).microbatches
    ours = distill.losses(model, batch, model(batch))["distill"]
    own, taught = (
        torch.cat([lm(torch.tensor(text)).logits[0, :-1] for text in trainer.loader.samples(0)[1]]) / 2
        for lm in (model.text, distill.teacher.lm)
    )
    plain = 4 * F.kl_div(own.log_softmax(1), taught.softmax(1), reduction="batchmean")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [*model.text.parameters()]) for loss in (ours, plain)))


def test_a_new_teacher_is_trained_on_text_alone_and_the_arms_stay_matched(tmp_path):
    report = grounding.run_study("world-teacher", out=tmp_path, overrides=QUICK)
    assert find(report["audits"], check="Matched arms")["status"] == "pass"
    assert [path.parent.parent.name for path in tmp_path.glob("runs/*/0/teacher")] == ["taught"]
    assert "distill" in read_rows(tmp_path / "runs/taught/0/metrics.jsonl")[-1]
    taught, text = (
        json.loads((tmp_path / f"runs/{run}/model/training.json").read_text()) for run in ("taught/0/teacher", "text/0")
    )
    assert taught["tokens_digest"] == text["tokens_digest"] and taught["parameters"] > 2 * text["parameters"]


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path, cli):
    settings = QUICK | {"model.teacher": {"name": str(tiny_model(tmp_path / "lm"))}}
    status, _, error = cli("run", "world-teacher", "--out", tmp_path / "study", *as_options(settings))
    assert status == 2 and "another vocabulary" in error and not (tmp_path / "study").exists()


@pytest.mark.parametrize("masked", [False, True])
def test_only_the_answers_are_asked_for_under_every_template(tmp_path, masked):
    (tmp_path / "pairs.csv").write_text(f"instruction,answer\nname it,red\n{'very ' * 99}long,a b\n")
    tower = {"model.text": grounding.load_config("world-masked").model.text.model_dump()} if masked else {}
    trainer = trainer_for(
        ONE_TASK | tower | {"instruct": INSTRUCT | {"data": str(tmp_path / "pairs.csv"), "max_tokens": 20}}
    )
    examples, decode = (
        InstructionLoader(trainer.loader, trainer.prepared.instructions, 7)._examples(0),
        trainer.run.tokenizer.decode,
    )
    end = "" if masked else "<|end|>"
    assert {decode(own.targets) for own in examples} == {answer + end for answer in (" red", "red", " a b", "a b")}
    prompts = {decode(own.inputs[: own.places[0] + (not masked)]) for own in examples}
    assert {"<|start|>q name it a", "<|start|>name it\n"} < prompts and max(len(own.inputs) for own in examples) == 20


def test_all_arms_get_the_same_instructions_and_they_count_as_training_text(tmp_path):
    from grounding_datasets.world import World

    noun = next(noun for noun in World(0, 48, 8).nouns if not noun.stated)
    (tmp_path / "pairs.csv").write_text(f"instruction,answer\nhow is {noun.name},{noun.properties['color']}\n")
    settings = QUICK | {"instruct": INSTRUCT | {"data": str(tmp_path / "pairs.csv")}}
    report = grounding.run_study(out=tmp_path / "study", overrides=settings)
    assert find(report["audits"], check="Matched arms")["status"] == "pass"
    assert (
        find(read_rows(tmp_path / "study/runs/text/0/scores.jsonl"), item=noun.name, prompt="my")["subset"] == "stated"
    )
    for arm in report["arms"]:
        assert "instruct" in find(read_rows(tmp_path / f"study/runs/{arm}/0/metrics.jsonl"), step=11)


@pytest.mark.parametrize("stop", [11, 13])
def test_three_stages_resume_to_the_same_weights(tmp_path, monkeypatch, stop):
    settings, take_step = (
        ONE_TASK | {"say": SAY, "arms": {"grounded": {"says": True}}, "instruct": INSTRUCT},
        Trainer.take_step,
    )
    grounding.train(None, out=tmp_path / "whole", overrides=settings)

    def interrupted(trainer, step):
        if trainer.progress.step == stop - 1:
            signal.raise_signal(signal.SIGINT)
        return take_step(trainer, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "take_step", interrupted)
        grounding.train(None, out=tmp_path / "broken", overrides=settings)
    grounding.train(None, out=tmp_path / "broken", overrides=settings)
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole")


def test_instruction_tables_as_people_save_them(tmp_path):
    files = {
        "a.csv": "\ufeffMy pairs\n\nPrompt;Response\r\nadd 1 and 2 ;3\r\n;\r\n",
        "b.json": '[{"instruction": "add 1 and 2", "input": "", "output": 3}]',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert list(read_instructions(tmp_path / name)) == [("add 1 and 2", "3")]
    for text, message in [
        ("instruction,answer\nx,\n", "line 2.*missing"),
        ("prompt,question,answer\nx,y,z", "could mean"),
    ]:
        (tmp_path / "c.csv").write_text(text)
        with pytest.raises(grounding.GroundingError, match=message):
            list(read_instructions(tmp_path / "c.csv"))


@pytest.mark.parametrize(
    ("model_type", "mixer"),
    [
        ("gpt2", "h.1.attn.c_proj"),
        ("llama", "layers.1.self_attn.o_proj"),
        ("bert", "encoder.layer.1.attention.output.dense"),
    ],
)
@torch.no_grad()
def test_switching_off_equals_removing_the_weights(tmp_path, model_type, mixer):
    lm, _ = load(tmp_path, model_type)
    inputs = {"input_ids": torch.tensor([[0, 5, 6, 7]]), "use_cache": False}
    intact = lm(**inputs).logits
    with switching.without_head(lm, 1, 2):
        no_head = lm(**inputs).logits
    with switching.without_layer(lm, 1):
        no_layer = lm(**inputs).logits
    assert torch.equal(lm(**inputs).logits, intact) and not torch.allclose(no_head, intact)
    weight = lm.base_model.get_submodule(mixer).weight
    (weight if model_type == "gpt2" else weight.T)[16:24] = 0
    torch.testing.assert_close(lm(**inputs).logits, no_head)
    torch.testing.assert_close(type(lm).from_pretrained(tmp_path, num_hidden_layers=1)(**inputs).logits, no_layer)


def test_ablate_finds_the_gain_in_the_nouns_embeddings(study, tmp_path, cli):
    status, result, _ = cli("ablate", study, "--out", tmp_path / "ablation", "--json")
    report = json.loads((study / "report.json").read_text())
    whole = find(report["contrasts"], task="world_color", subset="unstated", control="text")
    rows = {row["ablation"]: row for row in result["ablations"] if row["subset"] == "unstated"}
    assert status == 0 and rows["none"]["gain"] == {key: whole[key] for key in ("delta", "low", "high")}
    assert len(rows) == 1 + 3 + 1 + 4 and (tmp_path / "ablation/ablation.pdf").exists()
    assert rows["control's embeddings of the objects"]["gain"]["delta"] < whole["delta"] / 2
    assert cli("ablate", study, "--out", tmp_path / "ablation")[0] == 1
    assert "Did you mean 'heads'" in cli("ablate", study, "--out", tmp_path / "other", "--part", "head")[2]


def test_a_sweep_repeats_the_study_and_plots_it(tmp_path, cli):
    settings = QUICK | {"arms": ["text", "grounded"], "sweep": {"train.steps": [2, 5], "train.lr": [0.1, 0.01]}}
    assert grounding.run_study(out=tmp_path, overrides=settings, only="text") == {
        "pending": ["0/grounded/0", "1/grounded/0"]
    }
    status, printed, _ = cli("run", "--out", tmp_path, *as_options(settings))
    assert status == 0 and "train.steps" in printed and (tmp_path / "figures/sweep.svg").exists()
    assert grounding.load_config(tmp_path / "points/1/runs/text/0/config.yaml").train.lr == 0.01
    point = json.loads((tmp_path / "points/1/report.json").read_text())
    assert grounding.report(tmp_path)["points"][1]["contrasts"] == [find(point["contrasts"], subset="unstated")]
    with pytest.raises(grounding.UsageError, match="steps"):
        grounding.run_study(out=tmp_path / "other", overrides={"sweep": {"train.steps": [1, -1]}})
    assert not (tmp_path / "other").exists()


def test_a_config_extends_another(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: world\ntrain: {steps: 3}\nmodel: {text: {config: {model_type: bert}}}")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nseeds: [7]")
    config = grounding.load_config(tmp_path / "b.yaml")
    assert (config.seeds, config.train.steps, config.train.batch_size) == ([7], 3, 96)
    assert config.model.text.config == {"model_type": "bert"} and config.model.text.vocab_size == 1024
    (tmp_path / "a.yaml").write_text("extends: b.yaml")
    with pytest.raises(grounding.UsageError, match="extends itself"):
        grounding.load_config(tmp_path / "b.yaml")


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_can_be_copied_out(name, tmp_path, cli):
    (tmp_path / "mine.yaml").write_text(cli("config", name)[1])
    config = grounding.load_config(tmp_path / "mine.yaml")
    assert config == grounding.load_config(name) and (not config.sweep or sweep_points(config))
