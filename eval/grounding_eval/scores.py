"""A folder of scores: `scores.jsonl` has a row for each question, and `scores.json` says how they were made."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import read_versioned, write_json, write_jsonl
from grounding_datasets.tables import read_rows
from grounding_eval.questions import Task

SCORES_FORMAT = 1
ROWS, SUMMARY, QUESTIONS = "scores.jsonl", "scores.json", "questions.jsonl"
REQUIRED = ("task", "item", "cluster", "prompt", "correct")
_TEXT_COLUMNS = ("task", "item", "cluster", "prompt", "partner", "subset", "question")
_COLUMNS = dict.fromkeys(_TEXT_COLUMNS, pa.string())
_COLUMNS |= {"logprob": pa.float64(), "pictured": pa.bool_(), "right_choices": pa.int64()}
_CORRECT = re.compile(r"correct(?:_\w+)?", re.ASCII)
_CORRECT_KEY = re.compile(rb'"(correct(?:_\w+)?)"(\s*:\s*)')


def column_of(metric: str) -> str:
    """The column of the rows that holds a measure: `correct_norm` for `acc_norm`."""
    return "correct" + metric.removeprefix("acc")


def write_scores(folder: Path, rows: Iterable[dict[str, Any]], summary: dict[str, Any]) -> None:
    write_jsonl(folder / ROWS, rows)
    write_json(folder / SUMMARY, {"format": SCORES_FORMAT, **summary})


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty for rows that another program wrote."""
    return read_versioned(folder / SUMMARY, SCORES_FORMAT) if (folder / SUMMARY).exists() else {}


def question_texts(tasks: Iterable[Task]) -> Iterable[dict[str, str]]:
    """Each item's first wording and its answer, for people to read."""
    for task in tasks:
        first = {question.item: question for question in reversed(task.questions)}
        for question in reversed(first.values()) if task.kind not in ("perplexity", "similarity") else []:
            text, answer = question.requests[question.label]
            yield {"task": task.name, "item": question.item, "text": text[-300:], "answer": answer.strip()[:300]}


@dataclass(frozen=True)
class Scores:
    folder: Path
    summary: dict[str, Any]
    tasks: dict[str, pa.Table]  # sorted by item and prompt

    def values(self, task: str, column: str) -> np.ndarray | None:
        """A column of a task's rows, or None unless every row has a value."""
        if column not in self.tasks[task].column_names:
            return None
        values = self.tasks[task][column]
        return None if values.null_count else values.to_numpy().astype(np.float64)

    def only(self, tasks: Iterable[str]) -> "Scores":
        return replace(self, tasks={task: self.tasks[task] for task in tasks})

    def task_summary(self, task: str) -> dict[str, Any]:
        return self.summary.get("tasks", {}).get(task, {})


def read_scores(folder: Path) -> Scores:
    path = folder / ROWS
    if not path.is_file():
        raise GroundingError(f"{folder} holds no {ROWS}. Name a run folder, or one that `grounding eval` wrote.")
    table = _read_quickly(path)
    if table is None:
        table = _read_loosely(path)
    if not len(table):
        raise GroundingError(f"{path} has no rows. Score the model again.")
    tasks = {}
    for name in table["task"].unique().to_pylist():
        rows = table.filter(pc.equal(table["task"], name)).sort_by([("item", "ascending"), ("prompt", "ascending")])
        repeated = pc.and_(*(pc.equal(rows[key][1:], rows[key][:-1]) for key in ("item", "prompt")))
        if pc.any(repeated).as_py():
            item = rows["item"][1:].filter(repeated)[0]
            raise GroundingError(f"{path} has item {item} of {name} twice under one prompt. Keep one run in a folder.")
        if 0 < rows["correct"].null_count < len(rows):
            raise GroundingError(f"{path}: some rows of {name} have no 'correct'. Give each row one.")
        tasks[name] = rows
    return Scores(folder, read_summary(folder), tasks)


def _schema(measures: Iterable[str]) -> pa.Schema:
    return pa.schema(_COLUMNS | dict.fromkeys(["correct", *sorted(measures)], pa.float64()))


def _read_quickly(path: Path) -> pa.Table | None:
    """Parse the rows with Arrow. None if any row needs a closer look."""
    text = path.read_bytes()
    keys = set(_CORRECT_KEY.findall(text))
    # Arrow refuses a column that mixes true and false with the shares of tied choices.
    for name, colon in keys:
        key = b'"' + name + b'"' + colon
        text = text.replace(key + b"true", key + b"1").replace(key + b"false", key + b"0")
    measures = {name.decode() for name, _ in keys}
    options = pyarrow.json.ParseOptions(explicit_schema=_schema(measures), unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(text), parse_options=options)
    except pa.ArrowInvalid:
        return None
    valid = [pc.and_(pc.greater_equal(table[name], 0), pc.less_equal(table[name], 1)) for name in measures]
    if any(pc.all(column).as_py() is False for column in (*valid, pc.is_finite(table["logprob"]))):
        return None
    return None if any(table[name].null_count for name in REQUIRED[:-1]) else table


def _read_loosely(path: Path) -> pa.Table:
    """Parse rows from other programs, which may have numbers for names. Slower, and it names a faulty line."""
    rows, measures = [], set[str]()
    for row in read_rows(path, bool, ""):
        missing = [
            name for name in REQUIRED if name not in row.cells or (name != "correct" and row.cells[name] is None)
        ]
        if row.fault or missing:
            raise GroundingError(f"{row.where}: {row.fault or f'{missing[0]!r} is missing'}. Mend the row.")
        shares = {name: value for name, value in row.cells.items() if _CORRECT.fullmatch(name) and value is not None}
        for name, share in shares.items():
            if not (isinstance(share, int | float) and 0 <= share <= 1):
                raise GroundingError(f"{row.where}: {name!r} is {share!r}. Write true, false or a number from 0 to 1.")
        logprob = row.cells.get("logprob")
        if logprob is not None and not (isinstance(logprob, int | float) and np.isfinite(logprob)):
            raise GroundingError(f"{row.where}: 'logprob' is {logprob!r}. Write a finite number.")
        cells: dict[str, Any] = {
            name: None if row.cells.get(name) is None else str(row.cells[name]) for name in _TEXT_COLUMNS
        }
        if isinstance(row.cells.get("pictured"), bool):
            cells["pictured"] = row.cells["pictured"]
        rows.append(cells | {name: float(share) for name, share in shares.items()} | {"logprob": logprob})
        measures.update(shares)
    return pa.Table.from_pylist(rows, _schema(measures))


def require_same_questions(runs: Sequence[Scores], task: str, subsets: bool = True) -> None:
    """Refuse scores that do not answer the very same questions of a task, which each of them must have.

    With `subsets`, the items must also fall into the same subsets.
    """
    differences = {
        "question": "the same items have other wording, examples or labels",
        "cluster": "the items are clustered differently",
        "partner": "the items are clustered differently",
    }
    if subsets:
        differences["pictured"] = "the training captions name different objects"
        differences["subset"] = "the training texts state the answers of different items"
    for other in runs[1:]:
        if why := _other_items(runs[0], other, task):
            raise _not_comparable(runs[0], other, why)
    for column, why in differences.items():
        # Other programs, and models that no study trained, leave some columns out.
        filled = [run for run in runs if run.tasks[task][column].null_count < len(run.tasks[task])]
        for other in filled[1:]:
            if pc.any(pc.not_equal(filled[0].tasks[task][column], other.tasks[task][column])).as_py():
                raise _not_comparable(filled[0], other, f"in {task}, {why}")


def _other_items(first: Scores, other: Scores, task: str) -> str | None:
    ours, theirs = (run.tasks[task].select(["item", "prompt"]) for run in (first, other))
    if ours.equals(theirs):
        return None
    for column in ("item", "prompt"):
        if lone := sorted(set(ours[column].to_pylist()) ^ set(theirs[column].to_pylist())):
            return f"they have different {column}s of {task} (only one has '{lone[0]}')"
    return f"some items of {task} were asked under different prompts"


def _not_comparable(first: Scores, other: Scores, why: str) -> GroundingError:
    return GroundingError(
        f"{first.folder} and {other.folder} cannot be compared: {why}. Score both with the same tasks and options."
    )


def require_same_tasks(runs: Sequence[Scores]) -> None:
    for other in runs[1:]:
        if lone := sorted(runs[0].tasks.keys() ^ other.tasks.keys()):
            raise _not_comparable(runs[0], other, f"only one has the task {lone[0]}")
