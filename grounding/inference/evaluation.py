"""Using a finished model, ours or any Hugging Face LM, on text alone: `evaluate` and `ask`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from grounding.config.schema import READOUTS
from grounding.data.sources import planted_world
from grounding.run_folder import (
    MODEL,
    is_ours,
    planned_runs,
    read_run_config,
    read_trained,
    run_path,
    sole_writer,
)
from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import StrPath, as_strings, write_jsonl
from grounding_datasets.common.logs import log
from grounding_datasets.tables import read_rows
from grounding_eval.grading import grade
from grounding_eval.questions import Task, continuations
from grounding_eval.scores import QUESTIONS, ROWS, SUMMARY, question_texts, read_summary, write_scores
from grounding_eval.tasks import load_tasks

if TYPE_CHECKING:
    from grounding_eval.scoring.base import BaseScorer


class OpenModel:
    """A run folder, a model folder or a hub id. The weights load on first use."""

    def __init__(self, model: StrPath, device: str = "auto", plain: bool = False) -> None:
        self.name = self._source = str(model)
        self._device, self._plain = device, plain
        self.config = None
        if is_ours(Path(model)):
            read_trained(Path(model))
            self.config, self._source = read_run_config(Path(model)), str(Path(model) / MODEL)

    @cached_property
    def _loaded(self) -> tuple["BaseScorer", dict[str, Any]]:
        # Imported late, so that a faulty task file is named without the wait for torch.
        from grounding_encoders.hardware import choose_device, device_name, tune_for_inference
        from grounding_encoders.hub import weights_digest
        from grounding_encoders.text import load_language_model
        from grounding_encoders.tokenization import load_tokenizer
        from grounding_eval.scoring import scorer_for

        device, lm = choose_device(self._device), load_language_model(self._source)
        weights = weights_digest(lm)
        lm.to(device)
        if not self._plain:
            tune_for_inference(lm)
        scorer = scorer_for(lm, load_tokenizer(self._source), self._plain)
        return scorer, {"weights": weights, "scoring": scorer.settings() | {"device": device_name(device)}}

    @property
    def scorer(self) -> "BaseScorer":
        return self._loaded[0]

    def read_out(self, task: Task, wanted: Sequence[str]) -> dict[str, float]:
        """The accuracy under those of the wanted readouts that this model has."""
        if not wanted or not self.config:
            return {}
        from grounding.inference.readouts import read_out

        names = self.config.readouts(wanted)
        return read_out(task, names, *self._joint) if names else {}

    @cached_property
    def _joint(self) -> tuple[Any, Any]:
        from grounding.model.building import load_model
        from grounding_encoders.hardware import choose_device

        model, tokenizer, _ = load_model(Path(self.name))
        return model.to(choose_device(self._device)), tokenizer

    def describe(self) -> dict[str, Any]:
        seed = self.config.seed if self.config and self.config.arm.trained else None
        return {"model": self.name, "seed": seed, **self._loaded[1]}


def evaluate(
    model: StrPath,
    tasks: Sequence[StrPath] | StrPath,
    *,
    out: StrPath,
    limit: int | None = None,
    shots: int = 0,
    seed: int = 0,
    device: str = "auto",
    plain: bool = False,
    readouts: Sequence[str] = (),
) -> dict[str, Any]:
    """Score a model on text-only tasks. Tasks that `out` already holds for this model are kept and not redone."""
    opened, folder = OpenModel(model, device, plain), Path(out)
    loaded = load_tasks(as_strings(tasks), limit, shots, seed, planted_world(opened.config) if opened.config else None)
    for name in readouts:
        if name not in READOUTS:
            raise UsageError(f"There is no readout '{name}'. {suggestion(name, READOUTS)}")
        if not opened.config or not opened.config.readouts([name]):
            raise UsageError(f"The {name} readout needs a run trained with {' and '.join(sorted(READOUTS[name][0]))}.")
    if is_ours(folder):
        raise GroundingError(f"{folder} is a run or a study, whose scores must stay as they are. Choose another --out.")
    opened.scorer.require_possible(loaded)
    summary: dict[str, Any] = opened.describe() | {"tasks": {}}
    with sole_writer(folder):
        rows, texts = [], []
        if (folder / SUMMARY).exists() or (folder / ROWS).exists():
            stored = read_summary(folder)
            if stored.get("weights") != summary["weights"]:
                raise GroundingError(f"{folder} holds the scores of another model. Choose another --out.")
            summary["tasks"] = done = stored["tasks"]
            if clash := [
                task.name for task in loaded if task.name in done and done[task.name]["digest"] != task.digest
            ]:
                raise GroundingError(f"{folder} holds {clash[0]} with other items or shots. Choose another --out.")
            rows, texts = (_stored_rows(folder / name, done) for name in (ROWS, QUESTIONS))
        else:
            write_scores(folder, [], summary)
        for task in loaded:
            if task.name not in summary["tasks"]:
                log.info("Scoring %s", task.name)
                new_rows, summary["tasks"][task.name] = grade(task, opened.scorer)
                rows += new_rows
                texts += question_texts([task])
                write_jsonl(folder / QUESTIONS, texts)
                write_scores(folder, rows, summary)
            own = summary["tasks"][task.name]
            if more := opened.read_out(task, [name for name in readouts if f"acc_{name}" not in own]):
                own |= more
                write_scores(folder, rows, summary)
    return summary | {"tasks": {task.name: summary["tasks"][task.name] for task in loaded}}


def _stored_rows(path: Path, tasks: dict[str, Any]) -> list[dict[str, Any]]:
    """Rows of a task that the summary lacks are from a write that was cut short."""
    return [row.cells for row in read_rows(path, bool, "") if row.cells.get("task") in tasks] if tasks else []


def ask(
    models: Sequence[StrPath] | StrPath, question: str, choices: Sequence[str], *, device: str = "auto"
) -> dict[str, Any]:
    """Each model's probabilities among the choices. A study stands for its arms, each averaged over its seeds."""
    if len(set(choices)) < max(2, len(choices)) or not all(choice.strip() for choice in choices):
        raise UsageError("Give at least two choices, all different and none empty.")
    columns: dict[str, list[Path | str]] = {}
    for model in as_strings(models):
        study = Path(model)
        if is_ours(study) and (study / "runs").is_dir():
            for arm, seed in planned_runs(read_run_config(study)):
                columns.setdefault(f"{study.absolute().name}/{arm}", []).append(run_path(study, arm, seed))
        else:
            columns[model] = [model]

    def probabilities(model: Path | str) -> np.ndarray:
        scores = OpenModel(model, device).scorer.score(continuations(question.strip(), choices))
        logprobs = np.array([score.logprob for score in scores])
        return np.exp(logprobs - np.logaddexp.reduce(logprobs))

    answers = {
        name: np.mean([probabilities(model) for model in group], axis=0).tolist() for name, group in columns.items()
    }
    return {"question": question, "choices": list(choices), "probabilities": answers}
