"""A user's task file: JSON Lines or CSV with `context`, `choices`, `label` and optionally `cluster`."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.tables import Row, plain_text, read_rows
from grounding_eval.questions import Question, Task, continuations

COLUMNS = ("context", "choices", "label")


def read_task_file(path: Path) -> Task:
    rows = read_rows(path, lambda names: set(COLUMNS) <= set(names), "the columns context, choices and label")
    questions = []
    for number, row in enumerate(rows):
        try:
            questions.append(_question(number, row))
        except ValueError as error:
            raise GroundingError(f"{row.where}: {error}.") from error
    if not questions:
        raise GroundingError(f"{path} has no items. Add rows with context, choices and label.")
    return Task(path.stem, questions)


def _question(number: int, row: Row) -> Question:
    if row.fault:
        raise ValueError(row.fault)
    if missing := [column for column in COLUMNS if row.cells.get(column) is None]:
        raise ValueError(f"'{missing[0]}' is missing; each row needs context, choices and label")
    if not isinstance(row.cells["context"], str):
        raise ValueError("the context is not text; put it in quotes")
    context, choices = plain_text(row.cells["context"]), _choices(row.cells["choices"])
    label = re.fullmatch(r"\s*(\d+)(?:[.,]0*)?\s*", str(row.cells["label"]))
    if not label or int(label[1]) >= len(choices):
        raise ValueError(f"the label is {row.cells['label']!r}; write a number from 0 to {len(choices) - 1}")
    cluster = "" if row.cells.get("cluster") is None else plain_text(str(row.cells["cluster"])).casefold()
    return Question(str(number), cluster or f"item {number}", choices, continuations(context, choices), int(label[1]))


def _choices(cell: Any) -> tuple[str, ...]:
    form = 'write the choices as ["one", "two"] or as one|two'
    if isinstance(cell, str):
        cell = _parse_list(cell.strip(), form) if cell.strip().startswith("[") else cell.split("|")
    if not isinstance(cell, list) or len(cell) < 2:
        raise ValueError(f"there must be at least two choices; {form}")
    if any(type(choice) not in (str, int, float) or not str(choice).strip() for choice in cell):
        raise ValueError(f"a choice is empty or is not text; {form}")
    choices = tuple(plain_text(str(choice)) for choice in cell)
    if len(set(choices)) < len(choices):
        raise ValueError("two choices are the same; remove one")
    return choices


def _parse_list(text: str, form: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        pass
    try:
        # pandas writes Python's form. NumPy's has no commas, and Python would join its strings into one.
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError) as error:
        raise ValueError(f"the choices cannot be read; {form}") from error
