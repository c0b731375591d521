"""Lines up several runs' scores as arrays, one for each subset of each task."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grounding.analysis.records import LOGPROB, Portion
from grounding_eval.questions import subsets_of
from grounding_eval.scores import Scores, column_of, require_same_questions, require_same_tasks
from grounding_eval.statistics import Clustering

Arms = Mapping[str, Sequence[Scores]]  # each arm's runs, in seed order


@dataclass(frozen=True)
class Part:
    """A subset of a task, with each arm's [seeds, rows] values."""

    task: str
    subset: str
    items: int
    clustering: Clustering
    metric: str
    values: dict[str, np.ndarray]
    logprobs: dict[str, np.ndarray] | None  # beside an accuracy
    baselines: dict[str, float]  # chance and constant, where they are known
    constant: np.ndarray | None  # [rows], for a probe about single objects


def split_into_parts(arms: Arms, metric: str = "acc", wanted_subset: str = "all") -> Iterator[Part]:
    """Each task's parts, the whole first. A task that lacks `metric` has `acc`, or else its log-probability."""
    runs = [run for arm_runs in arms.values() for run in arm_runs]
    require_same_tasks(runs)
    for task in runs[0].tasks:
        require_same_questions(runs, task)
        yield from _parts_of(task, arms, _best_described(runs, task), metric, wanted_subset)


def portions(runs: Sequence[Scores]) -> dict[str, Portion]:
    """The tasks of which only a part was asked: a limit, a sample or a half."""
    summaries = ((task, run.task_summary(task)) for run in runs for task in run.tasks)
    return {
        task: Portion(items=summary["items"], whole_items=summary["whole_items"])
        for task, summary in summaries
        if "whole_items" in summary
    }


def _best_described(runs: list[Scores], task: str) -> Scores:
    """The run that says most about the questions. Only one that a study made knows their subsets."""
    columns = ("subset", "pictured", "partner", "right_choices")
    return min(runs, key=lambda run: [run.tasks[task][name].null_count for name in columns])


def _parts_of(task: str, arms: Arms, described: Scores, wanted: str, wanted_subset: str) -> Iterator[Part]:
    logprobs = _column(arms, task, "logprob")
    metric, values = wanted, _column(arms, task, column_of(wanted))
    if not values:
        metric, values = "acc", _column(arms, task, "correct")
    if not values:
        metric, values, logprobs = LOGPROB, logprobs, None
    if not values:
        return
    rows = described.tasks[task]
    names = pc.unique(pc.drop_null(pa.concat_arrays([rows["cluster"].unique(), rows["partner"].unique()])))
    clusters, partners = (
        pc.index_in(column, names).to_numpy()
        for column in (rows["cluster"], pc.coalesce(rows["partner"], rows["cluster"]))
    )
    subsets = _subsets(rows)
    # Where every object is pictured, or none, these would only repeat other subsets.
    repeats = any(subsets[name].all() for name in ("pictured", "unpictured") if name in subsets)
    for subset, chosen in subsets.items():
        if repeats and "pictured" in subset and subset != wanted_subset:
            continue
        baselines = described.task_summary(task).get("baselines", {}).get(subset, {})
        yield Part(
            task,
            subset,
            items=len(rows["item"].filter(chosen).unique()),
            clustering=Clustering(clusters[chosen], partners[chosen], "readout" in described.task_summary(task)),
            metric=metric,
            values={arm: value[:, chosen] for arm, value in values.items()},
            logprobs={arm: value[:, chosen] for arm, value in logprobs.items()} if logprobs else None,
            # A constant answer ties a pair's two orders.
            baselines={"chance": 0.5, "constant": 0.5} if metric == "acc_paired" else baselines,
            constant=_best_constant(rows["right_choices"].filter(chosen)),
        )


def _subsets(rows: pa.Table) -> dict[str, np.ndarray]:
    """A mask of the rows for each subset that has any."""
    masks: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(rows), False))
    stated, pictured = (rows[name].combine_chunks().dictionary_encode("encode") for name in ("subset", "pictured"))
    for (s, subset), (p, shown) in product(*(enumerate(codes.dictionary.to_pylist()) for codes in (stated, pictured))):
        for name in subsets_of(subset, shown):
            masks[name] |= (stated.indices.to_numpy() == s) & (pictured.indices.to_numpy() == p)
    return {name: masks[name] for name in sorted(masks, key=lambda name: (name != "all", name)) if masks[name].any()}


def _best_constant(right_choices: pa.ChunkedArray) -> np.ndarray | None:
    """Whether each row is answered by the one choice that answers the most."""
    if right_choices.null_count:
        return None
    right = right_choices.to_numpy()[:, None] >> np.arange(63) & 1
    return right[:, right.sum(0).argmax()]


def _column(arms: Arms, task: str, column: str) -> dict[str, np.ndarray] | None:
    """Each arm's [seeds, rows] values, or None unless every run has them."""
    found: dict[str, Any] = {arm: [run.values(task, column) for run in runs] for arm, runs in arms.items()}
    complete = all(values is not None for runs in found.values() for values in runs)
    return {arm: np.stack(runs) for arm, runs in found.items()} if complete else None
