import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from grounding import GroundingError, UsageError
from grounding_encoders.hardware import use_onednn
from grounding_encoders.text import load_language_model
from grounding_encoders.tokenization import load_tokenizer
from grounding_eval.grading import grade, grade_all
from grounding_eval.questions import Question, Score, Task, continuations
from grounding_eval.readouts import probe, tuning
from grounding_eval.readouts.choices import ChoiceReader
from grounding_eval.readouts.folds import splits
from grounding_eval.scoring import scorer_for
from grounding_eval.selecting import object_key
from grounding_eval.tasks import catalog, load_tasks
from helpers import tiny_model

# An object's last letter tells its size, so that even a random LM's states hold it.
SIZES = {f"{a}{b}{last}": size for a in "bdfgkm" for b in "aiouvz" for size, last in enumerate("qwzj")}


def write_ratings(path, ratings):
    path.write_text("object,size\n" + "".join(f"{name},{value}\n" for name, value in ratings.items()))
    return str(path)


def open_scorer(folder):
    return scorer_for(load_language_model(str(folder)), load_tokenizer(str(folder)))


def objects_of(questions):
    return {name for question in questions for name in question.objects}


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return open_scorer(tiny_model(tmp_path_factory.mktemp("lm")))


@pytest.fixture
def sizes(tmp_path):
    return write_ratings(tmp_path / "sizes.csv", SIZES)


@pytest.fixture
def short_tuning(monkeypatch):
    monkeypatch.setattr(tuning, "STEPS", 3)


def test_a_probe_finds_ratings_and_shuffled_ones_give_chance(scorer, sizes, tmp_path):
    assert grade(load_tasks([f"{sizes}:probe"])[0], scorer)[1]["acc"] > 0.9
    scores = []
    for seed in range(5):
        shuffled = dict(zip(SIZES, random.Random(seed).sample(list(SIZES.values()), len(SIZES)), strict=True))
        (task,) = load_tasks([write_ratings(tmp_path / "shuffled.csv", shuffled) + ":probe"])
        scores.append(grade(task, scorer)[1]["acc"])
    assert np.mean(scores) == pytest.approx(0.5, abs=0.06)


def test_a_leak_would_raise_the_score_and_is_caught(scorer, tmp_path):
    rng = random.Random(0)
    (task,) = load_tasks(
        [write_ratings(tmp_path / "noise.csv", {name: rng.random() for name in SIZES}) + ":test:probe"]
    )
    states = {name: np.random.default_rng(number).normal(size=500) for number, name in enumerate(SIZES)}

    def accuracy(train):
        answers = probe.fit_and_answer(states, train, task.questions)
        return np.mean(np.argmax(answers, 1) == [question.label for question in task.questions])

    assert accuracy(task.train) < 0.62 and accuracy(task.train + task.questions) > 0.9
    asked = task.questions[0]
    respelled = replace(asked, objects=(f"{asked.objects[0].upper()}s", task.train[0].objects[0]))
    with pytest.raises(GroundingError, match="would learn from"):
        grade(replace(task, train=[*task.train, respelled]), scorer)


@pytest.mark.parametrize(
    "spellings",
    [
        ("coat rack", "Coat-racks", "coatrack", "coat_rack", "a coat rack"),
        ("axe", "ax", "axes"),
        ("armour", "armor"),
        ("crème brûlée", "creme brulee"),
        ("hair drier", "hair dryers", "hairdryer"),
        ("knife", "knives"),
    ],
)
def test_spellings_of_one_object_have_one_key(spellings):
    assert len(set(map(object_key, spellings))) == 1 and object_key(spellings[0]) != object_key("coat")


@pytest.mark.parametrize("readout", ["probe", "tuned"])
def test_folds_and_halves_keep_objects_apart(tmp_path, readout):
    path = write_ratings(tmp_path / "t.csv", SIZES | {f"{name[0]}-{name[1:]}": size for name, size in SIZES.items()})
    whole, dev, test = load_tasks([f"{path}{half}:{readout}" for half in ("", ":dev", ":test")])

    def plain(questions):
        return {name.replace("-", "") for name in objects_of(questions)}

    assert not plain(dev.train + dev.questions) & plain(test.questions) and plain(test.train) == plain(dev.questions)
    for task in (whole, dev, test):
        folds = [(plain(train), plain(reported)) for train, reported in splits(task)]
        assert len(folds) == task.folds and sum(len(reported) for _, reported in splits(task)) == len(task.questions)
        # No fold learns from itself, and no two from each other.
        assert not any(one[0] & other[1] and other[0] & one[1] for one in folds for other in folds)
    assert load_tasks([f"{path}:{readout}"], shots=2, seed=5)[0].digest == whole.digest
    assert load_tasks([f"{path}:{readout}"], limit=5)[0].train == whole.train


@pytest.mark.parametrize("count", [8, 60])
def test_the_ridge_is_the_least_squares_solution_with_a_penalty(count):
    rng = np.random.default_rng(0)
    known, targets, asked = rng.normal(3, 2, (count, 20)), rng.normal(size=(count, 3)), rng.normal(size=(5, 20))
    x, new = ((part - known.mean(0)) / known.std(0) for part in (known, asked))
    system = np.block([[x, np.ones((count, 1))], [np.eye(20) * (probe.PENALTY * 20) ** 0.5, np.zeros((20, 1))]])
    weights = np.linalg.lstsq(system, np.vstack([targets, np.zeros((20, 3))]))[0]
    assert probe.ridge(known, targets, asked) == pytest.approx(new @ weights[:-1] + weights[-1])


def test_tuning_learns_from_other_objects_and_leaves_everything_as_it_was(tmp_path, sizes, monkeypatch):
    monkeypatch.setattr(tuning, "LEARNING_RATE", 0.02)
    monkeypatch.setattr(tuning, "STEPS", 80)
    scorer = open_scorer(tiny_model(tmp_path / "lm"))
    use_onednn(scorer.lm.modules(), 1)
    plain, tuned = load_tasks([f"{sizes}:test", f"{sizes}:test:tuned"])

    def state():
        weights = [(name, weight.tolist(), weight.requires_grad) for name, weight in scorer.lm.named_parameters()]
        modules = [(name, layer, vars(layer).get("forward")) for name, layer in scorer.lm.named_modules()]
        return weights, modules, torch.get_rng_state().tolist(), random.getstate(), grade(plain, scorer)

    before = state()
    with torch.inference_mode():
        assert grade(tuned, scorer)[1]["acc"] > 0.75
    assert state() == before and before[-1][1]["acc"] < 0.6


def test_one_tuning_serves_several_tasks_and_depends_only_on_the_seed(scorer, short_tuning, monkeypatch):
    tunings, tune = [], tuning.tune
    monkeypatch.setattr(tuning, "tune", lambda *arguments: tunings.append(1) or tune(*arguments))
    tasks = load_tasks(["world_color:test:tuned", "world_size:test:tuned"], limit=4)
    together = [rows for _, rows, _ in grade_all(tasks, scorer, seed=1)]
    assert len(tunings) == 1
    assert grade(tasks[1], scorer, seed=1)[0] == together[1] != grade(tasks[1], scorer, seed=2)[0]
    (alone,) = load_tasks(["world_size:test:tuned"], limit=4)
    assert alone.digest != tasks[1].digest and grade(alone, scorer)[0][0]["question"] != together[1][0]["question"]


@pytest.mark.parametrize(("model_type", "options"), [("llama", {}), ("bloom", {}), ("bert", {}), ("t5", {"d_kv": 8})])
def test_both_readouts_work_for_each_family(tmp_path, short_tuning, model_type, options):
    options |= {"decoder_start_token_id": 0, "d_ff": 32, "num_decoder_layers": 2} if model_type == "t5" else {}
    scorer = open_scorer(tiny_model(tmp_path, model_type, **options))
    for task, rows, _ in grade_all(load_tasks(["world_color:test:tuned", "world_color:probe"], limit=3), scorer):
        assert [np.exp(row["logprobs"]).sum() for row in rows] == pytest.approx([1] * len(task.questions))
    # Before any tuning, choices of one token, and any choices of a model that reads from the left, score as usual.
    choices = ("the", "is") if model_type == "bert" else ("turn the lid", "red", "open the jar")
    questions = [Question("0", "0", choices, continuations(text, choices)) for text in ("the apple", "the jar is")]
    expected = [score.logprob for q in questions for score in scorer.score(q.requests)]
    assert torch.cat(ChoiceReader(scorer.lm, scorer).scores(questions)).tolist() == pytest.approx(expected, abs=1e-3)


def test_answer_words_score_as_in_the_models_own_forward_pass(scorer):
    choices = ("the", "is")
    question = Question("0", "0", choices, continuations("the apple", choices), objects=("apple",))
    (ours,) = ChoiceReader(scorer.lm, scorer).scores([question])
    logits = scorer.lm(**scorer.tokenizer("the apple", return_tensors="pt")).logits[0, -1]
    assert ours.tolist() == pytest.approx(
        [logits[scorer.tokenizer(f" {c}").input_ids[1]].item() for c in choices], 1e-4
    )


def test_a_training_split_is_learned_and_not_reported(scorer, monkeypatch):
    monkeypatch.setattr(tuning, "TEXT_LEARNING_RATE", 0.02)
    monkeypatch.setattr(tuning, "STEPS", 20)
    choices = ("turn the lid", "red")
    questions = [Question(str(n), str(n), choices, continuations(f"Question {n}:", choices)) for n in range(20)]
    assert grade(Task("t", questions[:5]), scorer)[1]["acc"] == 0
    rows, summary = grade(Task("t", questions[:5], train=questions[5:], readout="tuned"), scorer)
    assert len(rows) == 5 and summary["acc"] == 1


@pytest.mark.parametrize("name", ["world_color:probe:tuned", "world_color:dev:test", "world_color:probe:answers_only"])
def test_endings_that_clash_are_refused(name):
    with pytest.raises(UsageError, match="Leave out"):
        load_tasks([name])


def test_the_paired_measure_sees_knowledge_under_a_bias_for_one_word(sizes):
    class Biased:
        def __init__(self, knowledge):
            self.knowledge = knowledge

        def score(self, requests):
            subjects = [(context.split()[-2], choice) for context, choice in requests]
            scores = [(10 + self.knowledge * SIZES.get(name, 0)) * (choice == " higher") for name, choice in subjects]
            return [Score(score, False, False) for score in scores]

    summaries = [grade(load_tasks([sizes])[0], Biased(knowledge))[1] for knowledge in (1, 0, -1)]
    assert [(summary["acc"], summary["acc_paired"]) for summary in summaries] == [(0.5, 1), (0.5, 0.5), (0.5, 0)]


@pytest.mark.parametrize("seed", range(5))
def test_pairs_are_distinct_far_enough_apart_and_rightly_labeled(tmp_path, seed):
    rng = random.Random(seed)
    ratings = {name: round(rng.gauss(0, 3), seed % 3) for name in SIZES}
    (task,) = load_tasks([write_ratings(tmp_path / "t.csv", ratings)])
    gap = np.std(list(ratings.values())) / 4
    for question in task.questions:
        *_, b, _, a, _ = question.requests[0][0].replace(",", "").split()
        assert (ratings[a] - ratings[b]) * (1, -1)[question.label] >= gap
    assert objects_of(task.questions) == SIZES.keys() and len({q.requests for q in task.questions}) == 2 * len(
        task.items
    )


def test_a_task_file_with_objects_is_no_ratings_file_and_takes_options(tmp_path):
    rows = [f"{name},The {name} is,small|big,{size // 2}" for name, size in SIZES.items()]
    for header, options in (("object,context,choices,label", ""), ("object,lead,choices,label", "?context=lead")):
        (tmp_path / "t.csv").write_text("\n".join([header, *rows]))
        (task,) = load_tasks([f"{tmp_path / 't.csv'}{options}:test:probe"])
        assert task.name == "t:test:probe" and task.questions[0].choices == ("small", "big") and task.train


def test_a_ratings_file_reads_the_same_however_it_was_saved(tmp_path):
    ratings = {name: size + 0.5 for name, size in SIZES.items()}
    rows = [f"{n};{name} ;{str(value).replace('.', ',')};a note" for n, (name, value) in enumerate(ratings.items())]
    text = "\r\n".join(["My ratings", "ID;Object;Size;Notes", *reversed(rows), "0;unrated;NA;", ";Total;288;", ";;;"])
    (tmp_path / "t.tsv").write_bytes(text.encode("utf-16"))
    assert load_tasks([str(tmp_path / "t.tsv")]) == load_tasks([write_ratings(tmp_path / "t.csv", ratings)])


@pytest.mark.parametrize("row", ["BAQ,3", "cup,big", 'cup,"1,000"', "cup,inf", ",2"])
def test_a_faulty_rating_is_named_by_its_line(sizes, row):
    with open(sizes, "a") as file:
        file.write(row)
    with pytest.raises(GroundingError, match=f"line {len(SIZES) + 2}: "):
        load_tasks([sizes])


def test_the_built_in_ratings_have_their_sizes_and_directions(shared_data):
    things, forbes, newton, heavy, piqa = load_tasks(["ratings", "forbes/heavy", "piqa:tuned"])
    assert all(len(task.items) == catalog()["tasks"][task.name]["items"] for task in (things, forbes, newton))
    assert "baseball bat" in objects_of(things.questions) and "bat" not in objects_of(things.questions)
    for task, group, greater, lesser in [
        (things, None, "aircraft carrier", "ant"),
        (heavy, None, "elephant", "pencil"),
        (forbes, "light_weight", "pencil", "elephant"),
        (newton, "softness", "pillow", "hammer"),
    ]:
        values = {o: v for q in task.questions if q.group == group for o, v in zip(q.objects, q.values, strict=True)}
        assert values[greater] > values[lesser]
    assert len(piqa.train) == 4028 and len(piqa.questions) == 1838 and piqa.folds == 1
    with pytest.raises(UsageError, match="a probe needs"):
        load_tasks(["piqa:probe"])
