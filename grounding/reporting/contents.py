"""Collects what the report says from a study's folder."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from grounding.analysis.audits import Curves
from grounding.analysis.study import JudgedStudy, judge_study
from grounding.config.schema import READOUTS
from grounding.reporting.answer import word_answer
from grounding.run_folder import read_questions
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.secrets import without_secrets, without_secrets_in
from grounding_eval.scores import Scores, column_of

REPORT_FORMAT = 2
_OTHER_MEASURES = ["acc", "acc_norm", "acc_prior", "acc_paired", "acc_single", "prompt_spread", "spearman"]
_OTHER_MEASURES += ["perplexity", "word_perplexity", "bits_per_byte", "truncated"]
_OTHER_MEASURES += [f"acc_{name}{part}" for name in READOUTS for part in ("", "_unstated")]


@dataclass
class Appendix:
    """What is too bulky for `report.json`."""

    items: list[dict[str, Any]]
    curves: Curves
    examples: list[dict[str, str]]
    config: str


def gather(folder: Path, photos: bool = True) -> tuple[dict[str, Any], Appendix]:
    """The contents of `report.json`, and the rest of the page. Neither holds a secret or the home folder's path."""
    study = judge_study(folder)
    config, inputs, analysis = study.config, study.inputs, study.analysis
    try:
        wording = {(row["task"], row["item"]): (row["text"], row["answer"]) for row in read_questions(folder)}
    except (GroundingError, KeyError, TypeError):
        wording = {}
        analysis["notes"].append(
            "questions.jsonl is damaged, so items lack their text. Run the study again to mend it."
        )
    metrics = {score["task"]: score["metric"] for score in analysis["scores"]}
    contents = {
        "format": REPORT_FORMAT,
        "verdict": study.headline.verdict,
        "answer": word_answer(study.headline, analysis, config),
        "against_best": study.headline.against_best,
        **analysis,
        "arms": {name: arm.model_dump() for name, arm in config.arms.items()},
        "seed_list": study.seeds,
        "measures": list(_measures(study.scores, metrics)),
        "held_out": {arm: _held_out(runs) for arm, runs in study.records.items() if "caption_loss" in runs[0]},
        "audits": study.audits,
        "leaks": [{key: value for key, value in leak.items() if key != "counts"} for leak in inputs["leaks"]],
        "scoring": next(iter(study.scores.values()))[0].summary["scoring"],
        "data": inputs["data"],
        "digests": inputs["digests"],
        "versions": inputs["versions"],
    }
    items = [row for name, arm in config.arms.items() if arm.controls for row in _changed_items(study, name, wording)]
    examples = list(map(_public_example, inputs["examples"])) if photos else []
    return without_secrets_in(contents), Appendix(items, study.curves, examples, without_secrets(config.to_yaml()))


def _public_example(example: dict[str, str]) -> dict[str, str]:
    """A training pair without the comment that a stored thumbnail may have inherited from its photo."""
    image, jpeg = Image.open(io.BytesIO(base64.b64decode(example["jpeg"])), formats=["JPEG"]), io.BytesIO()
    image.info.clear()
    image.save(jpeg, "JPEG", quality="keep")
    return {"caption": without_secrets(example["caption"]), "jpeg": base64.b64encode(jpeg.getvalue()).decode()}


def _measures(scores: dict[str, list[Scores]], deciding: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Means over seeds of the figures that get no verdict."""

    def flat(summary: dict[str, Any]) -> dict[str, float]:
        groups = {f"{name} items": value for name, value in summary.get("groups", {}).items()}
        names = [*_OTHER_MEASURES, *summary.get("measures", [])]  # A task of lm-evaluation-harness lists its own.
        shown = {name: summary[name] for name in names if name in summary} | groups
        return {name: value for name, value in shown.items() if name not in ("stated items", "unstated items")}

    for task in next(iter(scores.values()))[0].tasks:
        found = {arm: [flat(run.summary["tasks"][task]) for run in runs] for arm, runs in scores.items()}
        for measure in dict.fromkeys(name for runs in found.values() for name in runs[0]):
            means = {
                arm: fmean(run[measure] for run in runs) if all(measure in run for run in runs) else None
                for arm, runs in found.items()
            }
            if measure != deciding.get(task) and (measure != "truncated" or any(means.values())):
                yield {"task": task, "measure": measure, "means": means}


def _held_out(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Means over seeds of the figures on held-out pairs."""

    def mean(values: list[Any]) -> Any:
        if not isinstance(values[0], dict):
            return fmean(values)
        return {key: mean([value[key] for value in values]) for key in values[0] if all(key in v for v in values)}

    return mean([{key: run[key] for key in ("caption_loss", "retrieval") if key in run} for run in runs])


def _changed_items(
    study: JudgedStudy, arm: str, wording: dict[tuple[str, str], tuple[str, str]]
) -> Iterator[dict[str, Any]]:
    """Items on which the arm beat every control (fixed) or lost to every control (broke), largest change first."""
    for task, metric in {score["task"]: score["metric"] for score in study.analysis["scores"]}.items():
        if not metric.startswith("acc"):
            continue
        rows, names = study.scores[arm][0].tasks[task], (arm, *study.config.arms[arm].controls)
        items, first, codes = np.unique(rows["item"].to_numpy(), return_index=True, return_inverse=True)
        by_run: list[Any] = [[run.values(task, column_of(metric)) for run in study.scores[name]] for name in names]
        accuracy, *others = (np.bincount(codes, np.mean(runs, axis=0)) / np.bincount(codes) for runs in by_run)
        nearest = np.clip(accuracy, np.min(others, axis=0), np.max(others, axis=0))
        change, subsets = (accuracy - nearest).round(9), rows["subset"].to_numpy()[first]
        for number in np.argsort(-abs(change), kind="stable")[: np.count_nonzero(change)].tolist():
            text, right = wording.get((task, items[number]), ("", ""))
            yield {
                "task": without_secrets(task),
                "item": items[number],
                "subset": subsets[number] or "all",
                "arm": arm,
                "change": "fixed" if change[number] > 0 else "broke",
                "text": without_secrets(text),
                "answer": without_secrets(right),
                "accuracy": float(accuracy[number]),
                "nearest_control": float(nearest[number]),
            }
