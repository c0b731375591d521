"""How often the 95% interval of a difference between two arms covers the truth, when both are read by a trained probe.

    python benchmarks/readout_coverage.py [--trials 1000] [--objects 240]

Each trial draws new objects, so the truth is the mean difference over samples of both training and reported objects.
The arms have no seed noise, which would widen the interval. Ordinary cross-validation is shown for comparison.
"""

import argparse
from collections.abc import Iterator

import numpy as np

from grounding_eval.questions import Question, Task, continuations
from grounding_eval.readouts.folds import FOLDS, fold_of, splits, with_readouts
from grounding_eval.readouts.probe import fit_and_answer
from grounding_eval.selecting import object_key
from grounding_eval.statistics import Clustering, paired_estimate
from grounding_eval.tasks.ratings import Scale, comparisons

WIDTH, ANSWERS = 128, ("red", "green", "blue", "yellow")
SIGNALS = {"nothing to find": (0.0, 0.0), "weak": (1.2, 0.8), "strong": (3.0, 2.0)}  # in the arm, and in the control
Split = tuple[list[Question], list[Question]]


def draw_task(kind: str, names: list[str], rng: np.random.Generator) -> tuple[Task, np.ndarray]:
    """A task, and the objects' true properties [objects, dimensions]."""
    if kind == "pairs":
        ratings = rng.normal(size=(len(names), 1))
        scale = Scale("size", dict(zip(names, ratings[:, 0].tolist(), strict=True)))
        return Task(kind, list(comparisons([scale], "probe"))), ratings
    labels = rng.integers(len(ANSWERS), size=len(names))
    questions = [
        Question(name, name, ANSWERS, continuations(name, ANSWERS), label, objects=(name,))
        for name, label in zip(names, labels.tolist(), strict=True)
    ]
    return Task(kind, questions), 1.5 * np.eye(len(ANSWERS))[labels]


def cross_validation(task: Task) -> Iterator[Split]:
    placed = [(q, fold_of(object_key(q.objects[0]), FOLDS["probe"])) for q in task.questions]
    for fold in range(FOLDS["probe"]):
        yield [q for q, place in placed if place != fold], [q for q, place in placed if place == fold]


def designs(task: Task) -> dict[str, list[Split]]:
    ring, test = (list(splits(with_readouts([task], "probe", part)[0])) for part in (None, "test"))
    return {"ring of folds": ring, "dev to test": test, "cross-validation": list(cross_validation(task))}


def estimate(arms: list[dict[str, np.ndarray]], folds: list[Split]) -> tuple[float, float]:
    questions = [question for _, reported in folds for question in reported]
    labels = np.array([question.label for question in questions])
    right = [np.concatenate([fit_and_answer(arm, *fold) for fold in folds]).argmax(1) == labels for arm in arms]
    clustering = Clustering([q.cluster for q in questions], [q.partner or q.cluster for q in questions], trained=True)
    found = paired_estimate(np.subtract(*right, dtype=float)[None], clustering)
    return found.delta, found.half_width or np.inf


def coverage(kind: str, signals: tuple[float, float], objects: int, trials: int) -> dict[str, tuple[float, float]]:
    """For each design, the true difference and the share of intervals that hold it."""
    rng, names = np.random.default_rng(0), [f"thing{number}" for number in range(objects)]
    found: dict[str, list[tuple[float, float]]] = {}
    for _ in range(trials):
        task, properties = draw_task(kind, names, rng)
        shared, arms = rng.normal(size=(objects, WIDTH)), []
        for signal in signals:
            states = 0.8 * shared + 0.6 * rng.normal(size=shared.shape)
            # Over many features, as in an LM: standardizing would undo a signal that sat in one.
            states += signal * np.tile(properties, WIDTH // properties.shape[1]) * (properties.shape[1] / WIDTH) ** 0.5
            arms.append(dict(zip(names, states, strict=True)))
        for design, folds in designs(task).items():
            found.setdefault(design, []).append(estimate(arms, folds))
    results = {}
    for design, estimates in found.items():
        deltas, half_widths = np.array(estimates).T
        results[design] = float(deltas.mean()), float((abs(deltas - deltas.mean()) <= half_widths).mean())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--objects", type=int, default=240)
    options = parser.parse_args()
    for kind in ("classes", "pairs"):
        for name, signals in SIGNALS.items():
            for design, (truth, covered) in coverage(kind, signals, options.objects, options.trials).items():
                print(
                    f"{kind:8} {name:16} {design:17} difference {100 * truth:+5.1f}  covered {covered:.1%}", flush=True
                )


if __name__ == "__main__":
    main()
