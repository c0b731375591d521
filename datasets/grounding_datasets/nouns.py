"""English nouns: their plurals, and the things that a caption names, with the words that describe each."""

import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import NamedTuple

import inflection

_ONE = frozenset("a an one this that each every another".split())  # noqa: SIM905
_OPENERS = _ONE | frozenset(
    "the my his her its their our your these those some many several two three four five six".split()  # noqa: SIM905
)
_LINKS = frozenset("is are was were looks look appears seems".split())  # noqa: SIM905
_JOINERS = frozenset(("and", "or", ","))
_BREAKS = frozenset(
    """about above across after against along among around as at atop before behind below beneath beside between but by
    down during for from has have he in inside into it near next of off on onto out outside over past she there they
    through to together toward towards under underneath up upon where which while who whilst with without""".split()  # noqa: SIM905
)
_NO_THINGS = frozenset("photo photograph picture image close-up closeup view front middle top side other".split())  # noqa: SIM905
_LONGEST_NAME = 3
_SAME_WORD = {"grey": "gray", "men": "man", "women": "woman", "children": "child", "people": "person", "feet": "foot"}
_SAME_WORD |= {"teeth": "tooth", "mice": "mouse", "geese": "goose", "oxen": "ox", "cacti": "cactus", "wooden": "wood"}
_SAME_WORD |= {"leaves": "leaf", "knives": "knife", "wolves": "wolf", "shelves": "shelf", "loaves": "loaf"}
_SAME_WORD |= {"calves": "calf", "scarves": "scarf", "buses": "bus", "golden": "gold", "aeroplane": "airplane"}

Words = tuple[str, ...]


class Mention(NamedTuple):
    noun: str  # singular; several words if the caption does no more than name the thing
    described_as: tuple[str, ...]


singular, plural = lru_cache(2**16)(inflection.singularize), lru_cache(2**16)(inflection.pluralize)


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    """The same for a singular and its plural, and not always a word. Tasks' halves hash it, so it must not change."""
    word = _SAME_WORD.get(word, word)
    if len(word) > 3 and word.endswith("s") and not word.endswith("ss"):
        word = _SAME_WORD.get(word[:-1], word[:-1])
    return re.sub(r"(?<=..)(?:ie|y)$", "i", re.sub(r"(ch|sh|ss|x|.[^h]o)e$", r"\1", word))


def words_of(text: str) -> Words:
    """The stems of a text's words."""
    return tuple(map(_stem, re.findall(r"[^\W_]+", text.lower())))


@lru_cache(2**16)  # Teachers read the captions several times.
def mentions(caption: str, describing: frozenset[str]) -> list[Mention]:
    """In "a dog with a red ball", red describes the ball and not the dog. `describing` holds the words of interest."""
    words = re.findall(r"[^\W\d_]+(?:-[^\W\d_]+)*|[,.;:!?]", re.sub(r"\s?['\u2019]s\b", " its", caption.lower()))
    while words and not words[-1][0].isalpha():
        words.pop()
    found = []
    for opener, phrase, said, is_last in _phrases(words, describing):
        phrase = _before_the_verb(phrase, opener, is_last and not said)
        # As the last word, orange is a thing. After "in" or "wearing", it is not.
        name = [word for word in phrase[:-1] if word not in describing] + phrase[-1:]
        if name and name[-1] not in _NO_THINGS and (name[-1] not in describing or opener or len(words) == 1):
            described = tuple(word for word in phrase[:-1] + said if word in describing)
            found.append(([*name[:-1], singular(name[-1])], described))
    heads = [Mention(name[-1], described) for name, described in found if len(name[-1]) > 1]
    if len(found) == 1 and 1 < len(found[0][0]) <= _LONGEST_NAME:
        heads.append(Mention(" ".join(found[0][0]), found[0][1]))
    return heads


def _phrases(words: list[str], describing: Container[str]) -> Iterator[tuple[str, list[str], list[str], bool]]:
    """Each run of content words: its article, its words, what follows "is", and whether it ends the caption."""
    opener, phrase, said, linked = "", list[str](), list[str](), False
    for place, word in enumerate(words):
        if word in _JOINERS and place and words[place - 1] in describing:
            continue  # black and white
        if word in _LINKS:
            linked = True
        elif word in _OPENERS or word in _BREAKS or word in _JOINERS or not word[0].isalpha():
            yield opener, phrase, said, False
            opener, phrase, said, linked = word * (word in _OPENERS), [], [], False
        else:
            (said if linked else phrase).append(word)
    yield opener, phrase, said, True


def _before_the_verb(phrase: list[str], opener: str, ends_caption: bool) -> list[str]:
    for place, word in enumerate(phrase):
        last = place == len(phrase) - 1
        if place and word.endswith(("ing", "ed")) and len(word) > 5 and not (last and ends_caption and opener == "the"):
            return phrase[:place]
        if word.endswith("s") and singular(word) != word:  # "a dog runs", "two dogs run", "the tennis shoes"
            is_verb = place and (opener in _ONE or (opener == "the" and not ends_caption))
            return phrase[: place + (not is_verb)]
    return [] if not opener and phrase[:1] and phrase[-1].endswith(("ing", "ed", "ly")) else phrase
