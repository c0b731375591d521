"""Recognizes train, validation and test splits in the names of folders, files and shards, and selects among them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

from grounding_datasets.common.errors import UsageError, suggestion

UNNAMED = "unnamed"  # the split of what has none, beside things that have one
_SYNONYMS = {"training": "train", "restval": "train", "val": "validation", "valid": "validation", "testing": "test"}
_SPLITS = {"train", "validation", "dev", "test", "eval", "holdout"}
_FILLERS = {"set", "data", "dataset", "split", "images", "image", "imgs", "img", "photos"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


def usual_name(split: str) -> str:
    """`Training` is `train`, and so is Karpathy's `restval`."""
    return _SYNONYMS.get(split.lower(), split.lower())


@lru_cache(maxsize=4096)
def _parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The one split that a name mentions, and its other words."""
    words = [word.lower() for word in _WORD.findall(name)]
    words = [re.sub(r"^(train|training|val|test|dev)(set|data|images)$", r"\1", word) for word in words]
    named = {usual_name(word) for word in words} & _SPLITS
    rest = tuple(word for word in words if usual_name(word) not in _SPLITS and word not in _FILLERS)
    return named.pop() if len(named) == 1 else None, rest


def split_in(name: str) -> str | None:
    """The split that the name of a table or a shard mentions anywhere, as in `captions_val2017.json`."""
    return _parse(name)[0]


def only_names_a_split(name: str) -> bool:
    split, rest = _parse(name)
    return bool(split) and not rest


def split_places(paths: Iterable[str]) -> dict[str, str]:
    """The folders and files along `paths` that are splits, each with its split.

    `test_tube` is a class, but `seg_test` beside `seg_train` is a split. `train` among other classes is a vehicle.
    """
    children: dict[str, set[str]] = defaultdict(set)
    files = set(paths)
    for path in files:
        while path:
            parent, _, name = path.rpartition("/")
            is_known = parent in children
            children[parent].add(name)
            path = "" if is_known else parent
    places = {}
    for parent, names in children.items():
        prefix = f"{parent}/" if parent else ""
        parsed = {name: _parse(re.sub(r"\d+", "0", name)) for name in names}
        alike = defaultdict(set)
        for split, rest in parsed.values():
            if split:
                alike[rest].add(split)
        for name, (split, rest) in parsed.items():
            if split and (len(alike[rest]) > 1 or not (rest or prefix + name in files)):
                places[prefix + name] = split
        if alike.get(()) == {"train"} and any(parsed[name][1] and prefix + name in children for name in names):
            for name in names:
                if name.lower() == "train" and any(f"{prefix}{name}/{c}" in files for c in children[prefix + name]):
                    places.pop(prefix + name, None)
    return places


def split_at(path: str, places: dict[str, str]) -> str | None:
    """The split of the innermost of `places` that holds `path`."""
    while places and path:
        if path in places:
            return places[path]
        path = path.rpartition("/")[0]
    return None


def is_selected(split: str | None, wanted: str | None) -> bool:
    """`wanted` may join several splits with `+`."""
    if not wanted:
        return True
    split = (split or UNNAMED).lower()
    names = {name.strip() for name in (wanted.lower(), *wanted.lower().split("+"))}
    return split in names or usual_name(split) in map(usual_name, names - {"restval"})


def are_several(found: Iterable[str | None]) -> bool:
    return len({usual_name(split or UNNAMED) for split in found}) > 1


def require_choice(source: str, found: Collection[str | None], wanted: str | None) -> None:
    """Refuse to merge splits unasked, and to select one that is not there."""
    named = sorted({split or UNNAMED for split in found})
    if not wanted and are_several(found):
        raise UsageError(
            f"{source} holds the splits {', '.join(named)}, and taking them together would mix test images with "
            f"training images. Choose with --split (in a config, split:), as in {named[-1]}; A+B takes two."
        )
    for name in wanted.split("+") if wanted and wanted not in named else []:
        if not any(is_selected(split, name.strip()) for split in found):
            hint = suggestion(name, named) if any(found) else "It names no splits; use --only."
            raise UsageError(f"{source} has no split '{name}'. {hint}")
