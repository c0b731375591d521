"""Trained readouts: a linear probe on a model's states, and its answers in words after a short tuning."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from grounding_eval.questions import Task
from grounding_eval.readouts.folds import splits

if TYPE_CHECKING:
    from grounding_eval.readouts.probe import Probe
    from grounding_eval.readouts.tuning import Tuner


def require_possible(tasks: Iterable[Task], lm: Any) -> None:
    """Refuse a tuned task for a model that cannot answer in words. Any model has states for a probe."""
    for task in tasks:
        if task.readout == "tuned":
            from grounding_eval.readouts.tuning import require_tunable

            require_tunable(lm, task.name)


class Readouts:
    """Answers the trained tasks of one model, and shares states and tunings between them."""

    def __init__(self, scorer: Any, seed: int) -> None:
        self._scorer, self._seed = scorer, seed
        self._readers: dict[str, Probe | Tuner] = {}

    def scores(self, task: Task) -> list[np.ndarray]:
        """For each question, a score for each choice."""
        reader = self._reader(task)
        answers: dict[int, np.ndarray] = {}
        for train, reported in splits(task):
            answers.update(zip(map(id, reported), reader.answer(train, reported), strict=True))
        return [answers[id(question)] for question in task.questions]

    def _reader(self, task: Task) -> "Probe | Tuner":
        # Imported late: reports are made without torch, and probes need no PEFT.
        if task.readout == "probe" and "probe" not in self._readers:
            from grounding_eval.readouts.probe import Probe

            self._readers["probe"] = Probe(self._scorer)
        if task.readout == "tuned" and "tuned" not in self._readers:
            from grounding_eval.readouts.tuning import Tuner

            require_possible([task], self._scorer.lm)
            self._readers["tuned"] = Tuner(self._scorer, self._seed)
        return self._readers[str(task.readout)]
