"""Answers a task of lm-evaluation-harness. Our scorer gives likelihoods; the harness generates, filters and marks."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.progress import bar, chunks
from grounding_eval.questions import Score, Task
from grounding_eval.tasks.harness import HARNESS_SEED, Source, calling_harness

BATCH_SIZE, GENERATIONS_AT_ONCE = 16, 256


@dataclass
class Answer:
    scores: list[Score] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    # By the metric's name. Under any filter but the first, the name is "metric,filter".
    marks: dict[str, Any] = field(default_factory=dict)


def answer(task: Task, scorer: Any) -> tuple[list[Answer], Callable[[str, list[Answer]], float]]:
    """Each question's answer, and a function that gives the harness's figure for a metric and some answers."""
    assert task.harness
    source: Source = task.harness.source
    built = source.built.get(task.harness.member)
    if not built or any(built.questions.get(question.item) != question for question in task.questions):
        raise GroundingError(f"{task.name} has changed since it was loaded. Restore {source.spec} and its data.")
    groups = [[replace(each, resps=[], filtered_resps={}) for each in built.instances[q.item]] for q in task.questions]
    answers = [Answer() for _ in groups]
    asked = [(each, found) for group, found in zip(groups, answers, strict=True) for each in group]
    _score([pair for pair in asked if pair[0].request_type != "generate_until"], scorer)
    if task.harness.new_tokens:
        _generate([pair for pair in asked if pair[0].request_type == "generate_until"], scorer, task.name, source.seed)
    with calling_harness(f"mark {task.name}", source.seed):
        built.task._instances = [each for each, _ in asked]
        built.task.apply_filters()
        for group, found in zip(groups, answers, strict=True):
            for number, name in enumerate(group[0].filtered_resps):
                marks = built.task.process_results(group[0].doc, [each.filtered_resps[name] for each in group])
                found.marks |= {f"{metric},{name}" if number else metric: mark for metric, mark in marks.items()}
        aggregations = defaultdict(lambda: fmean, built.task.aggregation())

    def figure(metric: str, some: list[Answer]) -> float:
        with calling_harness(f"compute {metric} for {task.name}", source.seed):
            marks = [found.marks[metric] for found in some if metric in found.marks]
            return float(aggregations[metric.partition(",")[0]](marks)) if marks else float("nan")

    return answers, figure


def _score(asked: list[tuple[Any, Answer]], scorer: Any) -> None:
    requests = [each.args if each.request_type == "loglikelihood" else ("", each.args[0]) for each, _ in asked]
    scores = scorer.score(requests, blanks=False) if requests else []
    for (each, found), score in zip(asked, scores, strict=True):
        reply = (score.logprob, score.greedy) if each.request_type == "loglikelihood" else score.logprob
        each.resps += [reply] * each.repeats
        found.scores.append(score)


def _generate(asked: list[tuple[Any, Answer]], scorer: Any, name: str, seed: int) -> None:
    purpose = f"generate for {name} with this model"
    with calling_harness(purpose, seed):
        from lm_eval.models.huggingface import HFLM

        # The harness would tie the output layer to the embeddings, which ruins FLAN-T5, and add a padding token.
        lm, tokenizer = copy.copy(scorer.lm), copy.deepcopy(scorer.tokenizer)
        lm.tie_weights = lambda: None
        backend = "seq2seq" if lm.config.is_encoder_decoder else "causal"
        generator = HFLM(lm, backend=backend, tokenizer=tokenizer, batch_size=1 if scorer.plain else BATCH_SIZE)
    repeated = [(each, found) for each, found in asked for _ in range(each.repeats)]
    with torch.random.fork_rng([lm.device] if lm.device.type == "cuda" else []), torch.inference_mode():
        torch.manual_seed(HARNESS_SEED + seed)
        for part in bar("Generating", list(chunks(repeated, GENERATIONS_AT_ONCE))):
            with calling_harness(purpose, seed):
                texts = generator.generate_until([each for each, _ in part])
            for (each, found), text in zip(part, texts, strict=True):
                each.resps.append(text)
                found.texts.append(text)
