"""Does the training text give the answers away? One streaming pass, in memory that depends only on the tasks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TypedDict

from grounding_datasets.nouns import Words, singular, words_of
from grounding_eval.questions import Question, Task, answered

NGRAM = 8
FEWEST_WORDS = 3  # A shorter question with its answer turns up by chance.

Item = tuple[str, str]  # task, item


class Leak(TypedDict, total=False):
    """What the training text gives away of one task."""

    task: str
    items: int
    # Of the items that name their objects:
    mentioned: int
    stated: int
    counts: dict[str, list[int]]  # for each item, the texts that mention it and those that state it
    # Of the others:
    overlapping: list[str]
    unchecked: int


class LeakAudit:
    """Counts the training texts that give an item's answer away.

    A text mentions a probe item if it holds the item's objects, and states it if it holds an answer word too. This
    errs towards `stated`: "a dog with a red ball" states that dogs are red. A text overlaps any other item if it
    shares a run of 8 words with the answered question, or holds a shorter one whole.
    """

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self._probes: dict[Words, dict[Item, tuple[list[Words], set[str]]]] = defaultdict(dict)  # by first object
        self._phrases: dict[str, set[Words]] = defaultdict(set)  # by first word
        self._ngrams: dict[int, list[Item]] = defaultdict(list)  # by hash
        self._short_lengths: dict[Words, set[int]] = defaultdict(set)  # of the short questions, by their first words
        self._sought: set[Item] = set()
        self._found: set[int] = set()
        for task in tasks:
            for question in task.questions:
                if _is_probe(question):
                    self._add_probe((task.name, question.item), question)
                elif question.requests:
                    # With worked examples in front, only the last paragraph is the item's own.
                    text = answered(question.requests[question.label])
                    self._add_text((task.name, question.item), text.rpartition("\n\n")[2] if task.shots else text)
        self.mentions: Counter[Item] = Counter()
        self.statements: Counter[Item] = Counter()

    def _add_probe(self, item: Item, question: Question) -> None:
        objects = [words_of(name) for name in question.objects]
        self._probes[objects[0]][item] = objects, set(words_of(" ".join(question.answer_words)))
        for phrase in objects:
            self._phrases[phrase[0]].add(phrase)

    def _add_text(self, item: Item, text: str) -> None:
        words = words_of(text)
        if len(words) < FEWEST_WORDS:
            return
        self._sought.add(item)
        if len(words) < NGRAM:
            self._short_lengths[words[:FEWEST_WORDS]].add(len(words))
        for ngram in {hash(words[place : place + NGRAM]) for place in range(max(len(words) - NGRAM, 0) + 1)}:
            self._ngrams[ngram].append(item)

    def _overlaps(self, words: Words) -> Iterator[int]:
        """The hashes of the questions' runs of words that a text holds."""
        if not self._ngrams:
            return
        for place in range(len(words) - FEWEST_WORDS + 1):
            for length in (NGRAM, *self._short_lengths.get(words[place : place + FEWEST_WORDS], ())):
                if (ngram := hash(words[place : place + length])) in self._ngrams:
                    yield ngram

    def _matches(self, words: Words) -> Iterable[tuple[Item, bool]]:
        """Each probe item that a text mentions, and whether it states it."""
        found = {
            phrase
            for place, word in enumerate(words)
            for phrase in self._phrases.get(word, ())
            if words[place : place + len(phrase)] == phrase
        }
        for phrase in found:
            for item, (objects, answers) in self._probes.get(phrase, {}).items():
                if found.issuperset(objects):
                    yield item, not answers.isdisjoint(words)

    def states_an_answer(self, text: str) -> bool:
        return any(stated for _, stated in self._matches(words_of(text)))

    def gives_an_item_away(self, text: str) -> bool:
        """Whether a text states a probe's answer, or overlaps another task's question."""
        return self.states_an_answer(text) or next(self._overlaps(words_of(text)), None) is not None

    def read(self, texts: Iterable[str]) -> None:
        for text in texts:
            words = words_of(text)
            for item, stated in self._matches(words):
                self.mentions[item] += 1
                self.statements[item] += stated
            self._found.update(self._overlaps(words))

    def tasks_with_subsets(self, pictured_nouns: Iterable[str] | None = None) -> list[Task]:
        """The tasks, with each probe item marked as stated or not and, given the nouns, as pictured or not."""
        pictured = None if pictured_nouns is None else set(map(words_of, pictured_nouns))

        def marked(question: Question, item: Item) -> Question:
            # With no answer words, nothing could have been found stated.
            subset = ("stated" if self.statements[item] else "unstated") if question.answer_words else None
            shown = set() if pictured is None else {_is_among(name, pictured) for name in question.objects}
            # A pair of which only one object is pictured belongs to neither subset.
            return replace(question, subset=subset, pictured=shown.pop() if len(shown) == 1 else None)

        return [
            replace(task, questions=[marked(q, (task.name, q.item)) if _is_probe(q) else q for q in task.questions])
            for task in self.tasks
        ]

    def findings(self) -> list[Leak]:
        overlapping = {item for ngram in self._found for item in self._ngrams[ngram]}
        found = []
        for task in self.tasks:
            is_probe = {(task.name, question.item): _is_probe(question) for question in task.questions}
            leak = Leak(task=task.name, items=len(is_probe))
            if probes := [item for item in is_probe if is_probe[item]]:
                leak["mentioned"] = sum(self.mentions[item] > 0 for item in probes)
                leak["stated"] = sum(self.statements[item] > 0 for item in probes)
                leak["counts"] = {item[1]: [self.mentions[item], self.statements[item]] for item in probes}
            if others := [item for item in is_probe if not is_probe[item]]:
                leak["overlapping"] = [item[1] for item in others if item in overlapping]
                leak["unchecked"] = sum(item not in self._sought for item in others)
            found.append(leak)
        return found


def _is_among(name: str, nouns: set[Words]) -> bool:
    """Nouns come from captions in the singular, which for a few words has another stem."""
    return words_of(name) in nouns or words_of(singular(name)) in nouns


def _is_probe(question: Question) -> bool:
    """Whether it names its objects in words that a text could hold."""
    return bool(question.objects) and all(map(_has_words, question.objects))


@lru_cache(maxsize=2**16)
def _has_words(name: str) -> bool:
    return bool(words_of(name))
