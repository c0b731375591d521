"""What a task is, and what it asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from grounding_datasets.common.files import digest

Request = tuple[str, str]  # context, continuation
BLANK, SEPARATOR = "[MASK]", "[SEP]"  # A context may mark where its choice goes, and then where BERT's segments meet.


def split_request(request: Request, separator: str | None = None, blanks: bool = True) -> tuple[str, str, str]:
    """The text before the choice, the choice, and the text after it.

    Spaces at the end of the first belong to the next word, so "A: " + "x" equals "A:" + " x".
    """
    (before, choice), after = request, ""
    if blanks and BLANK in before:
        before, _, after = before.replace(f" {SEPARATOR}", f" {separator}" if separator else "").rpartition(BLANK)
        choice = choice.lstrip()
    return before.rstrip(), before[len(before.rstrip()) :] + choice, after


def answered(request: Request) -> str:
    return "".join(split_request(request))


class Score(NamedTuple):
    logprob: float
    greedy: bool  # whether each token of the continuation was the model's first choice
    truncated: bool


class Scorer(Protocol):
    def score(self, requests: Sequence[Request]) -> list[Score]: ...


class LanguageModel(Scorer, Protocol):
    lm: Any
    tokenizer: Any

    def word_vectors(self, words: Sequence[str]) -> np.ndarray: ...


@dataclass(frozen=True)
class Question:
    """One item under one prompt."""

    item: str
    cluster: str  # items of one cluster are not independent evidence
    choices: tuple[str, ...]
    requests: tuple[Request, ...]  # one for each choice
    label: int = 0
    prompt: str = "0"
    partner: str | None = None  # the second cluster of an item about two objects
    group: str | None = None  # a part of the task that is reported apart; "a/b" counts towards "a" too
    subset: str | None = None  # stated or unstated
    pictured: bool | None = None  # whether the training images show the objects
    neutral: tuple[Request, ...] = ()  # the same requests about nothing in particular, for the prior
    ratings: tuple[float, ...] = ()  # what people said
    objects: tuple[str, ...] = ()  # what a probe is about, for the leak audit
    values: tuple[float, ...] = ()  # in a comparison, the objects' ratings; the greater comes first
    answer_words: tuple[str, ...] = ()  # a text that holds the objects and one of these states the answer
    harness_digest: str = ""  # of what lm-evaluation-harness really asks, and how it marks the answer

    @cached_property
    def digest(self) -> str:
        return (self.harness_digest or digest(self.requests, self.choices, self.label))[:10]


def subsets_of(subset: str | None, pictured: bool | None) -> list[str]:
    """The parts of a task that an item counts towards."""
    names = ["all", subset, None if pictured is None else "pictured" if pictured else "unpictured"]
    return [name for name in names if name] + ["pictured_unstated"] * (bool(pictured) and subset == "unstated")


def continuations(context: str, choices: Sequence[str]) -> tuple[Request, ...]:
    """Each choice after the context and one space."""
    return tuple((context, f" {choice}") for choice in choices)


# choice: the likeliest choice is the answer. pairs: the same, and both items of a cluster must be right.
# greedy: the one choice must be the model's own continuation. perplexity and similarity have no right answer.
# generation: the model writes, and only the whole task has a score, such as BLEU.
Kind = Literal["choice", "pairs", "greedy", "perplexity", "similarity", "generation"]


@dataclass(frozen=True)
class HarnessTask:
    source: Any  # the loader's `Source`, which builds the harness's own task
    member: str
    new_tokens: int  # the most that the model writes for one request; 0 if it only scores
    labeled: bool  # whether each question's `label` is its one right choice


@dataclass(frozen=True)
class Task:
    name: str
    questions: list[Question]
    kind: Kind = "choice"
    shots: int = 0
    train: list[Question] = field(default_factory=list)  # what a trained readout may learn from; never reported
    whole_items: int | None = None  # the size of the whole task, if this is a part of it
    readout: str | None = None  # probe or tuned; None asks the model as it is
    folds: int = 1  # more than one where `train` and the questions come from the same objects
    harness: HarnessTask | None = None  # lm-evaluation-harness words the requests and marks the answers

    @property
    def items(self) -> list[str]:
        return list(dict.fromkeys(question.item for question in self.questions))

    @cached_property
    def digest(self) -> str:
        questions = [(question.item, question.cluster, question.digest) for question in self.questions]
        return digest(questions, self.readout_digest) if self.readout else digest(questions)

    @cached_property
    def readout_digest(self) -> str:
        """Names how the task is read and what that learns from."""
        return digest(self.readout, self.folds, [(question.digest, question.values) for question in self.train])
