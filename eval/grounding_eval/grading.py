"""Puts a task to a scorer. Gives a row for each question, and the task's summary."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any, cast

import numpy as np

from grounding_datasets.common.files import digest
from grounding_eval.bootstrap import bootstrap_intervals
from grounding_eval.questions import LanguageModel, Question, Score, Scorer, Task, subsets_of
from grounding_eval.readouts import Readouts, require_possible
from grounding_eval.scores import column_of
from grounding_eval.tasks.harness import ACCURACIES

Row = dict[str, Any]
TIE = 1e-9  # Scores this close are equal.
HARNESS_DRAWS = 200  # Fewer than usual, because each BLEU reads all the texts again.


def grade_all(tasks: Iterable[Task], scorer: Scorer, seed: int = 0) -> Iterator[tuple[Task, list[Row], dict[str, Any]]]:
    """Score several tasks, in their order. Their trained readouts share work, and draw their examples with `seed`."""
    tasks, readouts = list(tasks), Readouts(scorer, seed)
    if any(task.readout for task in tasks):
        require_possible(tasks, cast(LanguageModel, scorer).lm)
    for task in tasks:
        yield task, *_grade(task, scorer, readouts)


def grade(task: Task, scorer: Scorer, seed: int = 0) -> tuple[list[Row], dict[str, Any]]:
    """Score one task: a row for each question, and a summary. `grade_all` gives the same."""
    return _grade(task, scorer, Readouts(scorer, seed))


def _grade(task: Task, scorer: Scorer, readouts: Readouts) -> tuple[list[Row], dict[str, Any]]:
    if task.harness:
        rows, summary = _grade_harness(task, scorer)
    elif task.kind == "similarity":
        rows = [_identity(task, question) for question in task.questions]
        summary = _grade_similarity(task, cast(LanguageModel, scorer), rows)
    else:
        rows = _answer_rows(task, scorer, readouts)
        summary = _summarize_text(task, rows) if task.kind == "perplexity" else _summarize_answers(task, rows)
        summary["truncated"] = _truncated(rows)
    sizes = {"items": len(task.items)} | ({"whole_items": task.whole_items} if task.whole_items else {})
    if task.readout:
        summary |= {"readout": task.readout, "folds": task.folds, "train_questions": len(task.train)}
    return rows, {**sizes, "shots": task.shots, **summary, "digest": task.digest}


def _truncated(rows: list[Row]) -> int:
    return len({row["item"] for row in rows if row.get("truncated")})


def _with_intervals(rows: list[Row], measures: dict[str, Callable[[list[Row]], float]]) -> dict[str, Any]:
    """The figures that are no share of right answers, and their intervals."""
    intervals = bootstrap_intervals(rows, [row["cluster"] for row in rows], measures)
    return {name: measure(rows) for name, measure in measures.items()} | {"intervals": intervals}


def _grade_harness(task: Task, scorer: Scorer) -> tuple[list[Row], dict[str, Any]]:
    """The summary has the harness's figures under its names. Those that are means of right answers go into the rows."""
    from grounding_eval.harness_grading import answer  # It needs torch.

    assert task.harness
    answers, figure = answer(task, scorer)
    figures = {name: figure(name, answers) for name in dict.fromkeys(name for each in answers for name in each.marks)}
    figures = {name: value for name, value in figures.items() if math.isfinite(value)}
    shares = [name for name, value in figures.items() if _is_mean_share([a.marks.get(name) for a in answers], value)]
    sources = {name: name for name in shares if re.fullmatch(r"acc_\w+", name)}
    if deciding := next((name for name in ACCURACIES if name in shares), None):
        sources["acc"] = deciding
    has_logprob = task.harness.labeled or (task.kind != "choice" and all(len(each.scores) == 1 for each in answers))
    rows = []
    for question, found in zip(task.questions, answers, strict=True):
        row = _identity(task, question)
        if found.scores:
            row |= {"logprobs": [s.logprob for s in found.scores], "truncated": any(s.truncated for s in found.scores)}
        if has_logprob:
            row["logprob"] = _GRADERS[task.kind](question, found.scores[: len(question.choices)], [])["logprob"]
        if found.texts:
            row["generated"] = found.texts
        marks = {column_of(name): _as_correct(float(found.marks[source])) for name, source in sources.items()}
        rows.append(row | marks)
    others = {name: partial(figure, name) for name in figures if name not in sources.values()}
    summary: dict[str, Any] = figures | {name: figures[source] for name, source in sources.items()}
    summary |= {"measures": [name for name in figures if name not in sources], "truncated": _truncated(rows)}
    summary["intervals"] = bootstrap_intervals(answers, task.items, others, HARNESS_DRAWS)
    if task.harness.labeled:
        guessing = baselines(task.questions, paired=False)
        summary |= {"baselines": {"all": guessing}, **guessing}
    return rows, summary


def _is_mean_share(marks: list[Any], figure: float) -> bool:
    are_shares = all(isinstance(mark, Real | np.bool_) and 0 <= float(mark) <= 1 for mark in marks)
    return are_shares and math.isclose(fmean(marks), figure)


def answer_rows(task: Task, scorer: Scorer, seed: int = 0) -> list[Row]:
    """The rows of `grade`, with no summary."""
    return _answer_rows(task, scorer, Readouts(scorer, seed))


def _answer_rows(task: Task, scorer: Scorer, readouts: Readouts) -> list[Row]:
    rows = []
    answers = _trained_scores(task, readouts) if task.readout else _zero_shot_scores(task, scorer)
    for question, (scores, neutral) in zip(task.questions, answers, strict=True):
        row = _identity(task, question)
        row |= {"logprobs": [score.logprob for score in scores], "truncated": any(score.truncated for score in scores)}
        rows.append(row | _GRADERS[task.kind](question, scores, neutral))
    if task.kind == "pairs":
        _require_both(rows)
    elif task.kind == "choice":
        _compare_orders(rows)
    if task.readout:
        _mark_trained(task, rows)
    return rows


def _zero_shot_scores(task: Task, scorer: Scorer) -> Iterator[tuple[list[Score], list[Score]]]:
    requests = [request for question in task.questions for request in question.requests + question.neutral]
    scores = iter(scorer.score(requests))
    for question in task.questions:
        yield [next(scores) for _ in question.requests], [next(scores) for _ in question.neutral]


def _trained_scores(task: Task, readouts: Readouts) -> Iterator[tuple[list[Score], list[Score]]]:
    for question, scores in zip(task.questions, readouts.scores(task), strict=True):
        # The logits of answer words and a probe's predictions mean something only beside each other.
        logprobs = scores - np.logaddexp.reduce(scores) if question.objects else scores
        yield [Score(logprob, False, False) for logprob in logprobs.tolist()], []


def _mark_trained(task: Task, rows: list[Row]) -> None:
    """Leave only the measures that mean something for the readout."""
    for question, row in zip(task.questions, rows, strict=True):
        # Answers that were learned from other examples must not be compared with these.
        row["question"] = digest(question.digest, task.readout_digest)[:10]
        if question.objects:
            del row["correct_norm"]
        if task.readout == "probe":
            del row["logprob"]
        if task.readout == "probe" and question.values:
            row["correct_paired"] = row["correct"]  # A probe gives the same answer in both orders.


def _identity(task: Task, question: Question) -> Row:
    row = {"task": task.name, "item": question.item, "cluster": question.cluster, "prompt": question.prompt}
    optional: dict[str, Any] = {"partner": question.partner, "group": question.group, "subset": question.subset}
    optional |= {"pictured": question.pictured}
    return row | {"correct": None, "question": question.digest} | {k: v for k, v in optional.items() if v is not None}


def _is_right(question: Question, choice: int) -> bool:
    """A choice that people rate as highly as the label is right too, and so is one that repeats it."""
    if question.ratings:
        return math.isclose(question.ratings[choice], question.ratings[question.label])
    return question.choices[choice] == question.choices[question.label]


def _as_correct(share: float) -> bool | float:
    return bool(share) if share in (0, 1) else share


def _correct(question: Question, scores: np.ndarray) -> bool | float:
    """Whether the best choice is right. Of several that tie, the share that are."""
    best = np.flatnonzero(scores >= scores.max() - TIE)
    return _as_correct(fmean(_is_right(question, choice) for choice in best.tolist()))


def _grade_choice(question: Question, scores: list[Score], neutral: list[Score]) -> Row:
    logprobs = np.array([score.logprob for score in scores])
    lengths = np.array([max(len(choice), 1) for choice in question.choices])
    row = {
        "label": question.label,
        "prediction": int(logprobs.argmax()),
        "correct": _correct(question, logprobs),
        "correct_norm": _correct(question, logprobs / lengths),
        # Among the choices, so that merely getting used to the prompt's form gains nothing.
        "logprob": float(logprobs[question.label] - np.logaddexp.reduce(logprobs)),
    }
    if len(question.objects) == 1 and len(scores) < 63:
        row["right_choices"] = sum(1 << choice for choice in range(len(scores)) if _is_right(question, choice))
    if neutral:
        row["correct_prior"] = _correct(question, logprobs - [score.logprob for score in neutral])
    if question.ratings:
        row["spearman"] = spearman(logprobs, question.ratings)
    return row


def _grade_greedy(question: Question, scores: list[Score], neutral: list[Score]) -> Row:
    return {"correct": scores[0].greedy, "logprob": scores[0].logprob}


def _grade_text(question: Question, scores: list[Score], neutral: list[Score]) -> Row:
    original = question.choices[0]
    sizes = {"bytes": len(original.encode()), "words": len(re.split(r"\s+", original))}
    return sizes | {"logprob": scores[0].logprob / sizes["bytes"]}


_GRADERS: dict[str, Callable[[Question, list[Score], list[Score]], Row]] = {
    "choice": _grade_choice,
    "pairs": _grade_choice,
    "greedy": _grade_greedy,
    "perplexity": _grade_text,
}


def _grouped(rows: list[Any], names: Callable[[Any], Sequence[str]]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for row in rows:
        for name in names(row):
            groups[name].append(row)
    return dict(sorted(groups.items()))


def _parts(row: Row) -> list[str]:
    """The groups and the subset that a row counts towards."""
    group = row.get("group") or ""
    return list(dict.fromkeys(filter(None, [group.partition("/")[0], group, row.get("subset")])))


def _require_both(rows: list[Row]) -> None:
    for pair in _grouped(rows, lambda row: [row["cluster"]]).values():
        both = {name: _as_correct(math.prod(row[name] for row in pair)) for name in ("correct", "correct_norm")}
        for row in pair:
            row |= {"correct_single": row["correct"], **both}


def _compare_orders(rows: list[Row]) -> None:
    """Add `correct_paired` to a comparison that is asked in both orders, which cancels a bias for one answer word.

    It is right if the first word's margin is greater in the order in which that word is true.
    """
    comparisons = [row for row in rows if "partner" in row and len(row["logprobs"]) == 2]
    for orders in _grouped(comparisons, lambda row: [f"{row['item']} {row['prompt'].split('/')[0]}"]).values():
        if sorted(row["label"] for row in orders) == [0, 1]:
            gain = sum(row["logprobs"][row["label"]] - row["logprobs"][1 - row["label"]] for row in orders)
            for row in orders:
                row["correct_paired"] = 0.5 if abs(gain) <= TIE else gain > 0


def _summarize_answers(task: Task, rows: list[Row]) -> dict[str, Any]:
    def accuracy(part: list[Row], column: str = "correct") -> float:
        return fmean([row[column] for row in part])

    columns = {f"acc{variant}": f"correct{variant}" for variant in ("", "_norm", "_prior", "_single", "_paired")}
    summary: dict[str, Any] = {
        name: accuracy(rows, column) for name, column in columns.items() if all(column in row for row in rows)
    }
    if all("spearman" in row for row in rows):
        summary |= _with_intervals(rows, {"spearman": lambda part: accuracy(part, "spearman")})
    if task.kind == "greedy":
        summary |= _with_intervals(rows, {"perplexity": lambda part: math.exp(-accuracy(part, "logprob"))})
    else:
        subsets = _grouped(task.questions, lambda question: subsets_of(question.subset, question.pictured))
        summary["baselines"] = {name: baselines(part, paired=task.kind == "pairs") for name, part in subsets.items()}
        summary |= summary["baselines"]["all"]
    # "0/swapped" is prompt 0 with the objects in the other order.
    prompts = {name: accuracy(part) for name, part in _grouped(rows, lambda row: [row["prompt"].split("/")[0]]).items()}
    if len(prompts) > 1:
        summary |= {"prompts": prompts, "prompt_spread": max(prompts.values()) - min(prompts.values())}
    if groups := _grouped(rows, _parts):
        summary["groups"] = {name: accuracy(part) for name, part in groups.items()}
    return summary


def baselines(questions: list[Question], paired: bool) -> dict[str, float]:
    """The accuracy of guessing, and of the best model that always gives one text or one position."""
    units = defaultdict(list)
    for number, question in enumerate(questions):
        units[question.cluster if paired else number].append(question)
    wins: Counter[int | str] = Counter()
    chance = 0.0
    for unit in units.values():
        right = [[n for n in range(len(question.choices)) if _is_right(question, n)] for question in unit]
        answers: list[set[int | str]] = [
            {*places, *(q.choices[n] for n in places)} for q, places in zip(unit, right, strict=True)
        ]
        wins.update(set.intersection(*answers))
        chance += math.prod(len(places) / len(q.choices) for q, places in zip(unit, right, strict=True))
    return {"chance": chance / len(units), "constant": max(wins.values(), default=0) / len(units)}


def _summarize_text(task: Task, rows: list[Row]) -> dict[str, Any]:
    def nats_per(unit: str, part: list[Row]) -> float:
        return -sum(row["logprobs"][0] for row in part) / sum(row[unit] for row in part)

    measures = {
        "word_perplexity": lambda part: math.exp(min(nats_per("words", part), 700)),
        "bits_per_byte": lambda part: nats_per("bytes", part) / math.log(2),
    }
    return _with_intervals(rows, measures)


def _grade_similarity(task: Task, scorer: LanguageModel, rows: list[Row]) -> dict[str, Any]:
    first, second = (scorer.word_vectors([question.choices[n] for question in task.questions]) for n in (0, 1))
    cosines = (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    for question, row, cosine in zip(task.questions, rows, cosines.tolist(), strict=True):
        row |= {"similarity": cosine, "rating": question.ratings[0]}

    def correlation(part: list[Row]) -> float:
        return spearman([row["similarity"] for row in part], [row["rating"] for row in part])

    groups = {name: correlation(part) for name, part in _grouped(rows, _parts).items()}
    return _with_intervals(rows, {"spearman": correlation}) | {"groups": groups}


def spearman(first: Any, second: Any) -> float:
    """Rank correlation; 0 where one side is constant."""
    from scipy.stats import rankdata

    ranks = rankdata([first, second], axis=1)
    return float(np.corrcoef(ranks)[0, 1]) if ranks.std(axis=1).all() else 0.0
