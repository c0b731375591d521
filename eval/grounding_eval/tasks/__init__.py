"""Finds tasks by name, group or file. `catalog.yaml` declares the built-in ones."""

import importlib
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import expand_variables
from grounding_datasets.world import PROPERTIES, World
from grounding_eval import prompting, selecting
from grounding_eval.questions import Task
from grounding_eval.tasks.custom import read_task_file
from grounding_eval.tasks.downloads import find_file
from grounding_eval.tasks.planted import world_task

_ENDINGS = re.compile(r"(:(answers_only|random_labels|dev|test|(first)?[0-9]+))*$")
WORLD_TASKS = {f"world_{name}": name for name in PROPERTIES}


@cache
def catalog() -> dict[str, Any]:
    return yaml.safe_load((Path(__file__).parent / "catalog.yaml").read_text(encoding="utf-8"))


def groups() -> dict[str, list[str]]:
    members: dict[str, list[str]] = {"world": list(WORLD_TASKS)}
    for name, entry in catalog()["tasks"].items():
        for group in entry["groups"] and ["all", *entry["groups"]]:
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
    """Load tasks by name: a task, a group, a file or probes joined by `+`, then any endings, such as `:test:500`.

    `limit` draws items as `:500` does. With `limit_takes_first` it acts as `:first500`, as in the studies of 0.1.
    """
    if (limit is not None and limit < 1) or shots < 0:
        raise UsageError("The limit must be at least 1, and the number of shots at least 0.")
    wanted: dict[tuple[str, str], None] = {}
    for name in names:
        endings = _ENDINGS.search(name)[0]  # type: ignore[index]
        base = name.removesuffix(endings)
        wanted |= {(member, endings): None for member in groups().get(base, [base])}
    tasks: dict[str, Task] = {}
    for name, endings in wanted:
        whole = _load(name, world or World())
        task, variants = replace(whole, name=whole.name + endings), endings.split(":")
        if task.name in tasks:
            raise UsageError(f"Two tasks are called '{task.name}'. Rename the file {name}.")
        for variant in variants:
            task = selecting.half(task, variant) if variant in selecting.HALVES else task
            task = prompting.answers_only(task) if variant == "answers_only" else task
        if limit:
            variants.append(f"first{limit}" if limit_takes_first else str(limit))
        part = _limited(task, variants)
        if not part.questions:
            raise UsageError(f"{task.name} has no items. Use the whole task.")
        if len(part.items) < len(whole.items):
            part = replace(part, whole_items=len(whole.items))
        tasks[task.name] = prompting.with_examples(part, task, shots, seed, "random_labels" in variants)
    return list(tasks.values())


def _limited(task: Task, variants: list[str]) -> Task:
    if sizes := [int(variant) for variant in variants if variant.isdigit()]:
        task = selecting.sample(task, min(sizes))
    if sizes := [int(variant.removeprefix("first")) for variant in variants if variant.startswith("first")]:
        task = selecting.first_items(task, min(sizes))
    return task


def _load(name: str, world: World) -> Task:
    if name in WORLD_TASKS:
        return world_task(world, WORLD_TASKS[name])
    if name in catalog()["tasks"]:
        return _load_built_in(name, catalog()["tasks"][name])
    path = Path(expand_variables(name))
    if "+" in name and not path.suffix and not path.is_file():
        return selecting.pooled([_load(part, world) for part in dict.fromkeys(name.split("+"))])
    if not path.suffix and not path.is_file():
        known = [*catalog()["tasks"], *WORLD_TASKS, *groups()]
        raise UsageError(f"There is no task, group or file '{name}'. {suggestion(name, known)}")
    task = read_task_file(path)
    # A user's piqa.csv must not pass for PIQA.
    return replace(task, name=path.name) if task.name in catalog()["tasks"] else task


def _load_built_in(name: str, entry: dict[str, Any]) -> Task:
    module, _, function = entry["reader"].partition(".")
    reader = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    paths = [find_file(file) for file in entry["files"]]
    remedy = f"Delete {paths[0]}, or replace it with the published file."
    try:
        questions = list(reader(*paths, **entry.get("options", {})))
    except (ValueError, LookupError, TypeError, EOFError, OSError) as error:
        raise GroundingError(f"The data of {name} cannot be read ({error!r:.100}). {remedy}") from error
    if (count := len({question.item for question in questions})) != entry["items"]:
        raise GroundingError(f"The data of {name} has {count:,} items and should have {entry['items']:,}. {remedy}")
    return Task(name, questions, entry.get("kind", "choice"))
