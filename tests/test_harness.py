"""Tasks of lm-evaluation-harness, held to the figures that the harness gives alone."""

import json
import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import grounding
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_eval.bootstrap import bootstrap_intervals
from grounding_eval.leaks import LeakAudit
from grounding_eval.tasks import harness, load_tasks
from helpers import SMALL_WORLD, find, read_rows, tiny_model, write_rows

EXAMPLES = Path(__file__).parents[1] / "examples/harness"
WORDS = ["the", "apple", "is", "red", "or", "green", "turn", "lid", "of", "jar", "open"]
GENERATION = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}}
FILTERS = [
    {"name": "letter", "filter": [{"function": "regex", "regex_pattern": "([a-m])"}, {"function": "take_first"}]},
    {"name": "whole", "filter": [{"function": "take_first"}]},
]


def metrics(*names):
    return {"metric_list": [{"metric": name} for name in names]}


CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
KINDS = {
    "choice": CHOICE | metrics("acc", "acc_norm", "acc_mutual_info", "brier_score"),
    "contexts": CHOICE | {"doc_to_text": "label", "doc_to_target": "text", "num_fewshot": 0},
    "last_word": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"} | metrics("perplexity", "acc"),
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0},
    "open": GENERATION | {"doc_to_target": "letters", "filter_list": FILTERS} | metrics("exact_match"),
    "translation": GENERATION | {"doc_to_target": "text"} | metrics("chrf"),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("lm"), adds_start=False)


def task_file(folder, kind, seed=0, **changes):
    rng, items = random.Random(seed), []
    for number in range(24):
        text = " ".join(rng.choices(WORDS, k=9)) + (" [MASK] jar" if number % 5 == 0 else "")
        items.append({"text": text, "choices": rng.sample(WORDS, 3), "label": rng.randrange(3)})
        items[-1]["letters"] = rng.sample("abcdefghijklm", 7)
    write_rows(folder / f"{kind}.jsonl", items)
    config = {"task": kind, "dataset_path": "json", "test_split": "test", "fewshot_split": "test"}
    config |= {"dataset_kwargs": {"data_files": {"test": str(folder / f"{kind}.jsonl")}}, "doc_to_text": "Q: {{text}}"}
    (folder / f"{kind}.yaml").write_text(yaml.safe_dump(config | KINDS[kind] | changes))
    return str(folder / f"{kind}.yaml")


def harness_alone(model, tasks, **options):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    lm, manager = HFLM(str(model), dtype="float32", device="cpu"), TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


@pytest.mark.parametrize("shots", [0, 2])
def test_every_kind_of_task_gives_the_figures_of_the_harness(model, tmp_path, shots):
    files = [task_file(tmp_path, kind) for kind in KINDS]
    theirs = harness_alone(model, files, num_fewshot=shots, limit=20)
    ours = grounding.evaluate(model, [f"{file}:first20" for file in files], out=tmp_path / "out", shots=shots)["tasks"]
    rows = read_rows(tmp_path / "out/scores.jsonl")
    for kind in KINDS:
        figures = {key: value for key, value in theirs["results"][kind].items() if "," in key and "stderr" not in key}
        summary = ours[f"{kind}:first20"]
        assert figures and (summary["items"], summary["whole_items"]) == (20, 24)
        for key, value in figures.items():
            name = key.removesuffix(",none").removesuffix(",letter")
            assert summary[name] == pytest.approx(value, rel=1e-4), (kind, key)
            low, high = summary["intervals"]["acc" if name == "exact_match" else name]
            assert low <= summary[name] <= high
        answers = [row for row in rows if row["task"] == f"{kind}:first20"]
        for row, sample in zip(answers, theirs["samples"][kind][:20], strict=True):
            assert row["correct"] == sample.get("acc", sample.get("exact_match"))
            assert row.get("correct_norm") == sample.get("acc_norm")
            replies = [replies[0] for replies in sample["resps"]]
            if "generated" in row:
                assert row["generated"] == replies
            else:
                assert row["logprobs"] == pytest.approx([np.ravel(reply)[0] for reply in replies], abs=1e-3)
    assert 0 < ours["open:first20"]["acc"] < 1 and ours["translation:first20"]["chrf"] > 0
    table = grounding.table([tmp_path / "out"], out=tmp_path / "table")["scores"]
    shown = find(table, task="translation:first20")
    assert [shown["low"], shown["high"]] == ours["translation:first20"]["intervals"][shown["metric"]]


def test_generation_leaves_an_untied_output_layer_alone(tmp_path):
    from grounding.inference.evaluation import OpenModel, score_tasks

    opened = OpenModel(tiny_model(tmp_path / "lm", "llama", tie_word_embeddings=False))
    lm = opened.scorer.lm
    lm.config.tie_word_embeddings = True  # FLAN-T5's config says so too, though its layers differ.
    list(score_tasks(opened, load_tasks([task_file(tmp_path, "open")], limit=2)))
    assert not lm.get_input_embeddings().weight.equal(lm.get_output_embeddings().weight)


def test_a_task_is_found_by_its_name_in_the_harness(model, tmp_path, monkeypatch):
    import lm_eval.tasks

    definition = Path(lm_eval.tasks.__file__).parent / "glue/rte"
    few = lm_eval.tasks.TaskManager(include_path=definition, include_defaults=False)  # Listing all takes seconds.
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", lambda **options: few)
    data = tmp_path / "nyu-mll/glue"  # `datasets` prefers a folder to the hub's data set of that name.
    data.mkdir(parents=True)
    write_rows(data / "a.jsonl", [{"sentence1": word, "sentence2": "jar", "label": len(word) % 2} for word in WORDS])
    splits = [{"split": split, "path": "a.jsonl"} for split in ("train", "validation")]
    card = yaml.safe_dump({"configs": [{"config_name": "rte", "data_files": splits}]})
    (data / "README.md").write_text(f"---\n{card}---\n")
    monkeypatch.chdir(tmp_path)
    expected = harness_alone(model, ["rte"])["results"]["rte"]["acc,none"]
    assert grounding.evaluate(model, "lm_eval/rte", out="out")["tasks"]["lm_eval/rte"]["acc"] == pytest.approx(expected)
    assert [task.name for task in load_tasks(["lm_eval/glue:3"])] == ["lm_eval/rte:3"]
    with pytest.raises(UsageError, match="Did you mean 'rte'"):
        load_tasks(["lm_eval/rtee"])


def test_a_group_file_stands_for_its_tasks(tmp_path, monkeypatch):
    import lm_eval.tasks

    manager = lm_eval.tasks.TaskManager  # Its own tasks are not needed, and listing them takes seconds.
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", lambda **given: manager(**given | {"include_defaults": False}))
    alone = load_tasks([task_file(tmp_path, kind) for kind in ("choice", "open")])
    (tmp_path / "both.yaml").write_bytes("\ufeffgroup: two\r\ntask: [choice, open]\r\n".encode())
    grouped = load_tasks([str(tmp_path / "both.yaml")])
    assert {task.name: task.digest for task in grouped} == {f"both/{task.name}": task.digest for task in alone}


def test_the_digest_follows_items_prompts_examples_and_marking(tmp_path):
    def digest(shots=0, draw=0, **changes):
        return load_tasks([task_file(tmp_path, "open", **changes)], shots=shots, seed=draw)[0].digest

    changed = [digest(seed=1), digest(description="Answer. "), digest(1), digest(1, 1), digest(filter_list=FILTERS[1:])]
    changed += [digest(doc_to_target="text"), digest(generation_kwargs={"until": ["."]})]
    assert digest() == digest() and len({digest(), *changed}) == 8


def test_the_leak_audit_reads_an_item_without_its_examples(tmp_path):
    tasks = load_tasks([task_file(tmp_path, "choice", fewshot_delimiter="\n")], shots=3)
    audit = LeakAudit(tasks)
    audit.read([read_rows(tmp_path / "choice.jsonl")[7]["text"]])
    assert audit.findings()[0]["overlapping"] == ["7"]


def test_another_process_builds_the_task_again_and_notices_a_change(model, tmp_path):
    from grounding.inference.evaluation import OpenModel
    from grounding_eval.grading import grade

    (task,), scorer = load_tasks([task_file(tmp_path, "choice")], limit=5, shots=1), OpenModel(model).scorer
    sent = pickle.dumps(task)
    assert grade(pickle.loads(sent), scorer) == grade(task, scorer)
    task_file(tmp_path, "choice", description="Choose. ")
    with pytest.raises(GroundingError, match="has changed"):
        grade(pickle.loads(sent), scorer)


def with_function(file):
    """Gives the task a function whose module leaves a mark when it is imported."""
    mark = Path(file).with_name("imported")
    Path(file).with_name("mine.py").write_text(f"open({str(mark)!r}, 'w').close()\nsame = lambda docs: docs\n")
    Path(file).write_text(Path(file).read_text() + "process_docs: !function mine.same\n")
    return mark


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unsafe_code": True}, "unsafe_code"),
        ({"dataset_kwargs": {"trust_remote_code": True}}, "trust_remote_code"),
        (metrics("someone/metric"), "code from the hub"),
    ],
)
def test_a_task_that_would_run_code_is_refused_before_its_functions_load(tmp_path, changes, message):
    mark = with_function(task_file(tmp_path, "open", **changes))
    (tmp_path / "outer.yaml").write_text("include: open.yaml\ntask: outer\n")
    with pytest.raises(UsageError, match=message):
        load_tasks([str(tmp_path / "outer.yaml")])
    assert not mark.exists()


def test_faults_are_named(model, tmp_path, monkeypatch):
    file = task_file(tmp_path, "choice", doc_to_text="{{absent}}")
    with pytest.raises(GroundingError, match=r"choice\.yaml.*absent"):
        load_tasks([file])
    with pytest.raises(UsageError, match="Leave out :tuned"):
        load_tasks([f"{file}:tuned"])
    with pytest.raises(UsageError, match="masked one cannot"):
        grounding.evaluate(tiny_model(tmp_path / "bert", "bert"), task_file(tmp_path, "open"), out=tmp_path / "out")
    lengthy = task_file(tmp_path, "open", generation_kwargs={"until": ["."], "max_gen_toks": 512})
    with pytest.raises(UsageError, match="Lower the task's max_gen_toks"):
        grounding.evaluate(model, lengthy, out=tmp_path / "out")
    monkeypatch.setattr(harness, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install"):
        load_tasks([file])


def test_a_study_judges_a_task_of_the_harness_and_opens_without_it(tmp_path):
    files = [task_file(tmp_path, kind) for kind in ("choice", "translation")]
    mark, study = with_function(files[0]), tmp_path / "study"
    settings = {"seeds": [0, 1], "train.steps": 2, "eval.tasks": files, "eval.limit": 8, "verdict.metric": "acc_norm"}
    settings |= {"verdict.primary": "choice", "verdict.subset": "all"}
    grounding.run_study(out=study, overrides=SMALL_WORLD | settings)
    mark.unlink()
    opening = (
        f"import grounding, sys; study = {str(study)!r}; grounding.report(study); "
        "grounding.table([study], out=study + '-table'); grounding.load(study + '/runs/grounded/0'); "
        "assert 'lm_eval' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", opening], check=True)
    report = json.loads((study / "report.json").read_text())
    assert not mark.exists()
    assert find(report["scores"], task="choice", arm="grounded")["metric"] == "acc_norm"
    assert find(report["verdicts"], task="choice", arm="grounded")
    assert find(report["measures"], task="translation", measure="chrf")["means"]["grounded"] is not None


def test_the_examples_read_the_published_files(shared_data):
    tasks = load_tasks([str(EXAMPLES / f"{name}.yaml") for name in ("rte", "nq_open", "multi30k")])
    assert [len(task.items) for task in tasks] == [277, 3610, 1000]


def test_the_bootstrap_draws_whole_clusters():
    values = np.random.default_rng(0).normal(size=200)
    rows, clusters = np.repeat(values, 4).tolist(), np.repeat(np.arange(200), 4).tolist()
    low, high = bootstrap_intervals(rows, clusters, {"mean": np.mean})["mean"]
    assert high - low == pytest.approx(2 * 1.96 * values.std() / math.sqrt(200), rel=0.1)
    assert bootstrap_intervals(rows[:40], clusters[:40], {"mean": np.mean}) == {}
