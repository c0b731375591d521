"""The errors that users are meant to read. They live in the lowest package so that all four can raise them."""

import difflib
from collections.abc import Iterable

from grounding_datasets.common.secrets import without_secrets


class GroundingError(Exception):
    """The data or the run is faulty. The message names the cause and the remedy, and never a secret."""

    def __init__(self, message: object = "") -> None:
        super().__init__(without_secrets(str(message)))


class UsageError(GroundingError):
    """The request itself is wrong: an unknown key, task or option."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def reason(error: BaseException) -> str:
    """The first line of a library's error, to quote inside one of ours."""
    return (without_secrets(str(error)).strip().splitlines() or [type(error).__name__])[0].rstrip(".")[:300]
