"""Reads a config from YAML, applies `--set` overrides, and turns mistakes into one paragraph."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from grounding.config.schema import Config
from grounding_datasets.common.errors import UsageError, suggestion
from grounding_datasets.common.files import StrPath, read_text

ConfigLike = Config | StrPath | Mapping[str, Any] | None
Overrides = Iterable[str] | Mapping[str, Any]
_TAKEN_WHOLE = ("config", "options", "arms", "sweep")  # Half of one and half of another would make no sense.
_DEEPEST_EXTENDS = 20


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: `1e-3` is a number, and a repeated key is a mistake."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value) for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if keys[place] in keys[:place]:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is there twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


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
    """`source` is a YAML file, a shipped config's name, or a mapping. With none, the planted world."""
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
        _assign(values, key, value)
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
        values = yaml.load(read_text(path), _Loader)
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
        return key.strip(), yaml.load(value, _Loader)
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
        message = f"{message[0].lower()}{message[1:]}, not {error['input']!r:.60}"
    return f"{key}: " * bool(key) + message + "." * (message[-1] not in ".?")
