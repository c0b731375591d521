"""Loads tasks of lm-evaluation-harness: `lm_eval/NAME`, or a task's YAML file. The harness is imported only then."""

import io
import json
import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from grounding_datasets.common.errors import GroundingError, UsageError, reason, suggestion
from grounding_datasets.common.files import digest, expand_variables
from grounding_eval.questions import HarnessTask, Kind, Question, Task

PREFIX, SUFFIXES = "lm_eval/", (".yaml", ".yml")
HARNESS_SEED = 1234  # its default, so that our seed 0 draws the examples that it draws
ACCURACIES = ("acc", "exact_match", "em")  # The first of these that a task has becomes a row's `correct`.
_KINDS: dict[str, Kind] = {"multiple_choice": "choice", "loglikelihood_rolling": "perplexity"}
_MARKING = ("generation_kwargs", "filter_list", "metric_list", "process_results", "repeats")


def is_harness_task(name: str) -> bool:
    return name.endswith(SUFFIXES) or name.startswith(PREFIX)


@dataclass(frozen=True)
class Built:
    """A task of the harness, with every item's requests."""

    task: Any
    instances: dict[str, list[Any]]  # by item
    questions: dict[str, Question]
    labeled: bool


@dataclass
class Source:
    """Where tasks come from. Their functions cannot be pickled, so another process builds them again."""

    spec: str | Path  # a name in the harness, or a file
    shots: int
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.spec, self.shots, self.seed)

    @cached_property
    def built(self) -> dict[str, Built]:
        with calling_harness(f"load {self.spec}", self.seed):
            tasks = _their_tasks(self.spec)
            return {name: _build(task, self.shots, self.seed) for name, task in tasks.items()}


def load_harness_tasks(name: str, shots: int, seed: int) -> list[Task]:
    """One task, or each task of a group or tag."""
    if not find_spec("lm_eval"):
        raise UsageError(f"{name} needs lm-evaluation-harness. Install it with: pip install '.[lm_eval]'")
    path = Path(expand_variables(name)).absolute() if name.endswith(SUFFIXES) else None
    if path and not path.is_file():
        raise UsageError(f"There is no task file {path}.")
    source, tasks = Source(path or name.removeprefix(PREFIX), shots, seed), []
    for member, built in source.built.items():
        theirs, questions = built.task, list(built.questions.values())
        new_tokens = max(map(_new_tokens, theirs.instances))
        kind = _KINDS.get(theirs.OUTPUT_TYPE, "greedy")
        if new_tokens and not set(ACCURACIES) & set(theirs.aggregation()):
            kind = "generation"
        title = PREFIX + member if not path else path.stem if len(source.built) == 1 else f"{path.stem}/{member}"
        harness = HarnessTask(source, member, new_tokens, built.labeled)
        tasks.append(Task(title, questions, kind, theirs.config.num_fewshot, harness=harness))
    return tasks


def _new_tokens(instance: Any) -> int:
    if instance.request_type != "generate_until":
        return 0
    from lm_eval.models.utils import normalize_gen_kwargs

    return normalize_gen_kwargs(instance.args[1])["max_gen_toks"]


@contextmanager
def calling_harness(purpose: str, seed: int) -> Iterator[None]:
    """Seed as the harness does, hide its chatter, and turn its errors into ours. The random state is given back."""
    python, numpy, logger = random.getstate(), np.random.get_state(), logging.getLogger("lm_eval")
    level = logger.level
    random.seed(seed)
    np.random.seed((HARNESS_SEED + seed) % 2**32)
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except GroundingError:
        raise
    except Exception as error:  # A task brings its own templates and functions, which can fail in any way.
        cause = f"{type(error).__name__}: {reason(error)}"
        raise GroundingError(f"lm-evaluation-harness cannot {purpose} ({cause}).") from error
    finally:
        logger.setLevel(level)
        random.setstate(python)
        np.random.set_state(numpy)


def _their_tasks(spec: str | Path) -> dict[str, Any]:
    """Load with the harness, but check each task's config before its functions are imported."""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._factory import TaskFactory
    from lm_eval.tasks._yaml_loader import load_yaml

    class CheckingFactory(TaskFactory):
        def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
            written = load_yaml(entry.yaml_path, resolve_func=False) if entry.yaml_path else entry.cfg or {}
            _refuse_code(entry.name, written | (overrides or {}))
            config = super()._load_full_config(entry, overrides)
            return config | {key: _expanded(config[key]) for key in ("dataset_path", "dataset_kwargs") if key in config}

    if isinstance(spec, str):
        manager = TaskManager()
        if spec not in manager.all_tasks:
            hint = suggestion(spec, manager.all_tasks)
            hint = hint if len(hint) < 200 else "`lm-eval ls tasks` lists them."
            raise UsageError(f"lm-evaluation-harness has no task '{spec}'. {hint}")
    else:
        written = load_yaml(spec, resolve_func=False)
        if "task" not in written:
            raise UsageError(f"{spec} has no `task` key, so it is no task of lm-evaluation-harness.")
        # Only a group names other tasks, and listing them takes seconds.
        is_group = isinstance(written["task"], list)
        manager = TaskManager(include_path=spec.parent if is_group else None, include_defaults=is_group)
        spec = written["group"] if is_group else spec  # The harness cannot load a group by its path.
    manager._factory = CheckingFactory()
    return manager.load(str(spec))["tasks"]


def _refuse_code(name: str, config: dict[str, Any]) -> None:
    from lm_eval.api.metrics import mean  # noqa: F401  (registers the harness's metrics)
    from lm_eval.api.registry import metric_registry

    def is_fetched(metric: dict[str, Any]) -> bool:
        """The harness looks on the hub for a metric that it lacks. A `!function` is a path here."""
        title = metric.get("metric")
        is_local = not isinstance(title, str) or title in metric_registry or Path(title).is_absolute()
        return bool(metric.get("hf_evaluate")) or not is_local

    metrics = [] if "process_results" in config or "class" in config else config.get("metric_list") or []
    faults = {
        "runs code that the model writes (unsafe_code)": config.get("unsafe_code"),
        "runs its data set's code (trust_remote_code)": (config.get("dataset_kwargs") or {}).get("trust_remote_code"),
        "has a metric that the harness lacks, and would run code from the hub for it": any(map(is_fetched, metrics)),
        "needs images or sound": config.get("doc_to_image") or config.get("doc_to_audio"),
    }
    for fault, present in faults.items():
        if present:
            raise UsageError(f"The task {name} {fault}. Leave it out, or run it with the harness itself.")


def _expanded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_expanded, value))
    return expand_variables(value) if isinstance(value, str) else value


def _build(task: Any, shots: int, seed: int) -> Built:
    """Build all the items, so that an item's examples are the same in any sample."""
    usual = task.config.num_fewshot
    task.set_config("num_fewshot", 0 if usual == 0 else shots or usual or 0)  # A task may forbid examples.
    task.set_fewshot_seed(HARNESS_SEED + seed)
    task.build_all_requests()
    instances = defaultdict(list)
    for instance in task.instances:
        instances[str(instance.doc_id)].append(instance)
    marking = _plain([task.get_config(key) for key in _MARKING])
    questions, labeled = zip(*(_question(task, item, group, marking) for item, group in instances.items()), strict=True)
    return Built(task, instances, {question.item: question for question in questions}, all(labeled))


def _plain(value: Any) -> str:
    """JSON that is the same in every process: a function's usual text holds its address."""
    return json.dumps(value, sort_keys=True, default=lambda each: getattr(each, "__qualname__", None) or str(each))


def _question(task: Any, item: str, instances: list[Any], marking: str) -> tuple[Question, bool]:
    """The item as people and the leak audit read it, without examples; and whether it has one right choice."""
    doc, asked = instances[0].doc, [instance.args for instance in instances]
    text, target = task.doc_to_text(doc), task.doc_to_target(doc)
    choices = task.doc_to_choice(doc) if task.config.doc_to_choice is not None else []
    gold = text if isinstance(text, int) else target
    golds = [choices.index(each) if each in choices else each for each in (gold if isinstance(gold, list) else [gold])]
    labels = [each for each in golds if isinstance(each, int) and 0 <= each < len(choices)]
    label, labeled = 0, False
    if task.OUTPUT_TYPE == "multiple_choice" and choices:
        contexts = choices if isinstance(text, int) else [text] * len(choices)  # In WinoGrande the contexts differ.
        requests = [(context, arguments[1]) for context, arguments in zip(contexts, asked, strict=False)]
        label, labeled = labels[0] if labels else 0, len(labels) == 1 and task.config.process_results is None
    else:
        choices = [str(choices[labels[0]] if labels else golds[0] if golds else "")]
        is_whole_text = task.OUTPUT_TYPE == "loglikelihood_rolling"
        requests = [("", choices[0]) if is_whole_text else (str(text), f" {choices[0].lstrip()}")]
    whole = digest(_plain([asked, doc, target]), marking)
    return Question(item, item, tuple(choices), tuple(requests), label, harness_digest=whole), labeled
