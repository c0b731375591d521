"""Many models' scores side by side, each with its interval."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from grounding.analysis.parts import portions, split_into_parts
from grounding.analysis.records import LOGPROB
from grounding.analysis.study import finished_runs
from grounding.run_folder import POINTS, RUNS, is_ours, read_run_config
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_eval.scores import Scores, read_scores, require_same_questions
from grounding_eval.statistics import paired_estimate, share_interval

_WITHOUT_ITEMS = ("spearman",)  # measures of a whole task; one of lm-evaluation-harness lists its own


class ModelScore(TypedDict):
    model: str
    task: str
    metric: str
    mean: float
    low: float | None
    high: float | None
    items: int
    seeds: int
    chance: float | None


def line_up(folders: Sequence[Path], metric: str) -> tuple[list[ModelScore], list[str]]:
    """A score for each model and each task that it has, and notes. A study gives each arm, over its seeds."""
    models = _named_models(folders)
    firsts = [runs[0] for runs in models.values()]
    tasks = list(dict.fromkeys(task for run in firsts for task in run.tasks))
    scores = []
    for task in tasks:
        having = {name: [run.only([task]) for run in runs] for name, runs in models.items() if task in runs[0].tasks}
        # Each study's training text gives other subsets, and they play no part here.
        require_same_questions([run for runs in having.values() for run in runs], task, subsets=False)
        found = [score for name, runs in having.items() for score in _score(name, runs, task, metric)]
        if len({score["metric"] for score in found}) > 1:
            raise UsageError(f"Only some of the models have {found[0]['metric']} for {task}. Score them all alike.")
        scores += found
    if not scores:
        raise GroundingError(f"{folders[0]} has no task with a score, so there is nothing to show.")
    notes = ["Intervals cover the choice of items, and a study's seeds. To tell two models apart, use `compare`."]
    for task, portion in portions(firsts).items():
        notes.append(f"{task} rests on {portion['items']:,} of its {portion['whole_items']:,} items.")
    order = {name: number for number, name in enumerate(models)}
    return sorted(scores, key=lambda score: order[score["model"]]), notes


def _named_models(folders: Sequence[Path]) -> dict[str, list[Scores]]:
    """Each model under its name, with its folder's too where two share one."""
    distinct = {folder.resolve(): folder for folder in folders}.values()
    models = [(name, folder, runs) for folder in distinct for name, runs in _models_in(folder)]
    names = [name for name, _, _ in models]
    return {name if names.count(name) == 1 else f"{name} ({folder})": runs for name, folder, runs in models}


def _models_in(folder: Path) -> Iterator[tuple[str, list[Scores]]]:
    if not is_ours(folder):
        scores = read_scores(folder)
        yield scores.summary.get("model") or str(folder), [scores]
    elif (folder / POINTS).is_dir():
        raise GroundingError(f"{folder} is a sweep. Name some of its studies, under {folder / POINTS}.")
    elif (folder / RUNS).is_dir():
        for arm, runs in finished_runs(folder, read_run_config(folder)).folders.items():
            yield f"{folder.resolve().name}/{arm}", list(map(read_scores, runs))
    else:
        yield str(folder), [read_scores(folder)]


def _score(model: str, runs: list[Scores], task: str, metric: str) -> Iterator[ModelScore]:
    """The score on the whole task, if there is one."""
    low = high = chance = None
    summary = runs[0].task_summary(task)
    if part := next(split_into_parts({model: runs}, metric), None):
        values, metric, chance = part.values[model], part.metric, part.baselines.get("chance")
        mean = float(values.mean())
        if metric != LOGPROB:
            low, high = share_interval(values, part.clustering)
        elif half := paired_estimate(values, part.clustering, bounded=False).half_width:
            low, high = mean - half, mean + half
    elif measures := [name for name in summary.get("measures", _WITHOUT_ITEMS) if name in summary]:
        metric = measures[0]
        mean = sum(run.task_summary(task)[metric] for run in runs) / len(runs)
        if len(runs) == 1:  # A run's interval leaves out how seeds differ.
            low, high = summary.get("intervals", {}).get(metric, (None, None))
    else:
        return
    items = len(runs[0].tasks[task]["item"].unique())
    yield ModelScore(
        model=model,
        task=task,
        metric=metric,
        mean=mean,
        low=low,
        high=high,
        items=items,
        seeds=len(runs),
        chance=chance,
    )
