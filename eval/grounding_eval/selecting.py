"""Tasks made from others: several pooled, one half, or a sample. Each choice is by a hash, the same for everyone."""

import re
import unicodedata
from dataclasses import replace
from functools import lru_cache

from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.files import digest
from grounding_eval.leaks import words_of
from grounding_eval.questions import Question, Task

HALVES = ("dev", "test")
# Spellings and short forms that no rule covers.
_SPELLINGS = {"axe": "ax", "doughnut": "donut", "racquet": "racket", "drier": "dryer", "disc": "disk", "tyre": "tire"}
_SPELLINGS |= {"omelette": "omelet", "baguette": "baguet", "pyjama": "pajama", "yoghurt": "yogurt", "plough": "plow"}
_SPELLINGS |= {"jewellery": "jewelry", "aluminium": "aluminum", "moustache": "mustache", "bandanna": "bandana"}
_SPELLINGS |= {"mould": "mold", "cheque": "check", "chilli": "chili", "barbeque": "barbecue", "whisky": "whiskey"}
_SPELLINGS |= {"bike": "bicycle", "fridge": "refrigerator", "tv": "television", "chimp": "chimpanzee", "dice": "die"}


@lru_cache(2**16)
def stem_of(name: str) -> str:
    """The same for a name in the singular and the plural."""
    return " ".join(words_of(name))


_SAME_STEM = {stem_of(spelling): stem_of(usual) for spelling, usual in _SPELLINGS.items()}


@lru_cache(2**16)
def object_key(name: str) -> str:
    """The same for any spelling: "Coat-racks" and "coatrack", "armour" and "armor", "crème" and "creme"."""
    plain = re.sub("[\u0300-\u036f'\u2019]", "", unicodedata.normalize("NFKD", name.casefold()))
    stems = [_SAME_STEM.get(stem, stem) for stem in words_of(plain)]
    stems = stems[1:] if len(stems) > 1 and stems[0] in ("a", "an", "the") else stems
    return "".join(re.sub(r"(?<=...)our$", "or", re.sub(r"(?<=.[bt])re$", "er", stem)) for stem in stems)


@lru_cache(2**16)
def half_of(subject: str) -> str:
    return HALVES[int(digest(subject), 16) % 2]


def _subject(question: Question) -> str:
    return stem_of(question.objects[0]) if len(question.objects) == 1 else question.cluster


def pooled(tasks: list[Task]) -> Task:
    if any(task.kind != "choice" or len(task.questions[0].objects) != 1 for task in tasks):
        raise UsageError("Only probes about single objects can be joined with +, such as coda+memory_colors.")
    questions = [
        replace(q, item=f"{task.name}/{q.item}", cluster=_subject(q), prompt=f"{task.name} {q.prompt}", group=task.name)
        for task in tasks
        for q in task.questions
    ]
    return Task("+".join(task.name for task in tasks), questions)


def half(task: Task, name: str) -> Task:
    """A comparison of two objects is kept only if both are in the half."""

    def belongs(subject: str | None) -> bool:
        return subject is None or half_of(subject) == name

    return replace(task, questions=[q for q in task.questions if belongs(_subject(q)) and belongs(q.partner)])


def sample(task: Task, size: int) -> Task:
    """That many items from all over the task. A larger sample holds every smaller one."""
    return _with_items(task, set(sorted(task.items, key=digest)[:size]))


def first_items(task: Task, size: int) -> Task:
    """The items that lm-evaluation-harness takes under a limit."""
    return _with_items(task, set(task.items[:size]))


def _with_items(task: Task, items: set[str]) -> Task:
    """These items with all their prompts. A task scored by pairs keeps its pairs whole."""
    twins = {question.cluster for question in task.questions if question.item in items and task.kind == "pairs"}
    return replace(task, questions=[q for q in task.questions if q.item in items or q.cluster in twins])
