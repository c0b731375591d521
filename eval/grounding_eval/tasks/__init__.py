"""Finds tasks by name, group or file. `catalog.yaml` declares the built-in ones."""

import importlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import expand_variables
from grounding_datasets.world import PROPERTIES, World
from grounding_eval import prompting, selecting
from grounding_eval.questions import Question, Task
from grounding_eval.readouts.folds import FOLDS, splits, with_readouts
from grounding_eval.tasks import ratings
from grounding_eval.tasks.custom import read_task_file
from grounding_eval.tasks.downloads import find_file
from grounding_eval.tasks.file_columns import split_options
from grounding_eval.tasks.harness import is_harness_task, load_harness_tasks
from grounding_eval.tasks.planted import world_task

_ENDINGS = re.compile(r"(:(answers_only|random_labels|dev|test|probe|tuned|(first)?[0-9]+))*$")
_CLASHES = [("dev", "test"), ("probe", "tuned"), ("probe", "answers_only")]
_CLASHES += [("probe", "random_labels"), ("tuned", "random_labels")]
WORLD_TASKS = {f"world_{name}": name for name in PROPERTIES}


@cache
def catalog() -> dict[str, Any]:
    return yaml.safe_load((Path(__file__).parent / "catalog.yaml").read_text(encoding="utf-8"))


def groups() -> dict[str, list[str]]:
    members: dict[str, list[str]] = {"world": list(WORLD_TASKS)}
    for name, entry in catalog()["tasks"].items():
        in_all = entry["groups"] and not entry.get("ratings")
        for group in ["all", *entry["groups"]] if in_all else entry["groups"]:
            members.setdefault(group, []).append(name)
    return members


def list_tasks() -> list[dict[str, Any]]:
    """Every built-in task with its size, source, license and citation."""
    shown = ("groups", "items", "source", "license", "citation")
    listed = [{"name": name} | {key: entry[key] for key in shown} for name, entry in catalog()["tasks"].items()]
    planted = (["world"], World().noun_count, "generated", "as this package", "none")
    return listed + [{"name": name} | dict(zip(shown, planted, strict=True)) for name in WORLD_TASKS]


def load_tasks(
    names: Iterable[str],
    limit: int | None = None,
    shots: int = 0,
    seed: int = 0,
    world: World | None = None,
    limit_takes_first: bool = False,
) -> list[Task]:
    """Load tasks by name: a task, a group, a file, `lm_eval/NAME` or probes joined by `+`, then endings such as `:500`.

    `limit` draws items as `:500` does. With `limit_takes_first` it acts as `:first500`, as in studies stored by 0.2.0.
    """
    if (limit is not None and limit < 1) or shots < 0:
        raise UsageError("The limit must be at least 1, and the number of shots at least 0.")
    wanted: dict[tuple[str, str], None] = {}
    for name in names:
        endings = _ENDINGS.search(name)[0]  # type: ignore[index]
        base = name.removesuffix(endings)
        wanted |= {(member, endings): None for member in groups().get(base, [base])}
    loaded = [each for name, endings in wanted for each in _Loaded.of(name, endings, world or World(), shots, seed)]
    _attach_readouts(loaded)
    tasks: dict[str, Task] = {}
    for each in loaded:
        task, variants = each.task, each.variants
        if task.name in tasks:
            raise UsageError(f"Two tasks are called '{task.name}'. Rename the file {each.source}.")
        if limit:
            variants = [*variants, f"first{limit}" if limit_takes_first else str(limit)]
        part = _limited(task, variants)
        if not part.questions:
            raise UsageError(f"{task.name} has no items. Use the whole task, or one with more objects.")
        if len(part.items) < len(each.whole.items):
            part = replace(part, whole_items=len(each.whole.items))
        if part.readout:
            list(splits(part))  # Refuses a fold with nothing to learn from, before any work is done.
        tasks[task.name] = prompting.with_examples(part, task, shots, seed, "random_labels" in variants)
    return list(tasks.values())


@dataclass
class _Loaded:
    source: str
    variants: list[str]  # the name's endings
    readout: str | None
    half: str | None
    whole: Task
    task: Task  # before any limit

    @classmethod
    def of(cls, name: str, endings: str, world: World, shots: int, seed: int) -> Iterator["_Loaded"]:
        variants = endings.split(":")
        for clash in _CLASHES:
            if set(clash) <= set(variants):
                raise UsageError(f"{name}{endings} is not possible. Leave out :{clash[0]} or :{clash[1]}.")
        readout = next((variant for variant in variants if variant in FOLDS), None)
        half = next((variant for variant in variants if variant in selecting.HALVES), None)
        if not is_harness_task(name):
            wholes = [_load(name, world, readout)]
        elif ours_alone := [variant for variant in variants if variant in (*FOLDS, "answers_only", "random_labels")]:
            raise UsageError(f"{name} is asked as lm-evaluation-harness asks it. Leave out :{ours_alone[0]}.")
        else:
            wholes = [_named_apart(task, name) for task in load_harness_tasks(name, shots, seed)]
        for whole in wholes:
            whole = replace(whole, name=whole.name + endings)
            whole = prompting.answers_only(whole) if "answers_only" in variants else whole
            yield cls(name, variants, readout, half, whole, selecting.half(whole, half) if half else whole)


def _attach_readouts(loaded: list[_Loaded]) -> None:
    """Give trained tasks what they learn from. Those of one half can share it, unless they lack their contexts."""
    alike = defaultdict(list)
    for each in loaded:
        if each.readout:
            alike[each.readout, each.half, "answers_only" in each.variants].append(each)
    for (readout, half, _), group in alike.items():
        for each, task in zip(group, with_readouts([each.whole for each in group], readout, half), strict=True):
            each.task = task


def _limited(task: Task, variants: list[str]) -> Task:
    if sizes := [int(variant) for variant in variants if variant.isdigit()]:
        task = selecting.sample(task, min(sizes))
    if sizes := [int(variant.removeprefix("first")) for variant in variants if variant.startswith("first")]:
        task = selecting.first_items(task, min(sizes))
    return task


def _load(name: str, world: World, readout: str | None) -> Task:
    if name in WORLD_TASKS:
        return world_task(world, WORLD_TASKS[name])
    if name in catalog()["tasks"]:
        return _load_built_in(name, catalog()["tasks"][name], readout)
    file = expand_variables(name)
    path, options = split_options(file)
    if not options and not path.suffix and not path.is_file():
        if "+" in name:
            return selecting.pooled([_load(part, world, readout) for part in dict.fromkeys(name.split("+"))])
        if name in _single_scales():
            return _load_scale(name, readout)
        known = [*catalog()["tasks"], *WORLD_TASKS, *groups(), *_single_scales()]
        raise UsageError(f"There is no task, group or file '{name}'. {suggestion(name, known)}")
    if not options and path.is_file() and ratings.is_ratings_file(path):
        task = Task(path.stem, list(ratings.comparisons(ratings.read_ratings_file(path), readout)))
        if not task.questions:
            raise GroundingError(f"{path} has too few objects with different ratings to make pairs. Add some.")
    else:
        task = read_task_file(file)
    return _named_apart(task, file)


def _named_apart(task: Task, file: str) -> Task:
    """A user's piqa.csv must not pass for PIQA."""
    return replace(task, name=split_options(file)[0].name) if task.name in catalog()["tasks"] else task


def _single_scales() -> list[str]:
    entries = catalog()["tasks"].items()
    return [f"{name}/{scale}" for name, entry in entries for scale in entry.get("options", {}).get("scales", ())]


def _load_scale(name: str, readout: str | None) -> Task:
    """One property of a task that rates several, such as `forbes/heavy`."""
    source, _, wanted = name.partition("/")
    entry = catalog()["tasks"][source]
    scales = [scale for scale in _read(source, entry, entry["files"]) if scale.name == wanted]
    return Task(name, list(ratings.comparisons(scales, readout)))


def _load_built_in(name: str, entry: dict[str, Any], readout: str | None) -> Task:
    read = _read(name, entry, entry["files"])
    if entry.get("ratings"):
        return Task(name, list(ratings.comparisons(read, readout)))
    if (count := len({question.item for question in read})) != entry["items"]:
        remedy = _remedy(entry["files"])
        raise GroundingError(f"The data of {name} has {count:,} items and should have {entry['items']:,}. {remedy}")
    train: list[Question] = _read(name, entry, entry["train"]) if readout == "tuned" and "train" in entry else []
    train = [replace(question, cluster=f"train {question.cluster}") for question in train]
    return Task(name, read, entry.get("kind", "choice"), train=train)


def _read(name: str, entry: dict[str, Any], files: list[str]) -> list[Any]:
    """What the entry's reader makes of the files: questions, or scales of ratings."""
    module, _, function = entry["reader"].partition(".")
    reader = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    paths = [find_file(file) for file in files]
    try:
        return list(reader(*paths, **entry.get("options", {})))
    except (ValueError, LookupError, TypeError, EOFError, OSError) as error:
        raise GroundingError(f"The data of {name} cannot be read ({error!r:.100}). {_remedy(files)}") from error


def _remedy(files: list[str]) -> str:
    return f"Delete {find_file(files[0])}, or replace it with the published file."
