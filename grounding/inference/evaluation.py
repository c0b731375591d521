"""Using a finished model, ours or a public one, on text alone: `evaluate` and `ask`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grounding.config.schema import READOUTS
from grounding.data.sources import planted_world
from grounding.inference.opening import ModelInMemory, OpenModel, isolated_from_caller
from grounding.run_folder import is_ours, planned_runs, read_run_config, run_path, sole_writer
from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import NotARecord, StrPath, as_strings, write_jsonl
from grounding_datasets.common.logs import log
from grounding_datasets.tables import read_rows
from grounding_eval.grading import Row, grade_all
from grounding_eval.questions import Task, continuations
from grounding_eval.scores import QUESTIONS, ROWS, SUMMARY, column_of, question_texts, read_summary, write_scores
from grounding_eval.statistics import score_interval
from grounding_eval.tasks import load_tasks

__all__ = ["OpenModel", "ask", "evaluate", "score_tasks"]


def score_tasks(
    model: OpenModel, tasks: Sequence[Task], seed: int = 0, readouts: Sequence[str] = ()
) -> Iterator[tuple[Task, list[Row], dict[str, Any]]]:
    """Grade a model on tasks. Yields each with its rows and its summary. `seed` seeds the trained readouts."""
    model.scorer.expect(tasks)
    for task, rows, summary in grade_all(tasks, model.scorer, seed):
        measures = [name for name in summary if name.startswith("acc")]
        intervals = {
            name: list(found)
            for name in measures
            if (found := score_interval(rows, column_of(name), bool(task.readout)))
        }
        summary["intervals"] = intervals | summary.get("intervals", {})
        if "acc" in intervals:
            summary |= {"low": intervals["acc"][0], "high": intervals["acc"][1]}
        if task.readout == "tuned":
            summary["tuning_seed"] = seed
        yield task, rows, summary | model.read_out(task, readouts)


def evaluate(
    model: StrPath | ModelInMemory,
    tasks: Sequence[StrPath] | StrPath,
    *,
    out: StrPath,
    limit: int | None = None,
    shots: int = 0,
    seed: int = 0,
    device: str = "auto",
    plain: bool = False,
    readouts: Sequence[str] = (),
) -> dict[str, Any]:
    """Score a model on text-only tasks. Tasks that `out` already holds for this model are kept and not redone.

    `model` is a folder, a hub id, or `(model, tokenizer)`. A model in memory is copied, and so left as it was.
    """
    opened, folder = OpenModel(model, device, plain), Path(out)
    loaded = load_tasks(as_strings(tasks), limit, shots, seed, planted_world(opened.config) if opened.config else None)
    for name in readouts:
        if name not in READOUTS:
            raise UsageError(f"There is no readout '{name}'. {suggestion(name, READOUTS)}")
        if not opened.config or not opened.config.readouts([name]):
            raise UsageError(f"The {name} readout needs a run trained with {' and '.join(sorted(READOUTS[name][0]))}.")
    _refuse_foreign_files(folder)
    with isolated_from_caller():
        opened.scorer.require_possible(loaded)
        with sole_writer(folder):
            summary = _add_scores(folder, opened, loaded, seed, readouts)
    return summary | {"tasks": {task.name: summary["tasks"][task.name] for task in loaded}}


def _refuse_foreign_files(folder: Path) -> None:
    """`evaluate` replaces three files, and only where it wrote them."""
    if is_ours(folder):
        raise GroundingError(f"{folder} is a run or a study, whose scores must stay as they are. Choose another --out.")
    if folder.is_file():
        raise GroundingError(f"{folder} is a file, and scores need a folder. Choose another --out.")
    foreign = [name for name in (SUMMARY, ROWS, QUESTIONS) if _has_content(folder / name)]
    try:
        if "weights" in read_summary(folder):
            texts = read_rows(folder / QUESTIONS, bool, "") if QUESTIONS in foreign else []
            foreign = (
                [] if all({"task", "item", "text", "answer"} <= row.cells.keys() for row in texts) else [QUESTIONS]
            )
    except NotARecord:
        foreign = [SUMMARY]
    if foreign:
        raise GroundingError(
            f"{folder / foreign[0]} is damaged or was not written by `grounding eval`, which would replace it. "
            "Choose another --out."
        )


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _add_scores(
    folder: Path, model: OpenModel, tasks: list[Task], seed: int, readouts: Sequence[str]
) -> dict[str, Any]:
    """Score the tasks that the folder lacks, and save after each. Returns the folder's summary."""
    summary: dict[str, Any] = {**model.describe(), "tasks": {}}
    if stored := read_summary(folder):
        _require_same_scoring(folder, stored, summary, tasks, seed)
        summary |= {key: stored[key] for key in ("tasks", "scoring")}
    done = summary["tasks"]
    rows, texts = (_stored_rows(folder / name, done) for name in (ROWS, QUESTIONS))
    if not stored:
        write_scores(folder, [], summary)
    for task in tasks:
        if task.name in done:
            missing = [name for name in readouts if f"acc_{name}" not in done[task.name]]
            if more := model.read_out(task, missing):
                done[task.name] |= more
                write_scores(folder, rows, summary)
    for task, new_rows, result in score_tasks(model, [task for task in tasks if task.name not in done], seed, readouts):
        log.info("Scored %s", task.name)
        scoring = model.describe()["scoring"]  # Another device or path may have scored the folder's first tasks.
        done[task.name] = result if scoring == summary["scoring"] else result | {"scoring": scoring}
        rows += new_rows
        texts += question_texts([task])
        write_jsonl(folder / QUESTIONS, texts)
        write_scores(folder, rows, summary)
    return summary


def _require_same_scoring(
    folder: Path, stored: dict[str, Any], wanted: dict[str, Any], tasks: list[Task], seed: int
) -> None:
    """Stored scores stand in for new ones only if they were made as these would be."""

    def refuse(what: str) -> GroundingError:
        return GroundingError(f"{folder} holds {what}. Choose another --out.")

    if stored.get("weights") != wanted["weights"]:
        raise refuse("the scores of another model")
    was_plain = stored["scoring"]["path"] == "plain"
    if was_plain != (wanted["scoring"]["path"] == "plain"):
        raise refuse(f"scores made {'with' if was_plain else 'without'} --plain, and these would not be")
    for task in tasks:
        if done := stored["tasks"].get(task.name):
            if done["digest"] != task.digest:
                raise refuse(f"{task.name} with other items or shots")
            if done.get("tuning_seed", seed) != seed:
                raise refuse(f"{task.name} under the seed {done['tuning_seed']}")


def _stored_rows(path: Path, tasks: dict[str, Any]) -> list[Row]:
    """The rows of these tasks. Any others are from a write that was cut short."""
    if not tasks or (path.name == QUESTIONS and not _has_content(path)):
        return []
    return [row.cells for row in read_rows(path, bool, "") if row.cells.get("task") in tasks]


def ask(
    models: Sequence[StrPath] | StrPath, question: str, choices: Sequence[str], *, device: str = "auto"
) -> dict[str, Any]:
    """Each model's probabilities among the choices. A study stands for its arms, each averaged over its seeds."""
    if len(set(choices)) < max(2, len(choices)) or not all(choice.strip() for choice in choices):
        raise UsageError("Give at least two choices, all different and none empty.")
    columns: dict[str, list[Path | str]] = {}
    for model in as_strings(models):
        study = Path(model)
        if is_ours(study) and (study / "runs").is_dir():
            for arm, seed in planned_runs(read_run_config(study)):
                columns.setdefault(f"{study.absolute().name}/{arm}", []).append(run_path(study, arm, seed))
        else:
            columns[model] = [model]

    def probabilities(model: Path | str) -> np.ndarray:
        with isolated_from_caller():
            scores = OpenModel(model, device).scorer.score(continuations(question.strip(), choices))
        logprobs = np.array([score.logprob for score in scores])
        return np.exp(logprobs - np.logaddexp.reduce(logprobs))

    answers = {
        name: np.mean([probabilities(model) for model in group], axis=0).tolist() for name, group in columns.items()
    }
    return {"question": question, "choices": list(choices), "probabilities": answers}
