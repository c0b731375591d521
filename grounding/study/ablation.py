"""`ablate`: where in the text tower does a study's gain live?"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from grounding.analysis.study import finished_runs
from grounding.analysis.verdicts import Evidence
from grounding.config.schema import Config
from grounding.data.preparation import study_tasks
from grounding.inference.evaluation import OpenModel
from grounding.reporting.figures import draw_ablation
from grounding.reporting.text_formats import csv_text
from grounding.run_folder import POINTS, read_run_config
from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import StrPath, as_strings, atomic, require_unused, write_json, write_text
from grounding_datasets.common.progress import bar
from grounding_datasets.nouns import plural
from grounding_encoders import switching
from grounding_encoders.layers import blocks_of
from grounding_encoders.tokenization import encode_plain
from grounding_eval.grading import grade_all
from grounding_eval.questions import Task
from grounding_eval.scores import Scores, column_of, read_scores
from grounding_eval.scoring.base import BaseScorer

ABLATION_FORMAT = 1
PARTS = ("embeddings", "layers", "heads")
INTACT = "none"


def ablate(
    study: StrPath,
    *,
    out: StrPath,
    parts: Sequence[str] | str = (),
    task: str | None = None,
    arm: str | None = None,
    control: str | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Score an arm again with one part changed at a time, under every seed. By default: the arm that the study's
    answer is about, its first control, the primary task and all parts."""
    folder, config, parts = Path(study), read_run_config(Path(study)), as_strings(parts or PARTS)
    if config.sweep:
        raise GroundingError(f"{folder} is a sweep. Name one of its studies, under {folder / POINTS}.")
    runs = finished_runs(folder, config).folders
    arm = _one_of(config.arms, arm or config.main_arm, "arm")
    others = [name for name in config.arms if name != arm]
    control = _one_of(others, control or [*config.arms[arm].controls, *others][0], "control")
    for part in parts:
        _one_of(PARTS, part, "part")
    require_unused(Path(out))
    stored = {name: [read_scores(run) for run in runs[name]] for name in (arm, control)}
    asked = _stored_task(config, stored[arm][0], task)
    intact, controls = ([run.only([asked.name]) for run in arm_runs] for arm_runs in stored.values())
    metric = (
        config.verdict.metric if intact[0].values(asked.name, column_of(config.verdict.metric)) is not None else "acc"
    )
    if metric != "acc_prior":  # No other measure needs the prior, which takes as long again.
        asked = replace(asked, questions=[replace(question, neutral=()) for question in asked.questions])

    ablated = defaultdict(list, {INTACT: intact})
    for number, run in enumerate(intact):
        scorer = OpenModel(run.folder, device).scorer
        lender = OpenModel(controls[number % len(controls)].folder, device)  # An untrained arm has one run.
        for name, switch in bar(f"Ablating {run.folder}", list(_ablations(parts, scorer, lender, asked))):
            with switch():
                ablated[name].append(_rescored(run, asked, scorer, column_of(metric)))
    result = {
        "format": ABLATION_FORMAT,
        "arm": arm,
        "control": control,
        **_compare(ablated, control, controls, config, asked),
    }
    with atomic(Path(out).resolve()) as scratch:
        write_json(scratch / "ablation.json", result)
        write_text(scratch / "ablation.csv", csv_text(result["ablations"]))
        draw_ablation(result, scratch)
    return result | {"figure": str(Path(out) / "ablation.svg")}


def _one_of(known: Any, name: str, what: str) -> str:
    if name not in known:
        raise UsageError(f"There is no {what} '{name}' to ablate with. {suggestion(name, known)}")
    return name


def _stored_task(config: Config, run: Scores, name: str | None) -> Task:
    name = _one_of(run.tasks, name or config.verdict.primary or next(iter(run.tasks)), "task")
    if run.values(name, "correct") is None:
        raise UsageError(f"{name} has no right answers, so it has no gain in accuracy. Choose another --task.")
    tasks = study_tasks(config)
    task = next((task for task in tasks if task.name == name), None)
    if task is None or task.digest != run.summary["tasks"][name]["digest"]:
        raise GroundingError(f"The task {name} has changed since {run.folder} was scored. Restore its file.")
    return task


def _ablations(
    parts: Sequence[str], scorer: BaseScorer, lender: OpenModel, task: Task
) -> Iterator[tuple[str, Callable[[], switching.Switch]]]:
    lm = scorer.lm
    if "embeddings" in parts:
        pair = lm, lender.scorer.lm
        if tokens := _object_tokens(task, scorer.tokenizer):
            yield "control's embeddings of the objects", partial(switching.with_input_embeddings, *pair, tokens)
        yield "control's input embeddings", partial(switching.with_input_embeddings, *pair)
        yield "control's output embeddings", partial(switching.with_output_embeddings, *pair)
    for layer in range(len(blocks_of(lm))):
        if "layers" in parts:
            yield f"layer {layer} off", partial(switching.without_layer, lm, layer)
        for head in range(switching.head_count(lm) if "heads" in parts else 0):
            yield f"layer {layer}, head {head} off", partial(switching.without_head, lm, layer, head)


def _object_tokens(task: Task, tokenizer: Any) -> list[int]:
    names = {name for question in task.questions for name in question.objects}
    spellings = [f" {form}" for name in names for form in (name, plural(name))]
    return sorted({token for tokens in encode_plain(tokenizer, spellings) for token in tokens}) if names else []


def _rescored(run: Scores, task: Task, scorer: BaseScorer, column: str) -> Scores:
    """The stored rows, which know their subsets, with new answers in `column`."""
    ((_, graded, _),) = grade_all([task], scorer, run.summary.get("seed") or 0)
    correct = {(row["item"], row["prompt"]): float(row[column]) for row in graded}
    rows = run.tasks[task.name]
    answers = [correct[key] for key in zip(rows["item"].to_pylist(), rows["prompt"].to_pylist(), strict=True)]
    return replace(run, tasks={task.name: rows.drop_columns(column).append_column(column, pa.array(answers))})


def _compare(
    ablated: dict[str, list[Scores]], control: str, controls: list[Scores], config: Config, task: Task
) -> dict[str, Any]:
    settings = config.verdict.model_copy(update={"primary": task.name})
    fixed = [] if config.arms[control].trained else ["control"]
    evidence = Evidence(ablated | {"control": controls}, settings, fixed)
    found = evidence.analyze({name: ["control", INTACT] for name in ablated})
    contrasts: dict[Any, Any] = {(row["arm"], row["control"], row["subset"]): row for row in found["contrasts"]}
    scores = {(row["arm"], row["subset"]): row for row in found["scores"]}

    def row(name: str, subset: str) -> dict[str, Any]:
        ours, theirs = (np.array(scores[each, subset]["by_seed"]) for each in (name, "control"))
        gain, change = (
            {key: contrasts[name, each, subset][key] for key in ("delta", "low", "high")}
            for each in ("control", INTACT)
        )
        change = {"delta": 0.0, "low": 0.0, "high": 0.0} if name == INTACT else change
        figures = {"mean": scores[name, subset]["mean"], "gain": gain, "change": change}
        return {"ablation": name, "subset": subset, **figures, "gain_by_seed": (ours - theirs).tolist()}

    notes = ["The intervals are not corrected for the number of ablations.", *found["notes"]]
    if not config.model.text.name:
        notes.append("A new tower's heads differ from seed to seed, so read a head's row by its seeds.")
    return {
        "task": task.name,
        "metric": found["scores"][0]["metric"],
        "subset": config.verdict.subset if (INTACT, config.verdict.subset) in scores else "all",
        "notes": notes,
        "ablations": [row(name, subset) for name, subset in scores if name != "control"],
    }
