"""Rewrites the tables of keys in configs.md from the config's schema: `python docs/write_keys.py`."""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from grounding.config.schema import Arm, Config
from grounding.config.sections.data import Source
from grounding.config.sections.training import Property

PAGE, MARK = Path(__file__).with_name("configs.md"), "<!-- write_keys.py writes the rest of this page. -->\n"
TABLES = {"Keys": Config, "A source": Source, "An arm": Arm, "A property": Property}


def kinds(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from kinds(argument)


def rows(section: type[BaseModel], prefix: str = "", defaults: BaseModel | None = None) -> Iterator[str]:
    for name, field in section.model_fields.items():
        parts, meaning = list(kinds(field.annotation)), " ".join((field.description or "").split())
        inner = next((part for part in parts if isinstance(part, type) and issubclass(part, BaseModel)), None)
        value = getattr(defaults, name) if defaults else field.default
        if inner and inner not in TABLES.values():
            yield from [f"| `{prefix}{name}` | | {meaning} |"] * bool(meaning)
            yield from rows(inner, f"{prefix}{name}.", value if isinstance(value, BaseModel) else None)
            continue
        choices = [f"`{own}`" for part in parts if typing.get_origin(part) is typing.Literal for own in part.__args__]
        if not all(choice in meaning for choice in choices):
            meaning = f"{', '.join(choices)}. {meaning}".strip()
        if field.is_required():
            shown = "required"
        else:
            shown = "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{prefix}{name}`", shown, meaning)) + " |"


def page() -> str:
    header = "| key | default | meaning |\n| --- | --- | --- |\n"
    tables = (f"\n## {title}\n\n{header}" + "\n".join(rows(section)) + "\n" for title, section in TABLES.items())
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
