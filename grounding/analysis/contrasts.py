"""From stored scores to contrasts and verdicts. Needs no torch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grounding.config.sections.evaluation import Verdict
from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import StrPath, as_strings
from grounding_eval.questions import subsets_of
from grounding_eval.scores import Scores, read_scores, require_same_questions
from grounding_eval.statistics import Clustering, Estimate, holm, judge, paired_estimate

FEW_SEEDS = {
    1: "With one seed, training noise is unmeasured: the intervals cover the choice of items only.",
    2: "Two seeds measure training noise poorly: the 95% intervals can cover as little as 91%. Use three or more.",
}


@dataclass(frozen=True)
class Part:
    """A subset of a task, with each arm's [seeds, rows] values."""

    task: str
    subset: str
    items: int
    clustering: Clustering
    metric: str  # acc, or logprob for a task that has no right answers
    values: dict[str, np.ndarray]
    logprobs: dict[str, np.ndarray] | None
    constant: np.ndarray | None  # [rows], for a probe about single objects


def _parts(arms: Mapping[str, Sequence[Scores]]) -> Iterator[Part]:
    first = next(iter(arms.values()))[0]
    for task, rows in first.tasks.items():
        accuracy, logprobs = (_column(arms, task, column) for column in ("correct", "logprob"))
        if not (values := accuracy or logprobs):
            continue
        names = rows["cluster"].unique()
        names = pc.unique(pc.drop_null(pa.concat_arrays([names, rows["partner"].unique()])))
        clusters, partners = (
            pc.index_in(column, names).to_numpy()
            for column in (rows["cluster"], pc.coalesce(rows["partner"], rows["cluster"]))
        )
        for subset, keep in _subsets(rows).items():
            kept = {arm: value[:, keep] for arm, value in values.items()}
            kept_logprobs = {arm: value[:, keep] for arm, value in logprobs.items()} if accuracy and logprobs else None
            items, clustering = len(rows["item"].filter(keep).unique()), Clustering(clusters[keep], partners[keep])
            metric, constant = "acc" if accuracy else "logprob", _best_constant(rows["right_choices"].filter(keep))
            yield Part(task, subset, items, clustering, metric, kept, kept_logprobs, constant)


def _subsets(rows: pa.Table) -> dict[str, np.ndarray]:
    kinds: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(rows), False))
    stated, pictured = (rows[name].combine_chunks().dictionary_encode("encode") for name in ("subset", "pictured"))
    for (s, subset), (p, shown) in product(*(enumerate(own.dictionary.to_pylist()) for own in (stated, pictured))):
        for name in subsets_of(subset, shown):
            kinds[name] |= (stated.indices.to_numpy() == s) & (pictured.indices.to_numpy() == p)
    return {name: kinds[name] for name in sorted(kinds, key=lambda name: (name != "all", name)) if kinds[name].any()}


def _best_constant(right_choices: pa.ChunkedArray) -> np.ndarray | None:
    """Whether each row is answered by the one choice that answers the most."""
    if right_choices.null_count:
        return None
    right = right_choices.to_numpy()[:, None] >> np.arange(63) & 1
    return right[:, right.sum(0).argmax()]


def _column(arms: Mapping[str, Sequence[Scores]], task: str, column: str) -> dict[str, np.ndarray] | None:
    """None unless every run has it."""
    found: dict[str, Any] = {arm: [run.values(task, column) for run in runs] for arm, runs in arms.items()}
    complete = all(values is not None for runs in found.values() for values in runs)
    return {arm: np.stack(runs) for arm, runs in found.items()} if complete else None


def analyze(
    arms: Mapping[str, Sequence[Scores]],
    controls: Mapping[str, Sequence[str]],
    settings: Verdict,
    references: Sequence[str] = (),
) -> dict[str, Any]:
    """An arm's runs are in seed order; an arm with one run is paired with every seed.

    Each arm of `controls` must beat all that it lists. Contrasts with `references` are shown and decide nothing.
    """
    first, *others = (run for runs in arms.values() for run in runs)
    for other in others:
        require_same_questions(first, other)
    parts = list(_parts(arms))
    if not parts:
        raise GroundingError(f"{first.folder} has no task with a score for each item, so nothing can be compared.")
    contrasts, verdicts = [], []
    for arm, own in controls.items():
        by_control = {name: _contrasts(parts, arm, name, settings) for name in dict.fromkeys([*own, *references])}
        for number, part in enumerate(parts):
            contrasts += [found[number] | {"is_control": name in own} for name, found in by_control.items()]
            each = {by_control[name][number]["verdict"] for name in own}
            verdict = each.pop() if len(each) == 1 else "inconclusive"
            verdicts.append({"task": part.task, "subset": part.subset, "arm": arm, "verdict": verdict})
    seeds = max(map(len, arms.values()))
    return {
        "seeds": seeds,
        "primary": settings.primary,
        "margin": settings.margin,
        "target_effect": settings.target_effect,
        "notes": [FEW_SEEDS[seeds]] if seeds in FEW_SEEDS else [],
        "verdicts": verdicts,
        "contrasts": contrasts,
        "scores": [score for part in parts for score in _scores(part, first)],
    }


def _scores(part: Part, first: Scores) -> Iterator[dict[str, Any]]:
    baselines = first.summary.get("tasks", {}).get(part.task, {}).get("baselines", {}).get(part.subset, {})
    for arm, values in part.values.items():
        where = {"task": part.task, "subset": part.subset, "arm": arm, "metric": part.metric, "items": part.items}
        means = {"mean": float(values.mean()), "by_seed": values.mean(1).tolist()}
        score = where | means | {name: baselines.get(name) for name in ("chance", "constant")}
        if part.constant is not None:
            over = _describe(paired_estimate(values - part.constant, part.clustering), 1, Verdict())
            score |= {
                f"over_constant{end}": over[key] for end, key in (("", "delta"), ("_low", "low"), ("_high", "high"))
            }
        yield score


def _contrasts(parts: list[Part], arm: str, control: str, settings: Verdict) -> list[dict[str, Any]]:
    def judged(chosen: dict[int, tuple[dict[str, np.ndarray], bool]]) -> dict[int, dict[str, Any]]:
        estimates = {
            n: paired_estimate(v[arm] - v[control], parts[n].clustering, acc) for n, (v, acc) in chosen.items()
        }
        secondary = [n for n in chosen if parts[n].task != settings.primary]
        adjusted = dict(zip(secondary, holm([estimates[n].p for n in secondary]), strict=True))
        return {
            n: _describe(estimate, adjusted.get(n, estimate.p), settings if chosen[n][1] else None)
            for n, estimate in estimates.items()
        }

    main = judged({n: (part.values, part.metric == "acc") for n, part in enumerate(parts)})
    logprob = judged({n: (part.logprobs, False) for n, part in enumerate(parts) if part.logprobs})
    return [
        {"task": part.task, "subset": part.subset, "arm": arm, "control": control, "metric": part.metric}
        | main[n]
        | {"clusters": part.clustering.count, "logprob": logprob.get(n)}
        for n, part in enumerate(parts)
    ]


def _describe(estimate: Estimate, adjusted_p: float, accuracy_settings: Verdict | None) -> dict[str, Any]:
    """The margin and the target effect are in accuracy, so a log-probability has neither."""
    delta, half, noise = estimate.delta, estimate.half_width, estimate.noise
    bound = 1.0 if accuracy_settings else np.inf
    return {
        "delta": delta,
        "low": None if half is None else max(delta - half, -bound),
        "high": None if half is None else min(delta + half, bound),
        "verdict": judge(estimate, adjusted_p, accuracy_settings.margin if accuracy_settings else 0),
        "p": estimate.p,
        "p_adjusted": adjusted_p,
        "detectable": noise.detectable if noise else None,
        "seeds_needed": noise.seeds_to_detect(accuracy_settings.target_effect) if noise and accuracy_settings else None,
    }


def compare(
    arm: Sequence[StrPath] | StrPath,
    control: Sequence[StrPath] | StrPath,
    *,
    primary: str | None = None,
    margin: float = Verdict().margin,
) -> dict[str, Any]:
    """The verdict from folders that hold `scores.jsonl`, one a seed. Without `primary`, all tasks are corrected."""
    if not 0 <= margin <= 1:
        raise UsageError(f"The margin is a difference in accuracy from 0 to 1, such as 0.02, and not {margin}.")
    sides = {"arm": _read_side(arm), "control": _read_side(control)}
    ours, theirs = sides.values()
    if len(ours) != len(theirs) and min(len(ours), len(theirs)) > 1:
        raise UsageError(
            f"Runs are paired by seed, and there are {len(ours)} of the arm and {len(theirs)} of the control. "
            "Give as many of each, or a single reference model."
        )
    seeds = [[run.summary.get("seed") for run in runs] for runs in sides.values()]
    if all(None not in side for side in seeds) and set(seeds[0]) == set(seeds[1]) and len(set(seeds[0])) == len(ours):
        sides = {name: sorted(runs, key=lambda run: run.summary["seed"]) for name, runs in sides.items()}
    tasks = list(ours[0].tasks)
    if primary is not None and primary not in tasks:
        raise UsageError(f"The scores have no task '{primary}'. {suggestion(primary, tasks)}")
    settings = Verdict(primary=primary or (tasks[0] if len(tasks) == 1 else None), margin=margin)
    result = analyze(sides, {"arm": ["control"]}, settings)
    if len(ours) != len(theirs):
        result["notes"].append("One side has a single run, so its training noise is unmeasured.")
    return result | {"folders": {name: [str(run.folder) for run in runs] for name, runs in sides.items()}}


def _read_side(folders: Sequence[StrPath] | StrPath) -> list[Scores]:
    paths = list(map(Path, as_strings(folders)))
    if not paths:
        raise UsageError("Give at least one folder of scores for the arm and one for the control.")
    runs = [read_scores(path) for path in paths]
    seen: dict[object, Path] = {}
    for run in runs:
        model = run.summary.get("weights") or run.folder.resolve()
        if model in seen:
            raise GroundingError(
                f"{seen[model]} and {run.folder} are one model's scores, and counting it twice would hide the "
                "training noise. Give each seed once."
            )
        seen[model] = run.folder
    return runs
