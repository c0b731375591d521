"""Which column of a task file holds what: by the usual names, or by the options in `FILE?context=stem&labels=1`."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from string import ascii_lowercase
from urllib.parse import unquote

from grounding_datasets.common.errors import UsageError, suggestion
from grounding_datasets.tables import column_name

# Each role, and the names that published tasks give it. The role's own name wins over the others.
ROLES = {
    "context": ("ctx", "passage", "article", "premise"),
    "question": ("stem", "question_stem", "goal"),
    "choices": ("endings", "options"),
    "label": ("answer", "answerkey", "answer_key", "gold"),
    "cluster": (),
    "objects": ("object",),
    "answer_words": (),
    "split": (),
}
LABEL_FORMS = ("0", "1", "letters", "text")
PLAIN_FORM = {"context", "choices", "label"}
_CHOICE_COLUMN = re.compile(r"(choice|option|answer|ending|sol|op|)_?([a-z]|\d+)")


@dataclass(frozen=True)
class Columns:
    by_role: dict[str, str]
    one_choice_each: list[str]  # empty if one column holds all the choices

    def missing(self) -> list[str]:
        has = {
            "context": "context" in self.by_role or "question" in self.by_role,
            "choices": "choices" in self.by_role or bool(self.one_choice_each),
            "label": "label" in self.by_role,
        }
        return [role for role, present in has.items() if not present]


def split_options(name: str | Path) -> tuple[Path, dict[str, str]]:
    """The file and the options in a task's name."""
    file, mark, query = str(name).rpartition("?")
    if not mark or "=" not in query or Path(name).is_file():
        return Path(name), {}
    options = {key: unquote(value) for key, _, value in (part.partition("=") for part in query.split("&"))}
    for key in options:
        if key not in (known := [*ROLES, "labels"]):
            raise UsageError(f"A task file has no option '{key}'. {suggestion(key, known)}")
    if options.get("labels", "0") not in LABEL_FORMS:
        raise UsageError(f"In {name}, labels must be one of {', '.join(LABEL_FORMS)}.")
    return Path(file), options


def find_columns(names: Collection[str], options: dict[str, str]) -> Columns:
    """Give each role its column. Raises a ValueError if a named column is absent, or if two could serve."""
    named = {role: _named(role, options[role], names) for role in ROLES if role in options}
    free = [name for name in names if not any(name in columns for columns in named.values())]
    by_role = {role: columns[0] for role, columns in named.items() if len(columns) == 1}
    for role, aliases in ROLES.items():
        if role in named or (role == "question" and set(names) >= PLAIN_FORM):
            continue  # In the plain form the context is the whole prompt.
        pool = names if role == "objects" else free  # `?cluster=object` leaves the object its role.
        found = [role] if role in pool else [name for name in aliases if name in pool]
        if len(found) > 1:
            raise ValueError(f"{' and '.join(found)} could each be the {role}; add ?{role}={found[0]} to the name")
        if found:
            by_role[role] = found[0]
    if "choices" in by_role:
        return Columns(by_role, [])
    return Columns(by_role, named.get("choices") or _choice_columns(free))


def _named(role: str, option: str, names: Collection[str]) -> list[str]:
    columns = [column_name(part) for part in (option.split(",") if role == "choices" else [option]) if part]
    for column in columns:
        if column not in names:
            raise ValueError(f"there is no column '{column}'; the columns are {', '.join(names)}")
    return columns


def _choice_columns(names: list[str]) -> list[str]:
    """A series such as `A`, `B`, `C` or `sol1`, `sol2`, in its order."""
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if (match := _CHOICE_COLUMN.fullmatch(name)) and not name.isdigit():
            by_prefix[match[1]][match[2]] = name
    series = []
    for columns in by_prefix.values():
        marks = ascii_lowercase if "a" in columns else map(str, count(0 if "0" in columns else 1))
        found = [columns[mark] for mark in takewhile(columns.__contains__, marks)]
        if len(found) > 1:
            series.append(found)
    if len(series) > 1:
        raise ValueError(f"two sets of columns could be the choices; add ?choices={','.join(series[0])} to the name")
    return series[0] if series else []
