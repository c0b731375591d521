"""Reads a user's multiple-choice task from a table, in the plain form or as published. See docs/task-files.md."""

import ast
import json
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import read_text
from grounding_datasets.tables import Row, column_name, plain_text, read_rows
from grounding_eval.questions import BLANK, Question, Task, continuations
from grounding_eval.tasks.file_columns import LABEL_FORMS, PLAIN_FORM, Columns, find_columns, split_options

_WANTED = (
    "the columns context (or question), choices and label; name others as in FILE?context=stem&choices=a,b&label=c"
)
_LIST_FORM = 'write them as ["one", "two"] or as one|two'


@dataclass(frozen=True)
class _Item:
    """A row, before the whole file has shown what its label means."""

    where: str
    context: str
    choices: list[str]
    keys: list[str]  # the file's own names for the choices, as in ARC
    label: str
    is_plain: bool
    cluster: str
    objects: tuple[str, ...]
    answer_words: tuple[str, ...]
    is_train: bool


def read_task_file(name: str | Path) -> Task:
    """`name` is a path, with any options after a `?`."""
    path, options = split_options(name)
    columns_of = cache(lambda names: find_columns(names, options))
    items = []
    for row in _rows(path, options):
        try:
            if row.fault:
                raise ValueError(row.fault)
            items.append(_item(row, columns_of(tuple(row.cells))))
        except ValueError as error:
            raise GroundingError(f"{row.where}: {error}.") from error
    if not items:
        raise GroundingError(f"{path} has no items. Add rows with context, choices and label.")
    if any(item.objects for item in items) and (bare := [item for item in items if not item.objects]):
        raise GroundingError(f"{bare[0].where}: the object is missing. Fill it in, or add ?objects= to the name.")
    scored: list[Question] = []
    train: list[Question] = []
    for number, (item, label) in enumerate(zip(items, _labels(path, items, options.get("labels")), strict=True)):
        (train if item.is_train else scored).append(_question(number, item, label))
    return Task(path.stem, scored, train=train) if scored else Task(path.stem, train)


def _rows(path: Path, options: dict[str, str]) -> list[Row]:
    def is_header(names: list[str]) -> bool:
        try:
            return not find_columns(names, options).missing()
        except ValueError:
            return all(column_name(options[role]) in names for role in PLAIN_FORM & options.keys()) and len(names) > 2

    rows = [_unnested(row) for row in read_rows(path, is_header, _WANTED, _mmlu_header)]
    labels_path = path.with_name(f"{path.stem}-labels.lst")  # as PIQA and Social IQa have them
    if not labels_path.is_file() or any("label" in row.cells for row in rows):
        return rows
    labels = read_text(labels_path).split()
    if len(labels) != len(rows):
        raise GroundingError(f"{labels_path} has {len(labels)} labels for {len(rows)} items. Fetch both files again.")
    return [replace(row, cells=row.cells | {"label": label}) for row, label in zip(rows, labels, strict=True)]


def _mmlu_header(first_row: list[str]) -> list[str] | None:
    """MMLU's CSV files have no header."""
    is_mmlu = len(first_row) == 6 and first_row[5] in ("A", "B", "C", "D")
    return ["question", "a", "b", "c", "d", "answer"] if is_mmlu else None


def _unnested(row: Row) -> Row:
    """ARC, OpenBookQA and CommonsenseQA keep the `stem` and the `choices` inside `question`."""
    if not isinstance(inner := row.cells.get("question"), dict):
        return row
    outer = {name: cell for name, cell in row.cells.items() if name != "question"}
    return replace(row, cells={column_name(name): cell for name, cell in inner.items()} | outer)


def _item(row: Row, columns: Columns) -> _Item:
    if missing := columns.missing():
        raise ValueError(f"'{missing[0]}' is missing; each row needs {_WANTED}")
    cells = {role: row.cells[name] for role, name in columns.by_role.items()}
    for role in ("context", "question", "choices", "label"):
        if role in cells and cells[role] is None:
            raise ValueError(f"'{role}' is missing; fill it in, or delete the row")
        if role in ("context", "question") and not isinstance(cells.get(role, ""), str):
            raise ValueError(f"the {role} is not text; put it in quotes")
    if "context" not in cells and not _text(cells["question"]):
        raise ValueError("the question is empty; fill it in, or delete the row")
    if columns.one_choice_each:
        cells["choices"] = [row.cells[name] for name in columns.one_choice_each]
        while cells["choices"] and not _text(cells["choices"][-1]):
            cells["choices"].pop()  # This item has fewer choices than others.
    choices, keys = _choices(cells["choices"])
    return _Item(
        where=row.where,
        context=_prompt(_text(cells.get("context")), _text(cells.get("question"))),
        choices=choices,
        keys=keys,
        label=_text(cells["label"]),
        is_plain=set(columns.by_role.values()) >= PLAIN_FORM,
        cluster=_text(cells.get("cluster")).casefold(),
        objects=_words(cells.get("objects")),
        answer_words=_words(cells.get("answer_words")),
        is_train=_text(cells.get("split")).casefold() in ("train", "training"),
    )


def _text(cell: Any) -> str:
    return "" if cell is None else plain_text(str(cell))


def _prompt(context: str, question: str) -> str:
    """A question is framed as lm-evaluation-harness frames PIQA's and ARC's."""
    if not question:
        return context
    if BLANK in question:
        return f"{context} {question}".lstrip()
    return f"{context}\nQuestion: {question}\nAnswer:".lstrip()


def _choices(cell: Any) -> tuple[list[str], list[str]]:
    """The choices' texts, and their keys if the file gives any."""
    choices, keys = _parsed(cell), []
    if isinstance(choices, dict) and "text" in choices:
        choices, keys = choices["text"], choices.get("label", [])
    elif isinstance(choices, dict):
        choices, keys = list(choices.values()), list(choices)
    elif isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        choices, keys = [each.get("text") for each in choices], [each["label"] for each in choices if "label" in each]
    if not isinstance(choices, list) or any(type(c) not in (str, int, float) or not _text(c) for c in choices):
        raise ValueError(f"a choice is empty or is not text; {_LIST_FORM}")
    if len(set(map(_text, choices))) < 2:
        raise ValueError(f"there must be at least two different choices; {_LIST_FORM}")
    if not isinstance(keys, list) or len(keys) not in (0, len(choices)):
        raise ValueError("the choices' texts and labels do not pair up; give each text one label")
    return list(map(_text, choices)), list(map(_text, keys))


def _words(cell: Any) -> tuple[str, ...]:
    parsed = _parsed(cell)
    texts = map(_text, parsed if isinstance(parsed, list) else [parsed])
    return tuple(text for text in texts if any(map(str.isalnum, text)))


def _parsed(cell: Any) -> Any:
    """The list or mapping that a table's cell spells out."""
    if not isinstance(cell, str):
        return cell
    if not re.match(r"\s*(\[|\{\s*[\"'])", cell):
        return cell.split("|")
    # pandas writes Python's form. NumPy's has no commas, so Python joins its strings into one, which is refused.
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell.strip())
        except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
            continue
    raise ValueError(f"the items of the list {cell[:40]!r} cannot be read; {_LIST_FORM}")


def _place(item: _Item, form: str) -> int | None:
    """The choice that the item's label names if labels have that form."""
    if form in ("0", "1"):
        number = re.fullmatch(r"(\d{1,9})(?:[.,]0*)?", item.label)
        place = int(number[1]) - int(form) if number else -1
    elif form == "letters":
        letter = re.fullmatch(r"\(?([a-z])[).]?", item.label.lower())
        place = ord(letter[1]) - ord("a") if letter else -1
    else:
        names = item.keys if form == "keys" else item.choices
        if item.label in names:
            return names.index(item.label)
        alike = [place for place, name in enumerate(names) if name.casefold() == item.label.casefold()]
        place = alike[0] if len(alike) == 1 else -1
    return place if 0 <= place < len(item.choices) else None


def _labels(path: Path, items: list[_Item], given_form: str | None) -> list[Any]:
    """The place of each item's right choice. All labels of a file have one form, and it is never guessed."""
    readings = {form: [_place(item, form) for item in items] for form in ("keys", *LABEL_FORMS)}
    fitting = [form for form in readings if None not in readings[form] and given_form in (None, form)]
    if not fitting:
        nearest = given_form or min(LABEL_FORMS, key=lambda form: readings[form].count(None))
        raise _bad_label(items[readings[nearest].index(None)], nearest)
    if given_form or "keys" in fitting:
        return readings[fitting[0]]
    if "1" in fitting:
        if fitting == ["1"]:
            raise _bad_label(items[readings["0"].index(None)], "0")
        raise GroundingError(
            f"No label in {path} is 0, so they may count from 0 or from 1. Say which, as '{path}?labels=0' or "
            f"'{path}?labels=1'"
            + (", or add ?labels=text if they are the choices' text." if "text" in fitting else ".")
        )
    counts_from_zero = fitting[0] == "0" and items[0].is_plain
    if not counts_from_zero and any(readings[form] != readings[fitting[0]] for form in fitting):
        options = " or ".join(f"'{path}?labels={form}'" for form in fitting)
        raise GroundingError(f"The labels in {path} can be read in two ways. Say which, as {options}.")
    return readings[fitting[0]]


def _bad_label(item: _Item, form: str) -> GroundingError:
    count = len(item.choices)
    remedies = {
        "0": f"a number from 0 to {count - 1}, or add ?labels=1 to the name if labels count from 1",
        "1": f"a number from 1 to {count}",
        "letters": f"the letter of one of its {count} choices",
        "text": "the text of one of its choices",
    }
    return GroundingError(f"{item.where}: the label is {item.label[:80]!r}; write {remedies[form]}.")


def _question(number: int, item: _Item, label: int) -> Question:
    answer = item.choices[label]
    choices = tuple(dict.fromkeys(item.choices))  # A repeated choice would tie with itself.
    return Question(
        str(number),
        item.cluster or f"item {number}",
        choices,
        continuations(item.context, choices),
        choices.index(answer),
        objects=item.objects,
        answer_words=(item.answer_words or (answer,)) if item.objects else (),
    )
