"""What a trained readout may learn from: never an object that it is asked about.

The folds stand in a ring, and each learns from the half of the ring that follows it. In ordinary cross-validation two
folds learn from each other, which ties their errors together and makes intervals too narrow.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import digest
from grounding_eval.questions import Question, Task
from grounding_eval.selecting import half, object_key

FOLDS = {"probe": 5, "tuned": 3}  # odd, so that no two folds face each other


@lru_cache(2**16)
def fold_of(subject: str, folds: int) -> int:
    return int(digest("fold", subject), 16) % folds


def teaching_folds(fold: int, folds: int) -> set[int]:
    return {(fold + step) % folds for step in range(1, folds // 2 + 1)}


def _subjects(question: Question) -> set[str]:
    """What a question is about: its objects, however they are spelled, or else its cluster."""
    return set(map(object_key, question.objects)) or {question.cluster}


def _all_subjects(questions: list[Question]) -> set[str]:
    return {subject for question in questions for subject in _subjects(question)}


def _fold(question: Question, folds: int) -> int | None:
    """None for a comparison of objects from two folds."""
    found = {fold_of(subject, folds) for subject in _subjects(question)}
    return found.pop() if len(found) == 1 else None


def splits(task: Task) -> Iterator[tuple[list[Question], list[Question]]]:
    """For each fold, the questions to learn from and those to report."""
    for train, reported in _ring(task) if task.folds > 1 else [(task.train, task.questions)]:
        if leaked := _all_subjects(train) & _all_subjects(reported):
            raise GroundingError(f"{task.name} would learn from '{min(leaked)}' and be asked about it. Report this.")
        if reported and not train:
            raise UsageError(f"{task.name} has too few other objects to learn from. Use a larger task, or all of it.")
        if reported:
            yield train, reported


def _ring(task: Task) -> Iterator[tuple[list[Question], list[Question]]]:
    train, reported = ([(q, _fold(q, task.folds)) for q in part] for part in (task.train, task.questions))
    for fold in range(task.folds):
        teachers = teaching_folds(fold, task.folds)
        yield [q for q, place in train if place in teachers], [q for q, place in reported if place == fold]


def with_readouts(wholes: list[Task], readout: str, part: str | None) -> list[Task]:
    """The tasks, or their `dev` or `test` parts, with what their readout learns from.

    Tuned tasks about objects get one training set, so that one tuning serves them all.
    """
    wholes = [_as_read(task, readout) for task in wholes]
    sharing = [task for task in wholes if readout == "tuned" and task.questions[0].objects and not task.train]
    shared = _training_set(sharing, part)
    tasks = []
    for whole in wholes:
        task = half(whole, part) if part else whole
        if whole.train:
            subjects, asked = _all_subjects(whole.questions), {question.requests for question in whole.questions}
            train = [q for q in whole.train if subjects.isdisjoint(_subjects(q)) and q.requests not in asked]
        else:
            train = shared if any(whole is other for other in sharing) else _training_set([whole], part)
        folds = 1 if whole.train or part == "test" else FOLDS[readout]
        questions = [question for question in task.questions if _fold(question, folds) is not None]
        tasks.append(replace(task, questions=questions, train=train, readout=readout, folds=folds))
    return tasks


def _training_set(tasks: list[Task], part: str | None) -> list[Question]:
    """A half learns from dev objects alone, and not from one that a test half has under another spelling."""
    if part:
        held_out = _all_subjects([question for task in tasks for question in half(task, "test").questions])
        questions = [q for task in tasks for q in half(task, "dev").questions if held_out.isdisjoint(_subjects(q))]
    else:
        questions = [question for task in tasks for question in task.questions]
    # The order in which tasks are named, and a task that is named twice, change nothing.
    distinct = {(q.requests, q.label, q.item, q.group or ""): q for q in questions}
    return [distinct[key] for key in sorted(distinct)]


def _as_read(task: Task, readout: str) -> Task:
    if task.kind not in ("choice", "pairs"):
        raise UsageError(f"{task.name} is not possible: a trained readout is for multiple-choice tasks.")
    if readout == "tuned":
        return task
    if not all(len(question.objects) == 1 or question.values for question in task.questions + task.train):
        raise UsageError(
            f"{task.name} is not possible: a probe needs questions about one named object, or a comparison of two. "
            "Use :tuned."
        )
    # A probe reads no prompt, so one wording of each item is enough.
    first = {question.item: question.prompt.split("/")[0] for question in reversed(task.questions)}
    return replace(task, questions=[q for q in task.questions if q.prompt.split("/")[0] == first[q.item]])
