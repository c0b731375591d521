"""Look, then say, and what its study needs: halves, pictured objects, readouts and the token-level loss."""

import json
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.optimize import minimize
from scipy.special import log_softmax

import grounding
from grounding import UsageError
from grounding.distributed import Distributed
from grounding.model.batch import Collator
from grounding.model.targets import NextToken
from grounding.training.loop import Trainer
from grounding.training.stages.say.probe import fit_probe
from grounding_datasets.nouns import mentions
from grounding_datasets.world import PROPERTIES, World
from grounding_encoders.layers import blocks_of, results_of, states_in
from grounding_eval.tasks import load_tasks
from helpers import DROPOUT, ONE_TASK, SAY, find, pairs, read_rows, stored, write_tar
from test_model import batch_of, joint_model, pairing_of, tokenizer  # noqa: F401

ARMS = {"text": None, "reader": {"images": "none", "says": True}, "shuffled": {"says": True}}
ARMS["distilled"] = {"says": True, "controls": list(ARMS)}
ONE_ARM = ONE_TASK | {"say": SAY, "arms": {"grounded": {"says": True}}}
COLORS = frozenset(["red", "black", "white", "orange", "green"])


def say_with(**changes):
    return SAY | {"properties": {"color": SAY["properties"]["color"] | changes}}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A dog with a red ball .", {"dog": "", "ball": "red"}),
        ("A black and white dog runs through the tall grass", {"dog": "black white", "grass": ""}),
        ("Two red buses drive past a man wearing orange", {"bus": "red", "man": ""}),
        ("A woman in red is holding an orange.", {"woman": "", "orange": ""}),
        ("The girl 's shoes are green", {"girl": "", "shoe": "green"}),
        ("a photo of the polar bear", {"bear": "", "polar bear": ""}),
        ("a photo of the green apple", {"apple": "green"}),
        ("a photo of the key ring", {"ring": "", "key ring": ""}),
        ("BANANAS", {"banana": ""}),
    ],
)
def test_each_color_goes_to_the_noun_that_it_describes(caption, expected):
    assert {noun: " ".join(words) for noun, words in mentions(caption, COLORS)} == expected


@given(
    st.lists(
        st.sampled_from([*sorted(COLORS), "a", "the", "and", "is", "dogs", "s", "running", ",", "'s"])
        | st.text(max_size=3)
    )
)
def test_any_caption_gives_only_its_own_words(words):
    caption = " ".join(words)
    assert all(noun and all(word in caption.lower() for word in said) for noun, said in mentions(caption, COLORS))


def test_the_probe_is_scipys_optimum():
    rng = np.random.default_rng(0)
    features, counts = rng.normal(size=(40, 3)), rng.poisson(0.7, size=(40, 4)).astype(float)
    used, standard = counts.any(1), (features - features.mean(0)) / features.std(0)

    def predict(flat):
        return log_softmax(standard @ flat[:12].reshape(4, 3).T + flat[12:], axis=1)

    def loss(flat):
        logprobs = predict(flat)[used]
        fit = -(counts[used] / counts[used].sum(1, keepdims=True) * logprobs).sum()
        return fit + (flat[:12] ** 2).sum() + (flat[12:] ** 2).sum() / 20

    probe = fit_probe(torch.tensor(features).float(), torch.tensor(counts).float(), 2)
    assert probe(torch.tensor(features).float()).numpy() == pytest.approx(
        predict(minimize(loss, np.zeros(16)).x), abs=5e-3
    )


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """Only the teacher can carry what the images show: the joint losses that would are switched off."""
    out = tmp_path_factory.mktemp("said")
    (out / "corpus.txt").write_text("some things were drawn and some were seen\n" * 30)
    overrides = {"seeds": [0, 1], "arms": ARMS, "say": SAY | {"steps": 40}, "train.steps": 100}
    overrides |= {"losses": {"contrastive": 0, "caption": 0}, "verdict.subset": "pictured_unstated"}
    overrides |= {"data.text": {"path": str(out / "corpus.txt"), "length": 8, "passages": 1}}
    return out / "study", grounding.run_study(out=out / "study", overrides=ONE_TASK | overrides)


def test_only_the_teacher_that_sees_the_right_images_teaches_unstated_colors(said):
    _, report = said
    scores = {arm: find(report["scores"], subset="pictured_unstated", arm=arm) for arm in ARMS}
    assert scores["distilled"]["mean"] > 0.75 and all(
        scores[arm]["mean"] < 0.45 for arm in ARMS["distilled"]["controls"]
    )
    assert find(report["scores"], subset="stated", arm="reader")["mean"] > 0.55
    assert find(report["audits"], check="Matched arms")["status"] == "pass"
    assert scores["distilled"]["over_constant"] == pytest.approx(
        scores["distilled"]["mean"] - scores["text"]["constant"]
    )
    assert scores["distilled"]["over_constant_low"] < scores["distilled"]["over_constant"] > 0.4
    assert scores["shuffled"]["over_constant_low"] < 0
    assert "best constant answer" in report["answer"]


def test_the_export_is_a_plain_model_with_the_same_scores(said, tmp_path):
    run = said[0] / "runs/distilled/0"
    grounding.export(run, tmp_path / "lm")
    lm = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "lm")
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "lm")
    row = read_rows(run / "scores.jsonl")[0]
    logprobs = lm(**words(f"{row['prompt']} {row['item']} is", return_tensors="pt")).logits[0, -1].log_softmax(0)
    choices = [words.encode(f" {color}", add_special_tokens=False)[0] for color in PROPERTIES["color"]]
    assert logprobs[choices].tolist() == pytest.approx(row["logprobs"], abs=1e-4)


def test_the_stage_changes_only_the_nouns_input_embeddings(tmp_path):
    for steps in (1, 3):
        grounding.train(None, out=tmp_path / str(steps), overrides=ONE_ARM | {"say": SAY | {"steps": steps}})
    short, long = (load_file(tmp_path / steps / "model/model.safetensors") for steps in "13")
    assert [name for name in short if not short[name].equal(long[name])] == ["transformer.wte.weight"]
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "1/model")
    moved = (short["transformer.wte.weight"] != long["transformer.wte.weight"]).any(1).nonzero()[:, 0].tolist()
    moved, nouns = {words.decode(token).strip() for token in moved}, {noun.name for noun in World(0, 48, 8).nouns}
    assert nouns <= moved and not moved & {"some", "is", "red", "every"}


def test_the_lesson_does_not_depend_on_the_tasks(tmp_path):
    for task in ("world_color", "world_size"):
        overrides = ONE_ARM | {"eval.tasks": [task], "verdict.primary": task}
        grounding.train(None, out=tmp_path / task, overrides=overrides)
    assert stored(tmp_path / "world_color")[:2] == stored(tmp_path / "world_size")[:2]


@pytest.mark.parametrize("teacher", ["pixels", "probe", "contrastive", "head"])
def test_each_teacher_sees_the_planted_colors(tmp_path, teacher):
    overrides = ONE_ARM | {
        "say": say_with(teachers={teacher: 1}),
        "train.steps": 150,
        "data.validation": [],
        "data.test": [],
    }
    grounding.train(None, out=tmp_path, overrides=overrides)
    labels = json.loads((tmp_path / "lesson.json").read_text())["properties"]["color"]["labels"]
    unstated = [noun for noun in World(0, 48, 8).nouns if not noun.stated]
    assert np.mean([PROPERTIES["color"][np.argmax(labels[n.name])] == n.properties["color"] for n in unstated]) > 0.6


def test_stops_at_the_stages_start_and_inside_it_change_no_bit(tmp_path, monkeypatch):
    overrides = ONE_ARM | DROPOUT | {"say": say_with(teachers={"head": 1}) | {"lr": 1e-3}}
    grounding.train(None, out=tmp_path / "whole", overrides=overrides)
    take_step = Trainer.take_step

    def stopping(trainer, step):
        if trainer.progress.step in (6, 8):
            signal.raise_signal(signal.SIGINT)
        return take_step(trainer, step)

    monkeypatch.setattr(Trainer, "take_step", stopping)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    grounding.train(None, out=tmp_path / "broken", overrides=overrides)
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"frames": ["This {noun} is"]}, "is a prompt of world_color"),
        ({"frames": ["{noun} is"]}, "write the frame"),
        ({"words": ["red", "light blue"]}, "one word"),
        ({"words": ["qa", "qb"]}, "same token"),
    ],
)
def test_faulty_properties_are_refused(tmp_path, changes, words):
    say = say_with(**changes)
    with pytest.raises(UsageError, match=words):
        grounding.train(None, out=tmp_path / "run", overrides=ONE_ARM | {"say": say})
    assert not (tmp_path / "run").exists()


def test_an_object_is_pictured_only_if_a_caption_names_it(tmp_path):
    first, second = sorted(noun.name for noun in World(0, 48, 8).nouns)[:2]
    members = [(name, f"the {first} is red" if name.endswith("txt") else data) for name, data in pairs(range(4))]
    (tmp_path / "corpus.txt").write_text(f"a {second} was seen and it was blue or green\n" * 30)
    data = {"train": str(write_tar(tmp_path / "s.tar", members)), "text": {"path": str(tmp_path / "corpus.txt")}}
    say = SAY | {"properties": {"color": {"words": ["red", "blue"], "frames": ["some {noun} is"]}}}
    grounding.train(None, out=tmp_path / "run", overrides=ONE_ARM | {"data": data, "say": say})
    assert {row["item"] for row in read_rows(tmp_path / "run/scores.jsonl") if row["pictured"]} == {first}


def test_halves_split_objects_the_same_way_in_every_task(shared_data):
    whole, dev, test, alone = load_tasks([f"coda+memory_colors{half}" for half in ("", ":dev", ":test")] + ["coda:dev"])
    dev_objects, test_objects = ({question.cluster for question in half.questions} for half in (dev, test))
    assert not dev_objects & test_objects and 0.4 < len(dev.questions) / len(whole.questions) < 0.6
    assert len(dev.questions) + len(test.questions) == len(whole.questions) == 3 * (521 + 109)
    assert [q.requests for q in alone.questions] == [q.requests for q in dev.questions if q.group == "coda"]
    assert {q.group for q in whole.questions if q.cluster == "banana"} == {"coda", "memory_colors"}


def test_a_sample_is_spread_over_the_task_and_nested():
    small, large, first = load_tasks(["world_color:20", "world_color:40"]) + load_tasks(["world_color:first20"])
    items = [{question.item for question in task.questions} for task in (small, large, first)]
    assert len(small.questions) == 60 and items[0] < items[1] and len(items[0] & items[2]) < 10


def test_both_readouts_find_unstated_colors_only_with_the_right_images(tmp_path):
    overrides = {"seeds": [0], "train.steps": 150, "losses.imagine": 1, "eval.readouts": ["similarity", "imagination"]}
    report = grounding.run_study(out=tmp_path / "study", overrides=ONE_TASK | overrides)
    for name in overrides["eval.readouts"]:
        means = find(report["measures"], measure=f"acc_{name}_unstated")["means"]
        assert means["text"] is None and means["grounded"] > 0.42 > means["shuffled"]  # Chance is 0.25.
    again = grounding.evaluate(tmp_path / "study/runs/grounded/0", "world_color", out=tmp_path / "e", readouts=[name])
    assert (
        again["tasks"]["world_color"][f"acc_{name}"]
        == find(report["measures"], measure=f"acc_{name}")["means"]["grounded"]
    )
    with pytest.raises(UsageError, match="needs a run trained with"):
        grounding.evaluate(tmp_path / "study/runs/text/0", "world_color", out=tmp_path / "f", readouts=[name])


def test_the_token_level_loss_equals_a_loop_over_tokens(tokenizer):  # noqa: F811
    model = joint_model(tokenizer, **{"losses.token_contrastive": 1, "model.text.config.n_layer": 2})
    captions, loss = [[0, 5, 6, 1], [0, 9, 1], [0, 7, 8, 9, 1]], model.objectives["token_contrastive"]
    batch = batch_of(captions)
    batch.inputs[type(loss)] = loss.inputs(NextToken().on(captions), Collator(model.text, tokenizer, 64))
    outputs = model(batch, loss.taps(model))
    ours = loss.compare(
        *loss.features(model, batch, outputs), pairing_of(range(3), [[c] for c in captions]), Distributed()
    )
    images, logits = model.image_features(outputs.image_tokens) * model.logit_scale, []
    for caption in captions:
        early = model.text(torch.tensor([caption]), output_hidden_states=True).hidden_states[1][0, 1:]
        logits.append(F.normalize(loss.projection(early), dim=-1) @ images.T)
    terms = []
    for own, rows in enumerate(logits):
        rivals = torch.cat([other[:, own] for other in logits if other is not rows])
        terms += [-row.log_softmax(0)[own] - torch.cat([row[own, None], rivals]).log_softmax(0)[0] for row in rows]
    torch.testing.assert_close(ours["token_contrastive"], torch.stack(terms).mean() / 2)


@pytest.mark.parametrize("model_type", ["gpt_neo", "qwen2", "qwen3"])
def test_a_narrow_first_block_survives_in_a_control_arms_export(tmp_path, model_type):
    sizes = {"model_type": model_type, "hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
    sizes |= {"num_heads": 2, "num_layers": 2} if model_type == "gpt_neo" else {"num_hidden_layers": 2}
    sizes |= {} if model_type == "gpt_neo" else {"num_attention_heads": 2, "num_key_value_heads": 2}
    overrides = {"arms": ["text"], "model.text": {"config": sizes, "narrow_first_block": True}, "eval.limit": 2}
    grounding.train(None, out=tmp_path, overrides=ONE_TASK | overrides | {"train.steps": 1})
    lm = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with results_of(blocks_of(lm)[:1]) as early:
        logits = lm(torch.tensor([[5, 6, 7, 8, 9], [50, 6, 7, 8, 9]])).logits
    assert (states_in(early[0]).diff(dim=0)[0].abs().amax(1) > 1e-5).tolist() == [True, True, False, False, False]
    assert (logits[0, -1] - logits[1, -1]).abs().max() > 1e-4


def test_a_study_that_says_can_be_planned():
    short, long = (grounding.plan(overrides=ONE_ARM | {"say": SAY | {"steps": steps}}) for steps in (1, 10**5))
    assert long["seconds"] > 10 * short["seconds"]
