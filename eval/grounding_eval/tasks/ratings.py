"""Comparisons made from people's ratings of objects: THINGS, Forbes et al., NEWTON, and a user's ratings file."""

import csv
import io
import math
import random
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import pstdev
from typing import Any

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.sampling import stream_seed
from grounding_datasets.tables import Row, plain_text, read_rows
from grounding_eval.questions import Question, continuations
from grounding_eval.readouts.folds import FOLDS, fold_of
from grounding_eval.selecting import half_of, object_key, stem_of
from grounding_eval.tasks.downloads import text_of
from grounding_eval.tasks.file_columns import find_columns

# The prompt for a scale with comparatives of its own, and for any other.
PROMPT, NAMED_PROMPT = "Compared with the {b}, the {a} is", "In {scale}, compared with the {b}, the {a} is"
LEAST_GAP = 0.25  # between the ratings of a pair, in standard deviations
PARTNERS, PROBE_PARTNERS = 4, 12  # that each object draws: for all scales together, and at least one for each
_ROW_NUMBERS = re.compile(r"|id|index|.*_id|unnamed:.*")
_SUMMARY_ROWS = {"total", "grand total", "sum", "mean", "average"}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-"}


@dataclass(frozen=True)
class Scale:
    name: str
    ratings: dict[str, float]  # by object
    words: tuple[str, ...] = ()  # the two comparatives, then any others that state the answer


def things(path: Path, words: list[str]) -> list[Scale]:
    """A word that names several concepts, such as "bat", is left out: a model cannot know which is meant."""
    rows = list(csv.DictReader(io.StringIO(text_of(path)), delimiter=";"))
    names = [_name(row["uniqueID"].rstrip("0123456789")) for row in rows]
    senses = Counter(names)
    sizes = {name: float(row["meanSize"]) for name, row in zip(names, rows, strict=True) if senses[name] == 1}
    return [Scale("size", sizes, tuple(words))]


def forbes(path: Path, scales: dict[str, list[str]]) -> list[Scale]:
    """1 is yes and 0 is no. Other values mean that the raters were unsure."""
    rows = list(csv.DictReader(io.StringIO(text_of(path))))
    return [
        Scale(name, {_name(row["objectUID"]): float(row[name]) for row in rows if row[name] in ("0", "1")}, (*words,))
        for name, words in scales.items()
    ]


def newton(path: Path, scales: dict[str, list[str]]) -> list[Scale]:
    ratings: dict[str, dict[str, float]] = defaultdict(dict)
    for row in csv.DictReader(io.StringIO(text_of(path))):
        ratings[row["attribute"].split()[-1].lower()][_name(row["category"])] = float(row["result_majority"])
    return [Scale(name, ratings[name], tuple(words)) for name, words in scales.items()]


def _name(text: str) -> str:
    return " ".join(text.replace("_", " ").split())


def comparisons(scales: list[Scale], readout: str | None) -> Iterator[Question]:
    """Pairs of objects from one half and one fold, the same for everyone.

    A probe's pairs cost nothing, so it gets more. It has no order of asking either, so it gets each pair once.
    """
    names = sorted({name for scale in scales for name in scale.ratings}, reverse=True)
    stems = {object_key(name): stem_of(name) for name in names}  # Spellings of one object share the first one's.
    clusters = {name: stems[object_key(name)] for name in names}
    folds = FOLDS[readout or "tuned"]
    cells = {name: (half_of(clusters[name]), fold_of(object_key(name), folds)) for name in names}
    partners = max(1, (PROBE_PARTNERS if readout == "probe" else PARTNERS) // min(len(scales), PARTNERS))
    for scale in scales:
        label = scale.name.replace("_", " ")
        words, prompt = (scale.words, PROMPT) if scale.words else (("higher", "lower", label), NAMED_PROMPT)
        choices, group = words[:2], scale.name if len(scales) > 1 else None
        neutral = continuations(prompt.format(scale=label, a="thing", b="other thing"), choices)
        for number, (greater, lesser) in enumerate(_pairs(scale, cells, partners)):
            for swapped in [number % 2] if readout == "probe" else [0, 1]:
                a, b = (lesser, greater) if swapped else (greater, lesser)
                yield Question(
                    item=f"{scale.name}: {greater} > {lesser}",
                    cluster=clusters[greater],
                    partner=clusters[lesser],
                    prompt="0/swapped" if swapped else "0",
                    choices=choices,
                    requests=continuations(prompt.format(scale=label, a=a, b=b), choices),
                    neutral=neutral,
                    label=swapped,
                    group=group,
                    objects=(greater, lesser),
                    values=(scale.ratings[greater], scale.ratings[lesser]),
                    answer_words=words,
                )


def _pairs(scale: Scale, cells: dict[str, tuple[str, int]], partners: int) -> Iterator[tuple[str, str]]:
    """Each object draws partners from its cell whose ratings are far enough from its own. The greater comes first."""
    gap = LEAST_GAP * pstdev(scale.ratings.values())
    members = defaultdict(list)
    for name in sorted(scale.ratings, key=lambda name: (scale.ratings[name], name)):
        members[cells[name]].append(name)
    for cell, names in sorted(members.items()) if gap else []:
        rng, values = random.Random(stream_seed(0, scale.name, *cell)), [scale.ratings[name] for name in names]
        pairs = set()
        for place, value in enumerate(values):
            below, above = bisect_right(values, value - gap), bisect_left(values, value + gap)
            count = below + len(names) - above
            for _ in range(partners if count else 0):
                draw = int(rng.random() * count)  # Only `random` gives the same numbers in every version of Python.
                pairs.add((place, draw) if draw < below else (above + draw - below, place))
        for greater, lesser in sorted(pairs):
            if object_key(names[greater]) != object_key(names[lesser]):
                yield names[greater], names[lesser]


def is_ratings_file(path: Path) -> bool:
    """Whether a table has an `object` column, and neither prompts nor choices."""
    try:
        names = next((list(row.cells) for row in _rows(path) if not row.fault), [])
        return "object" in names and {"context", "choices"} <= set(find_columns(names, {}).missing())
    except (GroundingError, ValueError):
        return False  # The reader of task files says what is wrong.


def _rows(path: Path) -> Iterator[Row]:
    return read_rows(path, lambda names: "object" in names, "a column called object")


def read_ratings_file(path: Path) -> list[Scale]:
    """A table with an `object` column. Each column of numbers is a scale, and an empty cell is no rating."""
    columns: dict[str, list[tuple[Row, str]]] = defaultdict(list)
    for row in _rows(path):
        if row.fault:
            raise GroundingError(f"{row.where}: {row.fault}.")
        if _text(row, row.cells.get("object")).lower() in _SUMMARY_ROWS:
            continue
        for column, cell in row.cells.items():
            text = _text(row, int(cell) if isinstance(cell, bool) else cell)
            if column != "object" and not _ROW_NUMBERS.fullmatch(column) and text.lower() not in _MISSING:
                columns[column].append((row, text))
    scales = [
        Scale(column, _ratings(column, cells))
        for column, cells in columns.items()
        if 2 * sum(bool(re.fullmatch(r"[-+\u2212]?[.,]?\d.*", text)) for _, text in cells) > len(cells)
    ]
    if not scales:
        raise GroundingError(f"{path} has no column of numbers beside 'object'. Add one, such as 'weight'.")
    return scales


def _text(row: Row, cell: Any) -> str:
    try:
        return "" if cell is None else plain_text(str(cell))
    except ValueError as error:
        raise GroundingError(f"{row.where}: a cell is not valid text. Type it again.") from error


def _ratings(column: str, cells: list[tuple[Row, str]]) -> dict[str, float]:
    # A comma is a decimal mark if the column has one that cannot separate thousands.
    decimal_comma = any(re.fullmatch(r"\D?(\d*,(\d\d?|\d{4,})|(0|\d{4,}),\d+)", text) for _, text in cells)
    decimal_comma &= not any("." in text for _, text in cells)
    ratings: dict[str, float] = {}
    spellings: dict[str, str] = {}
    for row, text in cells:
        name = _name(_text(row, row.cells.get("object")))
        if not object_key(name):
            raise GroundingError(f"{row.where}: the object has no name. Name it, or remove the row.")
        try:
            value = float((text.replace(",", ".") if decimal_comma else text).replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise GroundingError(
                f"{row.where}: {column} is {text!r:.40}. Write a plain number such as 1250.5, or none."
            )
        if ratings.setdefault(spellings.setdefault(name.casefold(), name), value) != value:
            raise GroundingError(
                f"{row.where}: '{name}' already has another {column}. Average its ratings, or tell two meanings apart "
                "by name, as in 'baseball bat'."
            )
    return ratings
