"""Collects what the report says from a study's folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow.json

from grounding.analysis.audits import audit
from grounding.analysis.contrasts import analyze
from grounding.config.schema import READOUTS, WORLD, Config
from grounding.reporting.wording import answer
from grounding.run_folder import is_finished, read_inputs, read_metrics, read_run_config, read_trained, run_path
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.remote import without_secrets
from grounding_eval.scores import QUESTIONS, Scores, read_scores

REPORT_FORMAT = 1
_OTHER_MEASURES = ["acc_norm", "acc_prior", "acc_single", "prompt_spread", "spearman", "perplexity"]
_OTHER_MEASURES += ["word_perplexity", "bits_per_byte", "truncated"]
_OTHER_MEASURES += [f"acc_{name}{part}" for name in READOUTS for part in ("", "_unstated")]


@dataclass
class Appendix:
    """What is too bulky for `report.json`."""

    items: list[dict[str, Any]]
    curves: dict[str, list[list[dict[str, float]]]]  # arm, seed, logged step
    examples: list[dict[str, str]]
    config: str


def gather(study: Path) -> tuple[dict[str, Any], Appendix]:
    config, inputs = read_run_config(study), read_inputs(study)
    folders, seeds = finished_runs(study, config)
    scores = {arm: [read_scores(run) for run in runs] for arm, runs in folders.items()}
    records = {
        arm: [read_trained(run) | {"metrics": read_metrics(run)} for run in runs] for arm, runs in folders.items()
    }
    first = next(iter(scores.values()))[0]
    settings = config.verdict.model_copy(update={"primary": config.verdict.primary or next(iter(first.tasks))})
    controls = {name: arm.controls for name, arm in config.arms.items() if arm.controls}
    analysis = analyze(scores, controls, settings, [name for name, arm in config.arms.items() if not arm.trained])
    if unfinished := sorted(set(config.seeds) - set(seeds)):
        analysis["notes"].append(f"The seeds {unfinished} have not finished, and are left out.")
    audits = audit(config, inputs, records, analysis)
    conclusion = answer(analysis, config)
    if any(finding["status"] == "fail" for finding in audits):
        conclusion = {"verdict": "inconclusive", "answer": "The arms were not matched, so no verdict below is valid."}
    if any(source.path == WORLD for source in config.data.train):
        analysis["notes"].append("The planted world calibrates the instrument. It is no evidence about the real world.")
    contents = {
        "format": REPORT_FORMAT,
        **conclusion,
        **analysis,
        "arms": {name: arm.model_dump() for name, arm in config.arms.items()},
        "seed_list": seeds,
        "measures": list(_measures(scores)),
        "held_out": {arm: _held_out(runs) for arm, runs in records.items() if "caption_loss" in runs[0]},
        "audits": audits,
        "leaks": [{key: value for key, value in leak.items() if key != "counts"} for leak in inputs["leaks"]],
        "scoring": first.summary["scoring"],
        **{key: inputs[key] for key in ("data", "digests", "versions")},
    }
    items = [row for arm, own in controls.items() for row in _changed_items(study, scores, arm, own)]
    curves = {arm: [run["metrics"] for run in runs] for arm, runs in records.items() if config.arms[arm].trained}
    return contents, Appendix(items, curves, inputs["examples"], without_secrets(config.to_yaml()))


def finished_runs(study: Path, config: Config) -> tuple[dict[str, list[Path]], list[int]]:
    """Only seeds that every arm has finished, so that the runs stay paired."""

    def path(arm: str, seed: int) -> Path:
        return run_path(study, arm, seed if config.arms[arm].trained else min(config.seeds))

    if not any(arm.controls for arm in config.arms.values()):
        raise GroundingError(f"{study} is one run, not a study. Name the study's folder, or use `grounding compare`.")
    seeds = [seed for seed in config.seeds if all(is_finished(path(arm, seed)) for arm in config.arms)]
    if not seeds:
        raise GroundingError(f"No seed of {study} has finished in every arm. Run the study again to complete it.")
    return {arm: list(dict.fromkeys(path(arm, seed) for seed in seeds)) for arm in config.arms}, seeds


def _measures(scores: dict[str, list[Scores]]) -> Iterator[dict[str, Any]]:
    """Means over seeds of the figures that get no verdict."""

    def flat(summary: dict[str, Any]) -> dict[str, float]:
        groups = {f"{name} items": value for name, value in summary.get("groups", {}).items()}
        shown = {name: summary[name] for name in _OTHER_MEASURES if name in summary} | groups
        return {name: value for name, value in shown.items() if name not in ("stated items", "unstated items")}

    for task in next(iter(scores.values()))[0].tasks:
        found = {arm: [flat(run.summary["tasks"][task]) for run in runs] for arm, runs in scores.items()}
        for measure in dict.fromkeys(name for runs in found.values() for name in runs[0]):
            means = {
                arm: fmean(run[measure] for run in runs) if measure in runs[0] else None for arm, runs in found.items()
            }
            if measure != "truncated" or any(means.values()):
                yield {"task": task, "measure": measure, "means": means}


def _held_out(runs: list[dict[str, Any]]) -> dict[str, Any]:
    def mean(values: list[Any]) -> Any:
        return (
            {key: mean([value[key] for value in values]) for key in values[0]}
            if isinstance(values[0], dict)
            else fmean(values)
        )

    return {key: mean([run[key] for run in runs]) for key in ("caption_loss", "retrieval") if key in runs[0]}


def _changed_items(
    study: Path, scores: dict[str, list[Scores]], arm: str, controls: list[str]
) -> Iterator[dict[str, Any]]:
    """Items on which the arm beat every control (fixed) or lost to every control (broke), largest change first."""
    path = study / QUESTIONS
    texts = pyarrow.json.read_json(path).to_pydict() if path.exists() and path.stat().st_size else {}
    wording = {(task, item): rest for task, item, *rest in zip(*texts.values(), strict=True)}
    for task, rows in scores[arm][0].tasks.items():
        if rows["correct"].null_count:
            continue
        items, first, codes = np.unique(rows["item"].to_numpy(), return_index=True, return_inverse=True)
        by_run: list[Any] = [[run.values(task, "correct") for run in scores[name]] for name in (arm, *controls)]
        own, *others = (np.bincount(codes, np.mean(runs, axis=0)) / np.bincount(codes) for runs in by_run)
        nearest = np.clip(own, np.min(others, axis=0), np.max(others, axis=0))
        change, subsets = (own - nearest).round(9), rows["subset"].to_numpy()[first]
        for number in np.argsort(-abs(change), kind="stable")[: np.count_nonzero(change)].tolist():
            text, right = wording.get((task, items[number]), ("", ""))
            yield {
                "task": task,
                "item": items[number],
                "subset": subsets[number] or "all",
                "arm": arm,
                "change": "fixed" if change[number] > 0 else "broke",
                "text": text,
                "answer": right,
                "accuracy": float(own[number]),
                "nearest_control": float(nearest[number]),
            }
