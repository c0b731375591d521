"""`compare`: the contrasts and the verdict between two sets of stored scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from grounding.analysis.audits import unshared
from grounding.analysis.records import Analysis
from grounding.analysis.study import read_run_scores, source_run
from grounding.analysis.verdicts import Evidence
from grounding.config.sections.evaluation import Metric, Subset, Verdict
from grounding.run_folder import read_run_config, read_trained, run_differences
from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import StrPath, as_strings
from grounding_datasets.common.secrets import without_secrets_in
from grounding_eval.scores import Scores, require_same_tasks

_MOST_DIFFERENCES = 5


@dataclass
class _Side:
    """One model, or the seeds of one way to train a model."""

    runs: list[Scores]
    notes: list[str]

    @property
    def seeds(self) -> list[int | None]:
        return [run.summary.get("seed") for run in self.runs]

    @property
    def is_fixed(self) -> bool:
        """Whether it is one given model, and not one draw from a training."""
        return self.seeds == [None]

    @property
    def name(self) -> str:
        first = self.runs[0]
        if run := source_run(first):
            name = f"{next(iter(read_run_config(run).arms))} in {run}"
        else:
            name = first.summary.get("model") or str(first.folder)
        return name if len(self.runs) == 1 else f"{name} and its other seeds ({len(self.runs)} in all)"


def compare(
    arm: Sequence[StrPath] | StrPath,
    control: Sequence[StrPath] | StrPath,
    *,
    primary: str | None = None,
    subset: str = "all",
    metric: str = "acc",
    margin: float = Verdict().margin,
) -> dict[str, Any]:
    """The verdict from folders that hold `scores.jsonl`, one a seed, on the tasks that both sides have.

    All but the `subset` of the `primary` task is corrected for multiple tests. `metric` is the measure that decides.
    """
    if not 0 <= margin <= 1:
        raise UsageError(f"The margin is a difference in accuracy from 0 to 1, such as 0.02, and not {margin}.")
    for what, name, known in (("subset", subset, get_args(Subset)), ("metric", metric, get_args(Metric))):
        if name not in known:
            raise UsageError(f"There is no {what} '{name}'. {suggestion(name, known)}")
    sides = {"arm": _read_side(arm), "control": _read_side(control)}
    ours, theirs = sides.values()
    _pair_by_seed(ours, theirs)
    tasks = [task for task in ours.runs[0].tasks if task in theirs.runs[0].tasks]
    if not tasks:
        raise GroundingError(f"{ours.name} and {theirs.name} have no task in common. Score both on the same tasks.")
    if primary is not None and primary not in tasks:
        raise UsageError(f"The two sides do not both have the task '{primary}'. {suggestion(primary, tasks)}")
    primary = primary or (tasks[0] if len(tasks) == 1 else None)
    evidence = Evidence(
        {name: [run.only(tasks) for run in side.runs] for name, side in sides.items()},
        Verdict.model_validate({"primary": primary, "subset": subset, "metric": metric, "margin": margin}),
        fixed=[name for name, side in sides.items() if side.is_fixed],
        matched=not (unmatched := _unmatched(ours, theirs)),
    )
    result = evidence.analyze({"arm": ["control"]})
    _require_the_headline(result)
    left_out = [task for side in (ours, theirs) for task in side.runs[0].tasks if task not in tasks]
    result["notes"] += [*unmatched, *ours.notes, *theirs.notes, *_what_is_compared(ours, theirs, left_out, result)]
    names = {name: side.name for name, side in sides.items()}
    folders = {name: [str(run.folder) for run in side.runs] for name, side in sides.items()}
    return without_secrets_in({**result, "left_out": left_out, "names": names}) | {"folders": folders}


def _read_side(folders: Sequence[StrPath] | StrPath) -> _Side:
    paths = list(map(Path, as_strings(folders)))
    if not paths:
        raise UsageError("Give at least one folder of scores for the arm and one for the control.")
    runs = list(map(read_run_scores, paths))
    require_same_tasks(runs)
    seen: dict[object, Path] = {}
    for run in runs:
        model = run.summary.get("weights") or run.folder.resolve()
        if model in seen:
            raise GroundingError(
                f"{seen[model]} and {run.folder} are one model's scores, and counting it twice would hide the "
                "training noise. Give each seed once."
            )
        seen[model] = run.folder
    return _Side(runs, list(dict.fromkeys(note for other in runs[1:] for note in _require_seeds(runs[0], other))))


def _require_seeds(first: Scores, other: Scores) -> list[str]:
    """Refuse two models that are not seeds of one training. Returns a note on each library whose version differs."""
    both = f"{first.folder} and {other.folder}"
    if any("model" in run.summary and run.summary.get("seed") is None for run in (first, other)):
        raise GroundingError(
            f"{both} hold different models, and nothing records that they are seeds of one training. Compare one "
            "model at a time, or use `grounding table`. If they are seeds, write each one's `seed` in its scores.json."
        )
    runs = source_run(first), source_run(other)
    differences = run_differences(runs[0], runs[1]) if runs[0] and runs[1] else []
    if changes := [change for change in differences if not change.startswith("versions.")]:
        raise GroundingError(
            f"{both} are not seeds of one training: {'; '.join(changes[:3])}. Give each side the runs of one arm."
        )
    if first.summary.get("seed") is not None and first.summary["seed"] == other.summary.get("seed"):
        raise GroundingError(f"{both} have the same seed, which would hide the training noise. Give each seed once.")
    return [f"The seeds of one side differ: {change}." for change in differences]


def _pair_by_seed(ours: _Side, theirs: _Side) -> None:
    if len(ours.runs) != len(theirs.runs) and min(len(ours.runs), len(theirs.runs)) > 1:
        raise UsageError(
            f"Runs are paired by seed, and there are {len(ours.runs)} of the arm and {len(theirs.runs)} of the "
            "control. Give as many of each, or a single reference model."
        )
    if None not in ours.seeds and set(ours.seeds) == set(theirs.seeds):
        for side in (ours, theirs):
            side.runs.sort(key=lambda run: run.summary["seed"])


def _unmatched(ours: _Side, theirs: _Side) -> list[str]:
    """A note if the sides are arms of one config, and fail the check that a study's report would make."""
    runs = [[run for run in map(source_run, side.runs) if run] for side in (ours, theirs)]
    if ours.seeds != theirs.seeds or None in ours.seeds or any(len(side) < len(ours.runs) for side in runs):
        return []
    if any(not change.startswith(("arms.", "versions.")) for change in run_differences(runs[0][0], runs[1][0])):
        return []
    arms = [(read_run_config(side[0]), list(map(read_trained, side))) for side in runs]
    missing = unshared(arms[0][0], [(config.arm, records) for config, records in arms])
    return [f"The arms of a seed do not share {'; '.join(missing)}, so there is no verdict."] if missing else []


def _require_the_headline(result: Analysis) -> None:
    """A measure or a subset that was asked for must be there, or another would be taken for it."""
    scores = [score for score in result["scores"] if result["primary"] in (None, score["task"])]
    where = result["primary"] or "any task"
    if result["metric"] != "acc" and not any(score["metric"] == result["metric"] for score in scores):
        raise UsageError(f"The two sides do not both have {result['metric']} for {where}. Choose another metric.")
    if result["subset"] != "all" and not any(score["subset"] == result["subset"] for score in scores):
        raise UsageError(f"The scores have no {result['subset']} items of {where}. Choose another subset.")


def _what_is_compared(ours: _Side, theirs: _Side, left_out: list[str], result: Analysis) -> Iterator[str]:
    yield f"The arm is {ours.name}, and the control is {theirs.name}."
    if ours.is_fixed and theirs.is_fixed:
        yield (
            "A verdict is about these two models alone: `helps` means that the first scores higher. Training noise is "
            "unmeasured, so it says nothing about the way in which either was trained."
        )
    elif ours.is_fixed or theirs.is_fixed:
        yield "One side is a single given model, so its training noise is unmeasured."
    runs = source_run(ours.runs[0]), source_run(theirs.runs[0])
    differences = run_differences(runs[0], runs[1]) if runs[0] and runs[1] else []
    if changes := [change for change in differences if not change.startswith("arms.")]:
        more = f"; and {len(changes) - _MOST_DIFFERENCES} more" if len(changes) > _MOST_DIFFERENCES else ""
        yield f"From the arm to the control, more than the arm differs: {'; '.join(changes[:_MOST_DIFFERENCES])}{more}."
    if left_out:
        yield f"Left out, because only one side has them: {', '.join(left_out)}."
    for task, portion in result["partial"].items():
        yield f"{task} rests on {portion['items']:,} of its {portion['whole_items']:,} items."
