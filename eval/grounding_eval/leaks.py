"""Does the training text give the answers away? One streaming pass, in memory that depends only on the tasks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from grounding_eval.questions import Question, Task, answered

NGRAM = 8
_SAME_WORD = {"grey": "gray", "men": "man", "women": "woman", "children": "child", "people": "person", "feet": "foot"}
_SAME_WORD |= {"teeth": "tooth", "mice": "mouse", "geese": "goose", "oxen": "ox", "cacti": "cactus", "wooden": "wood"}
_SAME_WORD |= {"leaves": "leaf", "knives": "knife", "wolves": "wolf", "shelves": "shelf", "loaves": "loaf"}
_SAME_WORD |= {"calves": "calf", "scarves": "scarf", "buses": "bus", "golden": "gold", "aeroplane": "airplane"}

Words = tuple[str, ...]
Item = tuple[str, str]  # task, item


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    """The same for a singular and its plural. The stem need not be a word."""
    word = _SAME_WORD.get(word, word)
    if len(word) > 3 and word.endswith("s") and not word.endswith("ss"):
        word = _SAME_WORD.get(word[:-1], word[:-1])
    return re.sub(r"(?<=..)(?:ie|y)$", "i", re.sub(r"(ch|sh|ss|x|.[^h]o)e$", r"\1", word))


def words_of(text: str) -> Words:
    return tuple(map(_stem, re.findall(r"[^\W_]+", text.lower())))


class LeakAudit:
    """A text mentions a probe item if it holds the item's objects, and states it if it holds an answer word too.

    This errs towards `stated`: "a dog with a red ball" states that dogs are red.
    """

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self._probes: dict[Words, dict[Item, tuple[list[Words], set[str]]]] = defaultdict(dict)  # by first object
        self._phrases: dict[str, set[Words]] = defaultdict(set)  # by first word
        self._ngrams: dict[int, list[Item]] = defaultdict(list)
        for task in tasks:
            for question in task.questions:
                item = task.name, question.item
                if question.objects:
                    objects = [words_of(name) for name in question.objects]
                    self._probes[objects[0]][item] = objects, set(words_of(" ".join(question.answer_words)))
                    for phrase in objects:
                        self._phrases[phrase[0]].add(phrase)
                elif question.requests:
                    # With worked examples in front, only the last paragraph is the item's own.
                    text = answered(question.requests[question.label])
                    for ngram in _ngrams(words_of(text.rpartition("\n\n")[2] if task.shots else text)):
                        self._ngrams[ngram].append(item)
        self.mentions: Counter[Item] = Counter()
        self.statements: Counter[Item] = Counter()
        self.overlapping: set[Item] = set()

    def _matches(self, words: Words) -> Iterable[tuple[Item, bool]]:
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

    def read(self, texts: Iterable[str]) -> None:
        for text in texts:
            words = words_of(text)
            for item, stated in self._matches(words):
                self.mentions[item] += 1
                self.statements[item] += stated
            if self._ngrams:
                for ngram in _ngrams(words):
                    self.overlapping.update(self._ngrams.pop(ngram, ()))

    def tasks_with_subsets(self, pictured_nouns: Iterable[str] | None = None) -> list[Task]:
        pictured = None if pictured_nouns is None else set(map(words_of, pictured_nouns))

        def marked(question: Question, item: Item) -> Question:
            subset = "stated" if self.statements[item] else "unstated"
            shown = None if pictured is None else pictured.issuperset(map(words_of, question.objects))
            return replace(question, subset=subset, pictured=shown)

        return [
            replace(task, questions=[marked(q, (task.name, q.item)) if q.objects else q for q in task.questions])
            for task in self.tasks
        ]

    def findings(self) -> list[dict[str, Any]]:
        found = []
        for task in self.tasks:
            items = [(task.name, item) for item in dict.fromkeys(question.item for question in task.questions)]
            entry: dict[str, Any] = {"task": task.name, "items": len(items)}
            if task.questions[0].objects:
                entry["mentioned"] = sum(self.mentions[item] > 0 for item in items)
                entry["stated"] = sum(self.statements[item] > 0 for item in items)
                entry["counts"] = {item[1]: [self.mentions[item], self.statements[item]] for item in items}
            else:
                entry["overlapping"] = [item[1] for item in items if item in self.overlapping]
            found.append(entry)
        return found


def _ngrams(words: Words) -> set[int]:
    return {hash(words[place : place + NGRAM]) for place in range(len(words) - NGRAM + 1)}
