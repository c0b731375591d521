import json
from collections import Counter

import numpy as np
import pytest
from scipy.stats import spearmanr

import grounding
from grounding import GroundingError
from grounding.data.sources import planted_world
from grounding_eval.grading import grade
from grounding_eval.questions import Question, Score, Task, continuations
from grounding_eval.tasks import catalog, load_tasks
from harness import SHARED_TASKS, Harness
from helpers import read_rows, tiny_model, write_rows

ITEMS = [
    {"context": "The café, at night, is", "choices": ["open", "très fermé"], "label": 1, "cluster": "a"},
    {"context": "Snow is", "choices": ["white", "red", "hot"], "label": 0, "cluster": "b"},
]
CSV = 'context,choices,label,cluster\n"The café, at night, is",open|très fermé,1,a\nSnow is,white|red|hot,0,b\n'
SEMICOLONS = "label;context;choices;cluster\r\n1,0;The café, at night, is;open | très fermé;a\r\n"
SEMICOLONS += "0;Snow is ;white|red|hot;b"
LISTS_IN_TABS = "context\tchoices\tlabel\tcluster\nThe café, at night, is\t['open', 'très fermé']\t1\ta\n"
LISTS_IN_TABS += 'Snow is\t["white", "red", "hot"]\t0.0\tb'


class Fixed:
    """A scorer made of a function of (context, continuation)."""

    def __init__(self, function):
        self.function = function

    def score(self, requests):
        return [Score(float(self.function(*request)), False, False) for request in requests]


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("lm"), max_position_embeddings=256)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV.encode()),
        ("t.csv", CSV.replace(" ", "\N{NO-BREAK SPACE}").replace(",a\n", ",A\n").encode()),
        ("t.csv", ("My task\n\n" + CSV.replace("context,choices", "Context, Choices ") + ",,,\n").encode("utf-8-sig")),
        ("t.CSV", SEMICOLONS.encode("cp1252")),
        ("t.tsv", LISTS_IN_TABS.encode("utf-16")),
        ("t.json", json.dumps(ITEMS, indent=2).encode()),
    ],
)
def test_a_task_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (task,), (clean,) = load_tasks([str(tmp_path / name)]), load_tasks([str(write_rows(tmp_path / "t.jsonl", ITEMS))])
    assert task == clean and task.questions[1].requests[0] == ("Snow is", " white")


@pytest.mark.parametrize(
    "fault",
    [{"label": 3}, {"label": -1}, {"label": True}, {"label": 0.5}, {"label": None}, {"context": 7}]
    + [{"choices": choices} for choices in (["one"], ["a", "a"], ["a", " "], ["a", None], "['a' 'b']", "[a, b]")],
)
def test_a_faulty_row_is_named_by_its_line(tmp_path, cli, fault):
    path = write_rows(tmp_path / "t.jsonl", [ITEMS[0], ITEMS[1] | fault])
    path.write_text(path.read_text().replace("\n", "\n\n", 1))
    status, _, error = cli("eval", "any-model", "--task", path, "--out", tmp_path / "out")
    assert status == 1 and "t.jsonl, line 3: " in error


def test_a_faulty_csv_row_is_named_by_its_line_after_a_cell_of_two_lines(tmp_path):
    (tmp_path / "t.csv").write_text('context,choices,label\n"one\ntwo",a|b,0\nthree,a|b,2\n')
    with pytest.raises(GroundingError, match="line 4: the label"):
        load_tasks([str(tmp_path / "t.csv")])


def test_acc_norm_divides_by_characters_and_not_bytes():
    choices = ("éé", "abc")
    task = Task("t", [Question("0", "0", choices, continuations("x", choices), label=1)])
    _, summary = grade(task, Fixed(lambda _, choice: -4 if "é" in choice else -5))
    assert (summary["acc"], summary["acc_norm"]) == (0, 1)


@pytest.mark.parametrize(("label", "share"), [(0, 0.5), (1, 0.5), (2, False)])
def test_a_tie_counts_as_chance_among_the_tied_choices(label, share):
    choices = ("a", "b", "c")
    task = Task("t", [Question("0", "0", choices, continuations("x", choices), label)])
    (row,), summary = grade(task, Fixed(lambda _, choice: -2 if choice == " c" else -1))
    assert row["correct"] == row["correct_norm"] == summary["acc"] == share and type(row["correct"]) is type(share)
    assert (row["prediction"], row["label"]) == (0, label)


def test_a_limit_draws_from_the_whole_task_and_is_recorded():
    whole, drawn, first = load_tasks(["world_color", "world_color:20", "world_color:first20"])
    assert load_tasks(["world_color"], limit=20)[0].digest == drawn.digest != first.digest
    assert first.items == whole.items[:20]
    (released,) = load_tasks(["world_color"], limit=20, limit_takes_first=True)
    assert (released.name, released.digest) == ("world_color", first.digest)
    assert grade(drawn, Fixed(lambda *_: 0))[1]["whole_items"] == len(whole.items)
    assert "whole_items" not in grade(whole, Fixed(lambda *_: 0))[1]


def test_examples_are_seeded_and_never_from_the_items_cluster(tmp_path):
    rows = [{"context": f"q{n}:", "choices": ["no", "yes"], "label": 1, "cluster": n // 2} for n in range(40)]
    path = f"{write_rows(tmp_path / 't.jsonl', rows)}?labels=0"
    task, wrong = load_tasks([path, f"{path}:random_labels"], shots=5)
    for number, (question, control) in enumerate(zip(task.questions, wrong.questions, strict=True)):
        *examples, own = question.requests[0][0].split("\n\n")
        assert (
            own == f"q{number}:" and len(set(examples)) == 5 and all(example.endswith(": yes") for example in examples)
        )
        assert number // 2 not in [int(example[1:].partition(":")[0]) // 2 for example in examples]
        assert control.requests[0][0].replace(" no", " yes") == question.requests[0][0]
    assert 70 < sum(question.requests[0][0].count(" no") for question in wrong.questions) < 130
    assert load_tasks([f"{path}:first3"], shots=5)[0].questions == task.questions[:3]
    assert load_tasks([path], shots=5, seed=1)[0].digest != task.digest
    assert load_tasks([f"{path}:answers_only"])[0].questions[0].requests == (("", " no"), ("", " yes"))
    with pytest.raises(grounding.UsageError, match="too few"):
        load_tasks([path], shots=39)


def test_eval_adds_tasks_to_a_folder_and_refuses_to_replace_any(lm, tmp_path, cli):
    first, second = (write_rows(tmp_path / f"{name}.jsonl", ITEMS) for name in ("first", "second"))
    out = ["--out", tmp_path / "out"]
    status, result, _ = cli("eval", lm, "--task", first, "world_size", *out, "--json")
    assert status == 0 and list(result["tasks"]) == ["first", "world_size"] and result["scoring"]["adds_start_token"]
    assert cli("eval", lm, "--task", second, "--task", first, *out)[0] == 0
    rows = read_rows(tmp_path / "out/scores.jsonl")
    assert Counter(row["task"] for row in rows) == {"first": 2, "second": 2, "world_size": 720}
    assert result["tasks"]["first"]["acc"] == np.mean([np.argmax(row["logprobs"]) == row["label"] for row in rows[:2]])
    assert "other items" in cli("eval", lm, "--task", first, "--limit", 1, *out)[2]
    assert "another model" in cli("eval", tiny_model(tmp_path / "other", "llama"), "--task", first, *out)[2]
    assert read_rows(tmp_path / "out/scores.jsonl") == rows


def test_ask_shows_each_arm(study, cli):
    question = read_rows(study / "questions.jsonl")[0]["text"]
    _, result, _ = cli("ask", study, "--question", question, "--choice", "red", "green", "blue", "yellow", "--json")
    stored = [np.exp(read_rows(study / "runs/text" / seed / "scores.jsonl")[0]["logprobs"]) for seed in "01"]
    assert len(result["probabilities"]) == 3
    expected = np.mean([each / each.sum() for each in stored], axis=0)
    assert result["probabilities"][f"{study.name}/text"] == pytest.approx(expected, abs=1e-4)


def test_an_exported_run_scores_the_same_in_the_harness(study, tmp_path):
    from lm_eval.api.instance import Instance

    grounding.export(study / "runs/grounded/0", tmp_path / "lm")
    assert str(study) not in (tmp_path / "lm/README.md").read_text()
    (task,) = load_tasks(["world_color"], world=planted_world(grounding.load_config(study / "config.yaml")))
    asked = [Instance("loglikelihood", {}, request, 0) for question in task.questions for request in question.requests]
    theirs = [logprob for logprob, _ in Harness(str(tmp_path / "lm")).lm.loglikelihood(asked)]
    rows = [row for row in read_rows(study / "runs/grounded/0/scores.jsonl") if row["task"] == "world_color"]
    assert [logprob for row in rows for logprob in row["logprobs"]] == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("name", SHARED_TASKS)
def test_shared_tasks_match_the_harness(shared_data, tmp_path, name):
    model = str(tiny_model(tmp_path / "lm", adds_start=False, max_position_embeddings=1024))
    limit, harness = 1 if name == "wikitext2" else 32, Harness(model)
    theirs = harness.score(name, harness.load(name, limit), 8)
    (ours,) = grounding.evaluate(model, f"{name}:first{limit}", out=tmp_path / "out", device="cpu")["tasks"].values()
    for row in read_rows(tmp_path / "out/scores.jsonl"):
        assert row["logprobs"] == pytest.approx(theirs["logprobs"][row["item"]], abs=1e-3, rel=1e-6)
    assert {key: ours[key] for key in theirs["metrics"]} == pytest.approx(theirs["metrics"], rel=1e-4)


def test_every_built_in_task_runs(shared_data, lm, tmp_path, cli):
    status, printed, _ = cli(
        "eval", lm, "--task", "all", "ratings", "piqa:answers_only", "--limit", 3, "--out", tmp_path
    )
    assert status == 0 and all(name in printed for name in catalog()["tasks"].keys() - {"memory_colors_cloze"})
    assert cli("eval", lm, "--task", "memory_colors_cloze", "--limit", 1, "--out", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("name", "word", "score"),
    [("vicomte_shape", "round", 0.736), ("hans_like", "True", 0.511), ("relative_size", "larger", 0.5)],
)
def test_a_constant_model_is_no_better_than_the_printed_baseline(shared_data, name, word, score):
    _, summary = grade(load_tasks([name])[0], Fixed(lambda _, choice: choice == f" {word}"))
    assert summary["acc"] <= summary["constant"] == pytest.approx(score, abs=0.001)


@pytest.mark.parametrize("name", ["copa", "arct"])
def test_a_model_that_reads_only_the_answers_fails_the_pairs(shared_data, name):
    (task,) = load_tasks([f"{name}:answers_only"])
    _, summary = grade(task, Fixed(lambda _, choice: -sum(choice.encode())))
    assert summary["acc"] < 0.01 and summary["acc_single"] == pytest.approx(0.5, abs=0.01)


def test_the_prior_correction_finds_knowledge_under_a_bias(shared_data):
    def biased(context, choice):
        return 5 * (choice == " white") + (choice == " yellow" and "sunflower" in context)

    _, summary = grade(load_tasks(["memory_colors:first1"])[0], Fixed(biased))
    assert (summary["acc"], summary["acc_prior"]) == (0, 1)


def test_comparisons_have_the_right_direction(shared_data):
    facts = {
        "vec_mass": "Compared with the red lego brick, the hammer is heavier",
        "vec_temperature": "Compared with the freezer, the dry ice is colder",
        "vec_hardness": "Compared with the candle wax, the tin is harder",
        "spatial_size": "Compared with the bird, the ant is smaller",
        "spatial_height": "Compared with the ant, the bird is taller",
        "spatial_position": "A man drives the car. The car is around the man",
        "relative_size": "Compared with the apple, the aeroplane is larger",
        "vicomte_size": "Compared with the fireplace, the town is larger",
    }
    for task in load_tasks(facts):
        assert facts[task.name] in {"".join(question.requests[question.label]) for question in task.questions}


def test_coda_correlates_with_the_human_distribution_as_scipy_does(shared_data):
    (task,) = load_tasks(["coda"], limit=20)
    rows, summary = grade(
        task, Fixed(lambda context, choice: -((len(context) * sum(choice.encode())) % 7) - len(choice))
    )
    expected = [
        spearmanr(row["logprobs"], question.ratings)[0] for row, question in zip(rows, task.questions, strict=True)
    ]
    assert summary["spearman"] == pytest.approx(np.mean(expected))
    assert all(sum(question.ratings) == pytest.approx(1) for question in task.questions)


def test_piqa_is_tuned_on_its_training_split(shared_data, lm, tmp_path, monkeypatch):
    from grounding_eval.readouts import tuning

    monkeypatch.setattr(tuning, "_schedule", lambda train: (3, 0.05))
    result = grounding.evaluate(lm, ["piqa:8", "piqa:tuned:8"], out=tmp_path)["tasks"]["piqa:tuned:8"]
    assert (result["items"], result["folds"]) == (8, 1) and 4000 < result["train_questions"] <= 4028
    rows = read_rows(tmp_path / "scores.jsonl")
    for plain, tuned in zip(rows[:8], rows[8:], strict=True):
        assert plain["item"] == tuned["item"] and tuned["logprobs"] != pytest.approx(plain["logprobs"], abs=1e-2)
