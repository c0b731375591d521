"""The nouns of the training captions, and the words of each property that the say stage teaches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grounding.config.sections.training import Say
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.progress import bar, chunks
from grounding_datasets.nouns import mentions, plural, words_of
from grounding_datasets.shards import Shards
from grounding_encoders.tokenization import encode_plain
from grounding_eval.questions import Task

PIXEL_TEACHER_SIZE = 40
_COUNTED_SAMPLES = 100_000
_COMMON_SHARE, _COMMON_COUNT = 0.02, 20  # of the distinct captions
_COMMON_IN_TEXT = 10  # times the average token's count


@dataclass(frozen=True)
class CaptionTokens:
    """The tokens of the training captions. Images can teach nothing about a common one, such as "the"."""

    common: list[int]
    moving: list[int]  # those whose embeddings may change


def caption_tokens(
    train: Shards, tokenize: Callable[[list[str]], list[list[int]]], plain_text: np.ndarray, nouns: list[list[int]]
) -> CaptionTokens:
    """Sort the captions' tokens, given each token's count in plain text. The tokens of `nouns` always move."""
    captions = {caption for shard, row in train.spread(_COUNTED_SAMPLES) for caption in shard.captions(row)}
    counts = Counter(token for chunk in chunks(captions, 10_000) for text in tokenize(chunk) for token in set(text))
    most = min(len(captions) / 2, max(_COMMON_SHARE * len(captions), _COMMON_COUNT))
    frequent = plain_text > _COMMON_IN_TEXT * plain_text.mean()
    common = {token for token, count in counts.items() if count > most or frequent[token]}
    return CaptionTokens(sorted(common), sorted((counts.keys() - common).union(*nouns)))


@dataclass
class Vocabulary:
    settings: Say
    nouns: list[str]  # those that are taught

    @cached_property
    def values(self) -> dict[str, list[list[str]]]:
        """The spellings of each value of each property."""
        return {name: [word.split("|") for word in entry.words] for name, entry in self.settings.properties.items()}

    @cached_property
    def _value_of(self) -> dict[str, dict[str, int]]:
        return {
            name: {spelling.lower(): value for value, spellings in enumerate(values) for spelling in spellings}
            for name, values in self.values.items()
        }

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(word for spellings in self._value_of.values() for word in spellings)

    def first_tokens(self, name: str, tokenizer: Any) -> tuple[list[int], list[int]]:
        """The first tokens of a property's spellings, and the value of each."""
        found: dict[int, int] = {}
        for value, spellings in enumerate(self.values[name]):
            for tokens in encode_plain(tokenizer, [f" {spelling}" for spelling in spellings]):
                if (other := found.setdefault(tokens[0], value)) != value:
                    raise UsageError(
                        f"In say.properties.{name}, '{self.values[name][other][0]}' and '{spellings[0]}' start with "
                        "the same token, so the tower cannot tell them apart. Replace one."
                    )
        return list(found), list(found.values())

    def spellings(self, tokenizer: Any) -> list[list[int]]:
        """The tokens of each noun, then of its plural."""
        return encode_plain(tokenizer, [f" {form}" for noun in self.nouns for form in (noun, plural(noun))])

    def described(self, caption: str, name: str) -> list[tuple[str, int]]:
        """Each noun to which the caption gives a value of the property, with that value."""
        value_of, found = self._value_of[name], mentions(caption, self.words)
        return [(noun, value_of[word]) for noun, words in found for word in words if word in value_of]


def prominence(captions: Iterable[str], describing: frozenset[str] = frozenset()) -> dict[str, float]:
    """How much one image is about each noun: 1 if its captions name nothing else."""
    found = [mention.noun for caption in captions for mention in mentions(caption, describing)]
    things = sum(" " not in noun for noun in found)
    return {noun: count / max(things, 1) for noun, count in Counter(found).items()}


def pictured_nouns(train: Shards, settings: Say | None) -> list[str]:
    """The nouns that have enough images, those with the most first."""
    describing, least = (Vocabulary(settings, []).words, settings.min_images) if settings else (frozenset(), 1.0)
    weights = defaultdict[str, float](float)
    for shard in bar("Finding nouns", train.shards):
        for captions in shard.table["captions"].to_pylist():
            for noun, weight in prominence(captions, describing).items():
                weights[noun] += weight
    return sorted((noun for noun in weights if weights[noun] >= least), key=lambda noun: (-weights[noun], noun))


def sentence(frame: str, noun: str) -> str:
    return frame.replace("{nouns}", plural(noun)).replace("{noun}", noun)


def build_vocabulary(settings: Say, train: Shards, pictured: list[str], tokenizer: Any) -> Vocabulary:
    vocabulary = Vocabulary(settings, [])
    for name in settings.properties:
        vocabulary.first_tokens(name, tokenizer)
        if not any(vocabulary.described(caption, name) for caption in train.all_captions()):
            raise GroundingError(
                f"No training caption describes a thing with a word of say.properties.{name}, so no teacher can learn "
                "what the words mean. Add such captions, or change the words."
            )
    spellings = encode_plain(tokenizer, [f" {noun}" for noun in pictured]) if pictured else []
    short = [noun for noun, tokens in zip(pictured, spellings, strict=True) if len(tokens) <= settings.max_noun_tokens]
    vocabulary.nouns = sorted(short[: settings.max_nouns])
    if not vocabulary.nouns:
        raise GroundingError(
            "No noun of the training captions has enough images. The captions must be English; or lower say.min_images."
        )
    return vocabulary


def refuse_task_prompts(settings: Say, tasks: list[Task]) -> None:
    """Refuse a frame that is a task's prompt. The stage makes no other use of the tasks."""
    for task in tasks:
        for question in (question for question in task.questions if question.objects):
            asked = words_of(question.requests[0][0].rpartition("\n\n")[2])
            for frame in (frame for entry in settings.properties.values() for frame in entry.frames):
                if words_of(sentence(frame, question.objects[0])) == asked:
                    raise UsageError(
                        f"The frame '{frame}' is a prompt of {task.name}, and a task's prompts are never trained on. "
                        "Reword it in say.properties."
                    )
