"""Changes to how a task is asked: worked examples, wrong labels, or no context."""

import random
from collections import defaultdict
from dataclasses import replace

from grounding_datasets.common.errors import UsageError
from grounding_datasets.sampling import stream_seed
from grounding_eval.questions import Question, Request, Task, answered, continuations


def answers_only(task: Task) -> Task:
    """What the choices alone give away."""
    _require_choices(task)

    def bare(questions: list[Question]) -> list[Question]:
        return [replace(q, requests=continuations("", q.choices), neutral=()) for q in questions]

    return replace(task, questions=bare(task.questions), train=bare(task.train))


def with_examples(task: Task, pool: Task, shots: int, seed: int, random_labels: bool) -> Task:
    """Put `shots` solved questions before each, none from its own clusters. Every model gets the same ones."""
    if random_labels:
        _require_choices(task)
        if not shots:
            raise UsageError(f"{task.name} gives worked examples wrong labels, so it needs at least one shot.")
    if not shots or task.readout or task.harness or task.kind in ("perplexity", "similarity"):
        return task
    by_prompt = defaultdict(list)
    for question in pool.questions:
        by_prompt[question.prompt.split("/")[0]].append(question)
    questions = []
    for question in task.questions:
        rng = random.Random(stream_seed(seed, "examples", question.item, question.prompt))
        examples = _draw(question, by_prompt[question.prompt.split("/")[0]], shots, rng)
        if len(examples) < shots:
            raise UsageError(f"{task.name} has too few items in other clusters for {shots} shots. Ask for fewer.")
        labels = [rng.randrange(len(example.choices)) if random_labels else example.label for example in examples]
        lead = "".join(
            answered(example.requests[label]) + "\n\n" for example, label in zip(examples, labels, strict=True)
        )
        questions.append(
            replace(question, requests=_after(lead, question.requests), neutral=_after(lead, question.neutral))
        )
    return replace(task, questions=questions, shots=shots)


def _after(lead: str, requests: tuple[Request, ...]) -> tuple[Request, ...]:
    return tuple((lead + context, continuation) for context, continuation in requests)


def _draw(question: Question, pool: list[Question], shots: int, rng: random.Random) -> list[Question]:
    clusters = {question.cluster, question.partner} - {None}
    # A small draw nearly always suffices, and keeps the cost for one question independent of the task's size.
    for size in (min(len(pool), 4 * shots + 16), len(pool)):
        usable = [
            example
            for example in rng.sample(pool, size)
            if not clusters & {example.cluster, example.partner} and set(example.requests) != set(question.requests)
        ]
        if len(usable) >= shots:
            break
    return usable[:shots]


def _require_choices(task: Task) -> None:
    if task.kind not in ("choice", "pairs"):
        raise UsageError(f"{task.name} is not possible: that variant is for multiple-choice tasks.")
