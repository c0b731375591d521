"""Property probes: each object, or pair of objects, is asked about under the fixed prompts of the catalog."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from grounding_eval.questions import Question, continuations
from grounding_eval.tasks.downloads import records, text_of

COLORS = ("black", "blue", "brown", "gray", "green", "orange", "pink", "purple", "red", "white", "yellow")
# What the slots of a prompt hold when the model's prior over the choices is measured.
_NOTHING = {
    "object": "thing",
    "described": "a thing",
    "plural": "things",
    "are": "are",
    "this_is": "This thing is",
    "a": "thing",
    "b": "other thing",
}


def _property(
    item: str,
    name: str,
    slots: dict[str, str],
    prompts: list[str],
    choices: Sequence[str],
    answer: str,
    ratings: Sequence[float] = (),
    synonyms: Sequence[str] = (),
) -> Iterator[Question]:
    for number, prompt in enumerate(prompts):
        yield Question(
            item=item,
            cluster=name,
            prompt=str(number),
            choices=tuple(choices),
            requests=continuations(prompt.format(**slots), choices),
            neutral=continuations(prompt.format(**_NOTHING), choices),
            label=choices.index(answer),
            ratings=tuple(ratings),
            objects=(name,),
            answer_words=(answer, *synonyms),
        )


def memory_colors(path: Path, prompts: list[str]) -> Iterator[Question]:
    choices = [color.replace("gray", "grey") for color in COLORS]
    for item in records(path):
        described = f"{item['descriptor']} {item['item']}".strip()
        yield from _property(described, item["item"], {"described": described}, prompts, choices, item["label"])


def coda(objects: Path, annotations: Path, prompts: list[str]) -> Iterator[Question]:
    """Each included rating is made a distribution, and an object's are averaged."""
    distributions = defaultdict(list)
    for note in records(annotations):
        if note["included"] and (total := sum(note[color] for color in COLORS)):
            distributions[note["class_id"]].append([note[color] / total for color in COLORS])
    for item in records(objects):
        ratings = np.mean(distributions[item["class_id"]], axis=0).round(9)
        # A few objects, such as headphones and footwear, have no singular.
        name, verb = (item["object_s"], "is") if item["object_s"] else (item["object_pl"], item["areis_pl"])
        this_is = f"{'This' if verb == 'is' else 'These'} {name} {verb}"
        slots = {"this_is": this_is, "plural": item["object_pl"], "are": item["areis_pl"]}
        answer = COLORS[ratings.argmax()]
        yield from _property(item["class_id"], name, slots, prompts, COLORS, answer, ratings.tolist())


def vicomte(items: Path, words: Path, prompts: list[str]) -> Iterator[Question]:
    """A line of `words` is an answer, or `synonym: answer`."""
    synonyms = defaultdict(list)
    for line in text_of(words).strip().split("\n"):
        synonyms[line.split(":")[-1].strip()].append(line.split(":")[0].strip())
    choices = sorted(synonyms)
    for number, item in enumerate(records(items)):
        name, answer = item["sub"], item["obj"]
        yield from _property(str(number), name, {"object": name}, prompts, choices, answer, synonyms=synonyms[answer])


def _comparisons(pairs: Iterable[Sequence[str]], prompts: list[str], words: list[str]) -> Iterator[Question]:
    """`pairs` has the greater first. `words` is the two comparatives, then any others that state the answer."""
    choices = tuple(words[:2])
    for item, (greater, lesser) in enumerate(pairs):
        for number, prompt in enumerate(prompts):
            for label, (a, b) in enumerate([(greater, lesser), (lesser, greater)]):
                yield Question(
                    item=str(item),
                    cluster=greater,
                    partner=lesser,
                    prompt=f"{number}/swapped" if label else str(number),
                    choices=choices,
                    requests=continuations(prompt.format(a=a, b=b, more=words[0], less=words[1]), choices),
                    neutral=continuations(prompt.format(**_NOTHING, more=words[0], less=words[1]), choices),
                    label=label,
                    objects=(greater, lesser),
                    values=(1, 0),  # On average, the share of its comparisons that an object wins.
                    answer_words=tuple(words),
                )


def labeled_pairs(path: Path, keys: list[str], prompts: list[str], words: list[str]) -> Iterator[Question]:
    """A label of 1 means that the first object is the greater."""
    pairs = ([item[key] for key in keys][:: 1 if item["label"] else -1] for item in records(path))
    return _comparisons(pairs, prompts, words)


def relative_size(path: Path, prompts: list[str], words: list[str]) -> Iterator[Question]:
    return _comparisons((line.split() for line in text_of(path).strip().split("\n")), prompts, words)


def vicomte_size(larger: Path, smaller: Path, prompts: list[str], words: list[str]) -> Iterator[Question]:
    pairs = [(item["sub"], item["obj"]) for item in records(larger)]
    return _comparisons(pairs + [(item["obj"], item["sub"]) for item in records(smaller)], prompts, words)


def position(path: Path, prompts: list[str]) -> Iterator[Question]:
    """Where the person is relative to the object, and the reverse. Items about one object differ only in wording."""
    relations, reverses = ("inside", "above", "below", "beside"), ("around", "below", "above", "beside")
    for item, record in enumerate(records(path)):
        person, thing, scene = record["obj_a"], record["obj_b"], record["text"].strip()
        for number, prompt in enumerate(prompts):
            for order, a, b, choices in (("", person, thing, relations), ("/swapped", thing, person, reverses)):
                context, neutral = (prompt.format(scene=text, a=a, b=b).strip() for text in (scene, ""))
                phrases = [f"{choice} the {b}" for choice in choices]
                yield Question(
                    item=str(item),
                    cluster=thing,
                    prompt=f"{number}{order}",
                    choices=choices,
                    requests=continuations(context, phrases),
                    neutral=continuations(neutral, phrases),
                    label=record["label"],
                    objects=(person, thing),
                    answer_words=(relations[record["label"]],),
                )
