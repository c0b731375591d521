"""Published benchmarks, with the prompts that lm-evaluation-harness gives them, and SimLex-999."""

import re
from collections.abc import Iterator
from pathlib import Path

from grounding_eval.questions import Question, continuations
from grounding_eval.tasks.downloads import records, tab_separated, text_of


def _asked(number: int, question: str, choices: tuple[str, ...], label: int) -> Question:
    return Question(str(number), str(number), choices, continuations(f"Question: {question}\nAnswer:", choices), label)


def piqa(items: Path, labels: Path) -> Iterator[Question]:
    for number, (item, label) in enumerate(zip(records(items), text_of(labels).split(), strict=True)):
        yield _asked(number, item["goal"], (item["sol1"], item["sol2"]), int(label))


def arc(items: Path) -> Iterator[Question]:
    for number, item in enumerate(records(items)):
        choices = item["choices"]
        yield _asked(number, item["question"], tuple(choices["text"]), choices["label"].index(item["answerKey"]))


def prost(items: Path) -> Iterator[Question]:
    """Items are permutations of a few templates, so the template is the cluster."""
    for number, item in enumerate(records(items)):
        choices = tuple(item[letter] for letter in "ABCD")
        requests = continuations(f"{item['context']}\nQuestion: {item['ex_question']}\nAnswer:", choices)
        yield Question(str(number), item["name"], choices, requests, item["label"], group=item["group"])


def winogrande(items: Path, labels: Path) -> Iterator[Question]:
    """The options change the context. Twin sentences share the first part of their id, and a cluster."""
    for number, (item, label) in enumerate(zip(records(items), text_of(labels).split(), strict=True)):
        before, _, after = item["sentence"].partition("_")
        choices = item["option1"], item["option2"]
        requests = tuple((before + choice, f" {after.strip()}") for choice in choices)
        yield Question(str(number), item["qID"].rpartition("-")[0], choices, requests, int(label) - 1)


def lambada(items: Path) -> Iterator[Question]:
    for number, item in enumerate(records(items)):
        context, _, word = item["text"].rpartition(" ")
        yield Question(str(number), str(number), (word,), continuations(context, [word]))


def blimp(*paradigms: Path) -> Iterator[Question]:
    """Interleaved, so that the first items come from every paradigm."""
    for number, items in enumerate(zip(*map(records, paradigms), strict=True)):
        for item in items:
            # The right sentence alternates in place, so that a model that cannot tell them apart scores 50%.
            choices = (item["sentence_good"], item["sentence_bad"])[:: -1 if number % 2 else 1]
            paradigm = item["UID"]
            requests = continuations("", choices)
            yield Question(f"{paradigm}/{number}", paradigm, choices, requests, number % 2, group=paradigm)


# WikiText is stored with spaces around punctuation. These undo that, in the order that gives the harness's text.
_SPACING = (
    (r"s '", "s'"),
    (r" @-@ ", "-"),
    (r" @,@ ", ","),
    (r" @\.@ ", "."),
    *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
    *(
        (rf"{re.escape(left)}\s*([^{re.escape(right)}]*?)\s*{re.escape(right)}", rf"{left}\1{right}")
        for left, right in ("()", "[]", "{}", '""', "''")
    ),
    *((" ".join("=" * depth), "=" * depth) for depth in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)


def wikitext(path: Path) -> Iterator[Question]:
    """One item an article. Sizes are those of the stored text, which is the question's one choice."""
    for number, article in enumerate(filter(str.strip, re.split(r"(?m)^(?= = [^=\n]+ = $)", text_of(path)))):
        text = article
        for pattern, replacement in _SPACING:
            text = re.sub(pattern, replacement, text)
        yield Question(str(number), str(number), (article,), (("", text),))


def simlex(path: Path) -> Iterator[Question]:
    """Split at the median of the set's own concreteness ratings."""
    for number, pair in enumerate(tab_separated(path)):
        group = "concrete" if int(pair["concQ"]) > 2 else "abstract"
        words = pair["word1"], pair["word2"]
        yield Question(str(number), str(number), words, (), group=group, ratings=(float(pair["SimLex999"]),))
