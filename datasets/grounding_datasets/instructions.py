"""Pairs of an instruction and its answer, from a user's table."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.tables import plain_text, read_rows

Instruction = tuple[str, str]  # with its answer
_ASKING, _ANSWERING = ("instruction", "prompt", "question"), ("answer", "response", "output", "completion")
_MORE = ("input", "context")  # Alpaca's and Dolly's names for what an instruction is about


def read_instructions(path: Path) -> Iterator[Instruction]:
    def is_header(names: list[str]) -> bool:
        return all(set(known) & set(names) for known in (_ASKING, _ANSWERING))

    for row in read_rows(path, is_header, "the columns instruction and answer"):
        try:
            if row.fault:
                raise ValueError(row.fault)
            asked, more, answer = (_text(row.cells, known) for known in (_ASKING, _MORE, _ANSWERING))
            if not asked or not answer:
                raise ValueError("the instruction or its answer is missing; fill it in, or delete the row")
        except ValueError as error:
            raise GroundingError(f"{row.where}: {error}.") from error
        yield "\n".join(filter(None, [asked, more])), answer


def _text(cells: dict[str, Any], known: tuple[str, ...]) -> str:
    names = [name for name in known if name in cells]
    if len(names) > 1:
        raise ValueError(f"the columns {names[0]} and {names[1]} could mean the same; rename or remove one")
    cell = cells[names[0]] if names else None
    if cell is not None and type(cell) not in (str, int, float):
        raise ValueError(f"the {names[0]} is not text; put it in quotes")
    return "" if cell is None else unicodedata.normalize("NFC", plain_text(str(cell)))
