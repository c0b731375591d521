"""The layout of study and run folders, and the rule that one is never reused for another config."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from filelock import FileLock, Timeout

from grounding.config.files import ConfigLike, Overrides, load_config, read_yaml, validated
from grounding.config.schema import Config
from grounding.records import Inputs, TrainedRun
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import NotARecord, read_versioned, write_json, write_text
from grounding_datasets.common.secrets import without_secrets_in
from grounding_eval.scores import QUESTIONS, ROWS, SUMMARY

FOLDER_FORMAT = 2
# For each format, what configs stored under it, or before it, meant by the keys that they lack. A key belongs here when
# its default is not what those releases did. `*` stands for each source or arm, as in `data.train.*.size`.
EARLIER_MEANINGS: dict[int, dict[str, Any]] = {
    1: {
        "train.tune": ["everything"],
        "losses.replay": 1.0,
        "losses.anchor": 0.0,
        "rules": 1,
    }
}

CONFIG, INPUTS = "config.yaml", "inputs.json"  # in a study and in each run
MODEL, METRICS, CHECKPOINT = "model", "metrics.jsonl", "checkpoint.safetensors"
LESSON, TEACHER = "lesson.json", "teacher"
RUNS, POINTS = "runs", "points"  # of a study, and of a sweep
TRAINING, SIGHT_WEIGHTS, CHANGES = "training.json", "sight.safetensors", "changes.safetensors"  # inside MODEL
_WRITTEN_HERE = [CONFIG, INPUTS, MODEL, METRICS, CHECKPOINT, ROWS, SUMMARY, QUESTIONS, RUNS, "tables", "figures"]
_WRITTEN_HERE += [LESSON, TEACHER, POINTS, "report.json", "report.html", "report.md"]
_CLAIM_LOCK, _WRITER_LOCK = ".claim.lock", ".grounding.lock"  # Locking empties a file, so no user may have these.
# These do not change what is asked, so a run may continue under other values.
_ONLY_HOW = {"checkpoint_every", "accumulate", "compile", "activation_checkpointing", "parallel", "trackers"}


class Taken(GroundingError):
    """Another process is writing the folder."""


def planned_runs(config: Config) -> list[tuple[str, int]]:
    """Each run's arm and seed, seed by seed. An untrained arm is the same under every seed, so it runs once."""
    return [
        (name, seed)
        for seed in config.seeds
        for name, arm in config.arms.items()
        if arm.trained or seed == min(config.seeds)
    ]


def run_path(study: Path, arm: str, seed: int) -> Path:
    return study / RUNS / arm / str(seed)


def point_path(sweep: Path, number: int) -> Path:
    return sweep / POINTS / str(number)


def is_ours(folder: Path) -> bool:
    """Whether it is a study or a run."""
    return (folder / CONFIG).is_file() and (folder / INPUTS).is_file()


def is_finished(run: Path) -> bool:
    return (run / SUMMARY).exists()


def read_run_config(folder: Path, overrides: Overrides = ()) -> Config:
    """The config of a study or a run, as the release that stored it meant it."""
    if not is_ours(folder):
        if (folder / _CLAIM_LOCK).exists():
            raise _damaged(folder, INPUTS if (folder / CONFIG).exists() else CONFIG)
        raise GroundingError(f"{folder} is not a folder that `grounding run` or `train` made. Check the path.")
    meanings = _earlier_meanings(folder)
    try:
        values = read_yaml(folder / CONFIG)
    except GroundingError as error:
        raise _damaged(folder, CONFIG) from error
    for key, meaning in meanings:
        for _, section, name in _places(values, key):
            section.setdefault(name, meaning)
    return validated(values, overrides, str(folder / CONFIG))


def load_config_for(folder: Path, source: ConfigLike, overrides: Overrides) -> Config:
    """The config to run into `folder`. Keys that it leaves out keep the defaults under which the folder was begun."""
    if isinstance(source, str | os.PathLike) and Path(source).name == CONFIG and is_ours(Path(source).parent):
        config = read_run_config(Path(source).parent, overrides)
    else:
        config = load_config(source, overrides)
    if not is_ours(folder):
        return config
    stored, given = read_run_config(folder).model_dump(), config.model_dump(exclude_unset=True)
    earlier: dict[str, Any] = {}
    for key, meaning in _earlier_meanings(folder):
        begun_so = {place for place, section, name in _places(stored, key) if section.get(name) == meaning}
        chosen = {place for place, section, name in _places(given, key) if name in section}
        earlier |= {place: meaning for place, _, _ in _places(config.model_dump(), key) if place in begun_so - chosen}
    return load_config(config, earlier) if earlier else config


def _earlier_meanings(folder: Path) -> list[tuple[str, Any]]:
    stored_format = read_inputs(folder)["format"]
    tables = [table for number, table in sorted(EARLIER_MEANINGS.items()) if number >= stored_format]
    return [entry for table in tables for entry in table.items()]


def _places(values: Any, key: str, prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """Where a dotted key belongs in a config's values: its full name, its section, and its name in the section."""
    name, _, rest = key.partition(".")
    if isinstance(values, dict) and not rest:
        yield prefix + name, values, name
    elif isinstance(values, dict | list):
        for child, inner in values.items() if isinstance(values, dict) else enumerate(values):
            if name in ("*", child):
                yield from _places(inner, rest, f"{prefix}{child}.")


def _damaged(folder: Path, name: str) -> GroundingError:
    if (folder / RUNS).is_dir() or (folder / POINTS).is_dir():
        remedy = "Delete it if it is there, and run the study again with its first config; finished runs are kept"
    else:
        remedy = f"If {folder} is a run, delete it and run the command that made it again"
    return GroundingError(f"{folder / name} is missing or damaged, or grounding did not write it. {remedy}.")


def _read_record(folder: Path, name: str) -> dict[str, Any]:
    try:
        return read_versioned(folder / name, FOLDER_FORMAT)
    except NotARecord as error:
        raise _damaged(folder, name) from error


def read_inputs(folder: Path) -> Inputs:
    record = _read_record(folder, INPUTS)
    if "digests" not in record:
        raise _damaged(folder, INPUTS)
    return cast(Inputs, record)


def read_trained(run: Path) -> TrainedRun:
    """What a run was given and what it did."""
    if (run / RUNS).is_dir():
        raise GroundingError(f"{run} is a whole study. Name one of its runs, such as {run}/runs/grounded/0.")
    if (run / POINTS).is_dir():
        raise GroundingError(f"{run} is a sweep. Name one of its studies or runs, under {run / POINTS}.")
    if not (run / MODEL).exists():
        raise GroundingError(f"{run} has not finished training. Run the command that made it again.")
    return cast(TrainedRun, {**read_inputs(run), **_read_record(run, f"{MODEL}/{TRAINING}")})


def read_metrics(run: Path) -> list[dict[str, Any]]:
    try:
        text = (run / METRICS).read_text(encoding="utf-8") if (run / METRICS).exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # A kill can leave the last line unfinished.
    except ValueError as error:
        raise GroundingError(f"{run / METRICS} is damaged. Delete it; only this run's curves are lost.") from error


def read_questions(study: Path) -> list[dict[str, str]]:
    """Each item's `task`, `item`, `text` and `answer`."""
    path = study / QUESTIONS
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
    except ValueError as error:
        raise GroundingError(f"{path} is damaged. Run the study again, which rewrites it.") from error


def config_differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """A phrase for each key whose value differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from config_differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key} was {old!r:.80} and is now {new!r:.80}"


def _settings(config: Config) -> dict[str, Any]:
    """What decides a config's results. A renewed signature does not."""
    settings = without_secrets_in(config.model_dump(mode="json", exclude={"device": True, "train": _ONLY_HOW}))
    # Earlier releases read every task file so, and a study that they began may need the option to go on.
    settings["eval"]["tasks"] = [name.replace("?labels=0", "") for name in settings["eval"]["tasks"]]
    return settings


def _shared_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The names under which two records differ. One that an earlier release did not record is no difference."""
    return [name for name in old if name in new and old[name] != new[name]]


def version_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each library whose version differs between two `inputs.json` records."""
    before, after = old.get("versions", {}), new.get("versions", {})
    return [
        f"versions.{name} was {before[name]} and is now {after[name]}" for name in _shared_differences(before, after)
    ]


def run_differences(first: Path, second: Path) -> list[str]:
    """What differs between two runs, besides their seeds.

    Each phrase starts with a config key, such as `train.steps` or `arms.text`, or with `digests.` or `versions.`.
    """
    settings = [_settings(read_run_config(run)) | {"seeds": None} for run in (first, second)]
    old, new = read_inputs(first), read_inputs(second)
    data = [f"digests.{name} differs" for name in _shared_differences(old["digests"], new["digests"])]
    return [*config_differences(settings[0], settings[1]), *data, *version_differences(old, new)]


def require_matching_run(run: Path, config: Config, inputs: Mapping[str, Any]) -> list[str]:
    """Refuse a run that was not made with this config and the data, tasks and towers of `inputs`.

    `config` is the run's, or that of its study. Returns the differences of versions, which the caller must show:
    a study may go on after an upgrade, but never unnoticed.
    """
    stored, stored_inputs = read_run_config(run), read_inputs(run)
    if run.parent.name in config.arms and run.name in map(str, config.seeds):
        config = config.for_run(run.parent.name, int(run.name))
    changes = list(config_differences(_settings(stored), _settings(config)))
    changes += [f"its {name} changed" for name in _shared_differences(stored_inputs["digests"], inputs["digests"])]
    if changes:
        raise GroundingError(
            f"The run {run} does not match its study: {'; '.join(changes[:3])}. Undo the change, or run the study into "
            "another --out, or delete that run to have it made again."
        )
    return version_differences(stored_inputs, inputs)


def refuse_other_config(folder: Path, config: Config) -> None:
    """Refuse a folder that holds another config's results, or a user's file under a name that a run would write."""
    if is_ours(folder):
        changes = list(config_differences(_settings(read_run_config(folder)), _settings(config)))
    elif folder.is_file():
        raise GroundingError(f"{folder} is a file, and nothing is ever overwritten. Choose another --out.")
    else:
        changes = _changes_in_incomplete(folder, config)
    if changes:
        raise GroundingError(
            f"{folder} was made with another config: {'; '.join(changes[:3])}. Choose another --out, or run "
            f"{folder / CONFIG} to continue it."
        )


def _changes_in_incomplete(folder: Path, config: Config) -> list[str]:
    """Check a folder that lacks a record. A claim may have been cut short, and a study's runs can vouch for it."""
    taken = [name for name in _WRITTEN_HERE if os.path.lexists(folder / name)]
    if not taken or is_ours(folder):  # Another process has just claimed it, and `claim` will look again.
        return []
    if not (folder / _CLAIM_LOCK).exists() or not {CONFIG, INPUTS} & set(taken):
        raise GroundingError(
            f"{folder} already holds a {taken[0]}, and nothing is ever overwritten. Choose another --out."
        )
    if taken != [INPUTS] and RUNS not in taken and POINTS not in taken:
        raise _damaged(folder, INPUTS if CONFIG in taken else CONFIG)
    if CONFIG in taken:
        return list(config_differences(_settings(load_config(folder / CONFIG)), _settings(config)))
    read_inputs(folder)
    return []


def claim(folder: Path, config: Config, inputs: Mapping[str, Any]) -> None:
    """Make the folder this config's, or check that it is, with the same data and towers. No secret is stored."""
    if not (folder / _CLAIM_LOCK).exists():
        refuse_other_config(folder, config)  # A refused folder is left without even a lock.
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _CLAIM_LOCK):
        refuse_other_config(folder, config)
        if not is_ours(folder):
            write_json(folder / INPUTS, {"format": FOLDER_FORMAT, **inputs})
        if not (folder / CONFIG).exists():
            values = without_secrets_in(config.model_dump(mode="json"))
            write_text(folder / CONFIG, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
        if changed := _shared_differences(inputs["digests"], read_inputs(folder)["digests"]):
            raise GroundingError(
                f"Since {folder} was started, its {changed[0]} changed, so new runs would not match the old. "
                "Restore it, or choose another --out."
            )


@contextmanager
def sole_writer(folder: Path, patience: float = 3) -> Iterator[None]:
    """Lock a folder against other processes. The default wait lets a killed study's workers notice and leave."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _WRITER_LOCK)
    try:
        lock.acquire(timeout=patience)
    except Timeout as error:
        raise Taken(f"Another process is writing {folder}. Wait for it, or choose another --out.") from error
    try:
        yield
    finally:
        lock.release()
