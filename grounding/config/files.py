"""Reads a config from YAML, applies `--set` overrides, and turns mistakes into one paragraph."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from grounding.config.schema import Config
from grounding_datasets.common.errors import UsageError, reason, suggestion
from grounding_datasets.common.files import StrPath, read_text
from grounding_datasets.common.secrets import without_secrets

ConfigLike = Config | StrPath | Mapping[str, Any] | None
Overrides = Iterable[str] | Mapping[str, Any]
_TAKEN_WHOLE = ("config", "options", "arms", "sweep")  # Half of one and half of another would make no sense.
_DEEPEST_EXTENDS = 20
_DEEPEST_NESTING, _MOST_VALUES = 30, 200_000


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: `1e-3` is a number, a date is a name, and a repeated key is a mistake."""

    def construct_document(self, node: Any) -> Any:
        pending = [(node, 0)]  # A few aliases can stand for billions of values, or for a loop.
        for inner, depth in pending:
            if depth > _DEEPEST_NESTING or len(pending) > _MOST_VALUES:
                raise yaml.MarkedYAMLError(problem="it is too large or nested too deeply")
            if isinstance(inner, yaml.MappingNode):
                pending += [(child, depth + 1) for pair in inner.value for child in pair]
            elif isinstance(inner, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in inner.value]
        return super().construct_document(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is there twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str) -> Any:
    """Every fault is a YAMLError."""
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise yaml.MarkedYAMLError(problem="it is nested too deeply") from None
    except (ValueError, LookupError, TypeError) as error:
        raise yaml.MarkedYAMLError(problem=f"a value cannot be read ({reason(error)})") from error


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]  # A wheel has them inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def shipped_config(name: str | None = None) -> dict[str, Any]:
    """A shipped config's YAML, to save and edit. Without a name, what each of them is."""
    paths = shipped_configs()
    if name is None:
        return {"configs": {name: _first_sentence(path) for name, path in paths.items()}}
    if name not in paths:
        raise UsageError(f"There is no shipped config '{name}'. {suggestion(name, paths)}")
    return {"name": name, "yaml": read_text(paths[name])}


def _first_sentence(path: Path) -> str:
    return re.split(r"(?<=[.?])(?: [A-Z]|\n)", read_text(path))[0].removeprefix("# ")


def load_config(source: ConfigLike = None, overrides: Overrides = ()) -> Config:
    """Load and check a config: a YAML file, a shipped config's name, or a mapping. With none, the planted world."""
    folder = Path()
    if isinstance(source, Config):
        where, values = "the config", source.model_dump()
    elif isinstance(source, Mapping):
        where, values = "the config", copy.deepcopy(dict(source))
    else:
        path = _find(str(source or "world"))
        where, values = str(path), read_yaml(path)
        folder = path.parent
    return validated(_extended(values, folder, depth=0), overrides, where)


def validated(values: dict[str, Any], overrides: Overrides, where: str) -> Config:
    """The config that `values` describe, after the overrides. `where` names their source in errors."""
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        _assign(values, key, copy.deepcopy(value))  # A later key may write into it.
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UsageError(f"In {where}: " + " ".join(map(_describe, error.errors()[:3]))) from error


def sweep_points(config: Config) -> list[Config]:
    assert config.sweep
    plain = config.model_dump(exclude={"sweep"})
    points = zip(*config.sweep.values(), strict=True)
    return [load_config(plain, dict(zip(config.sweep, values, strict=True))) for values in points]


def _extended(values: dict[str, Any], folder: Path, depth: int) -> dict[str, Any]:
    if (name := values.pop("extends", None)) is None:
        return values
    if depth > _DEEPEST_EXTENDS:
        raise UsageError(f"The config {name} extends itself. Remove its `extends`.")
    path = _find(str(name), folder)
    return _merged(_extended(read_yaml(path), path.parent, depth + 1), values)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    def merge(key: str) -> bool:
        return key not in _TAKEN_WHOLE and isinstance(base.get(key), dict) and isinstance(changes[key], dict)

    return base | {key: _merged(base[key], value) if merge(key) else value for key, value in changes.items()}


def _find(name: str, folder: Path = Path()) -> Path:
    if (folder / name).is_file():
        return folder / name
    if name not in shipped_configs():
        raise UsageError(f"There is no config file or shipped config '{name}'. {suggestion(name, shipped_configs())}")
    return shipped_configs()[name]


def read_yaml(path: Path) -> dict[str, Any]:
    """The keys of a config file, unchecked."""
    try:
        values = _parse_yaml(read_text(path))
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "it is not text")
        line = f", line {mark.line + 1}" if mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {problem}. Mend it and run again.") from error
    if not isinstance(values, dict):
        raise UsageError(f"{path} is not a config. It should hold keys such as data, model and train.")
    return values


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"Cannot read --set {text}. Write KEY=VALUE, such as train.steps=100.")
    if re.match(r"\{[^:]*\}", value) and value != "{}":
        return key.strip(), value  # a brace pattern, not a mapping
    try:
        return key.strip(), _parse_yaml(value)
    except yaml.YAMLError:
        return key.strip(), value


def _assign(values: Any, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    try:
        for name in parents:
            if isinstance(values, dict) and values.get(name) is None:
                values[name] = {}
            values = values[int(name) if isinstance(values, list) else name]
        values[int(last) if isinstance(values, list) else last] = value
    except (TypeError, ValueError, IndexError) as error:
        raise UsageError(f"Cannot set {key}: there is no such section. Set the whole of its parent.") from error


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = "this key is required"
    elif error["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, not {without_secrets(repr(error['input'])):.60}"
    if not message.endswith((".", "?")):
        message += "."
    return f"{key}: {message}" if key else message
