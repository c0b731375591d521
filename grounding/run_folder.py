"""The layout of study and run folders, and the rule that one is never reused for another config."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from grounding.config.files import load_config
from grounding.config.schema import Config
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import read_versioned, write_json, write_text
from grounding_eval.scores import QUESTIONS, ROWS, SUMMARY

FOLDER_FORMAT = 1
CONFIG, INPUTS = "config.yaml", "inputs.json"  # in a study and in each run
MODEL, METRICS, CHECKPOINT = "model", "metrics.jsonl", "checkpoint.safetensors"
LESSON, TEACHER = "lesson.json", "teacher"
POINTS = "points"  # of a sweep
TRAINING, SIGHT_WEIGHTS = "training.json", "sight.safetensors"  # inside MODEL
_WRITTEN_HERE = [CONFIG, INPUTS, MODEL, METRICS, CHECKPOINT, ROWS, SUMMARY, QUESTIONS, "runs", "tables", "figures"]
_WRITTEN_HERE += [LESSON, TEACHER, POINTS, "report.json", "report.html", "report.md"]
_CLAIM_LOCK = ".claim.lock"
# These do not change what is asked, so a run may continue under other values.
_ONLY_HOW = {"checkpoint_every", "accumulate", "compile", "activation_checkpointing", "parallel", "trackers"}


class Taken(GroundingError):
    """Another process is writing the folder."""


def planned_runs(config: Config) -> list[tuple[str, int]]:
    """Seed by seed. An untrained arm is the same under every seed, so it runs once."""
    return [
        (name, seed)
        for seed in config.seeds
        for name, arm in config.arms.items()
        if arm.trained or seed == min(config.seeds)
    ]


def run_path(study: Path, arm: str, seed: int) -> Path:
    return study / "runs" / arm / str(seed)


def point_path(sweep: Path, number: int) -> Path:
    return sweep / POINTS / str(number)


def is_ours(folder: Path) -> bool:
    """Whether it is a study or a run."""
    return (folder / CONFIG).is_file() and (folder / INPUTS).is_file()


def is_finished(run: Path) -> bool:
    return (run / SUMMARY).exists()


def read_run_config(folder: Path) -> Config:
    if not is_ours(folder):
        raise GroundingError(f"{folder} is not a folder that `grounding run` or `train` made. Check the path.")
    read_inputs(folder)
    return load_config(folder / CONFIG)


def read_inputs(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / INPUTS, FOLDER_FORMAT)


def read_trained(run: Path) -> dict[str, Any]:
    """What a run was given and what it did."""
    if (run / "runs").is_dir():
        raise GroundingError(f"{run} is a whole study. Name one of its runs, such as {run}/runs/grounded/0.")
    if (run / POINTS).is_dir():
        raise GroundingError(f"{run} is a sweep. Name one of its studies or runs, under {run / POINTS}.")
    if not (run / MODEL / TRAINING).exists():
        raise GroundingError(f"{run} has not finished training. Run the command that made it again.")
    return read_inputs(run) | read_versioned(run / MODEL / TRAINING, FOLDER_FORMAT)


def read_metrics(run: Path) -> list[dict[str, Any]]:
    text = (run / METRICS).read_text(encoding="utf-8") if (run / METRICS).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]  # A kill can leave the last line unfinished.


def config_differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from config_differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield f"{key} was {old!r:.80} and is now {new!r:.80}"


def refuse_other_config(folder: Path, config: Config) -> None:
    if not is_ours(folder):
        taken = [name for name in _WRITTEN_HERE if (folder / name).exists()]
        being_claimed = taken == [INPUTS] and (folder / _CLAIM_LOCK).exists()
        if (taken and not being_claimed) or folder.is_file():
            what = f"already holds a {taken[0]}" if taken else "is a file"
            raise GroundingError(f"{folder} {what}, and nothing is ever overwritten. Choose another --out.")
        return
    stored = read_run_config(folder)
    free = {"device": True, "train": _ONLY_HOW}
    old, new = (each.model_dump(exclude=free) for each in (stored, config))  # type: ignore[arg-type]
    if changes := list(config_differences(old, new)):
        raise GroundingError(
            f"{folder} was made with another config: {'; '.join(changes[:3])}. Choose another --out, or run "
            f"{folder / CONFIG} to continue it."
        )


def claim(folder: Path, config: Config, inputs: dict[str, Any]) -> None:
    """Make the folder this config's, or check that it is, with the same data and towers."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _CLAIM_LOCK):
        refuse_other_config(folder, config)
        if not (folder / CONFIG).exists():
            write_json(folder / INPUTS, {"format": FOLDER_FORMAT, **inputs})
            write_text(folder / CONFIG, config.to_yaml())
        stored = read_inputs(folder)["digests"]
        if changed := [name for name, value in inputs["digests"].items() if stored.get(name) != value]:
            raise GroundingError(
                f"Since {folder} was started, its {changed[0]} changed, so new runs would not match the old. "
                "Restore it, or choose another --out."
            )


@contextmanager
def sole_writer(folder: Path, patience: float = 3) -> Iterator[None]:
    """By default it waits long enough for a killed study's workers to notice and leave."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=patience)
    except Timeout as error:
        raise Taken(f"Another process is writing {folder}. Wait for it, or choose another --out.") from error
    try:
        yield
    finally:
        lock.release()
