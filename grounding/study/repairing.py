"""Before a study goes on: checks the runs that it has, and clears damaged results so that they are made again."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from grounding.config.schema import Config
from grounding.run_folder import (
    INPUTS,
    MODEL,
    is_finished,
    is_ours,
    planned_runs,
    read_inputs,
    read_trained,
    refuse_other_config,
    require_matching_run,
    run_path,
    sole_writer,
)
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import NotARecord, write_json
from grounding_datasets.common.logs import log
from grounding_eval.scores import ROWS, SUMMARY, read_summary


def check_runs(folder: Path, study: Config, inputs: Mapping[str, Any]) -> None:
    """Refuse a study that holds a run of another config or of other data, and name the libraries that have changed."""
    upgrades: dict[str, None] = {}
    for arm, seed in planned_runs(study):
        run, config = run_path(folder, arm, seed), study.for_run(arm, seed)
        if is_ours(run):
            upgrades |= dict.fromkeys(require_matching_run(run, config, inputs))
        elif is_finished(run):
            refuse_other_config(run, config)
    if upgrades:
        log.warning(f"Since runs of {folder} were made, {'; '.join(upgrades)}. Each run records its own versions.")


def repair_run(run: Path, inputs: Mapping[str, Any]) -> None:
    """Get a run ready to go on. One whose scores or model are lost becomes unfinished; a damaged model is refused."""
    if not is_ours(run):
        return
    if (run / MODEL).exists():
        read_trained(run)
    if is_finished(run) and not ((run / MODEL).exists() and _has_whole_scores(run)):
        log.warning(f"The model or the scores of {run} are missing or damaged, and will be made again.")
        with sole_writer(run):
            (run / SUMMARY).unlink(missing_ok=True)
    if not is_finished(run):
        _require_whole_weights(run / MODEL)
        _record_versions(run, inputs["versions"])


def _has_whole_scores(run: Path) -> bool:
    try:
        tasks = read_summary(run)["tasks"]
        rows = [json.loads(line) for line in (run / ROWS).read_bytes().splitlines()]
        items = Counter(task for task, _ in {(row["task"], row["item"]) for row in rows})
        return all(items[name] >= summary["items"] for name, summary in tasks.items())
    except (NotARecord, FileNotFoundError, ValueError, LookupError, TypeError):
        return False


def _require_whole_weights(model: Path) -> None:
    for path in model.glob("*.safetensors"):
        try:
            with safe_open(path, "np"):
                pass
        except SafetensorError as error:
            raise GroundingError(f"{path} is damaged. Delete the folder {model} to train this run anew.") from error


def _record_versions(run: Path, versions: Mapping[str, str]) -> None:
    """A run that goes on after an upgrade is the work of both versions, and its record says so."""
    record = read_inputs(run)
    begun = record.get("versions", {})
    changed = {
        name: f"{begun[name]}, then {version}"
        for name, version in versions.items()
        if name in begun and begun[name].rpartition(", then ")[2] != version
    }
    if changed:
        write_json(run / INPUTS, {**record, "versions": begun | changed})
