"""`run_study` and `train`: from a config to finished run folders."""

import re
from pathlib import Path
from typing import Any

from grounding.config.files import ConfigLike, Overrides, sweep_points
from grounding.config.schema import Config
from grounding.reporting import report
from grounding.run_folder import (
    claim,
    is_finished,
    is_ours,
    load_config_for,
    planned_runs,
    point_path,
    read_trained,
    refuse_other_config,
    run_path,
)
from grounding.study.repairing import check_runs, repair_run
from grounding_datasets.common.errors import UsageError, suggestion
from grounding_datasets.common.files import StrPath, write_jsonl
from grounding_datasets.common.logs import log
from grounding_datasets.common.progress import launched_rank
from grounding_eval.scores import QUESTIONS, question_texts, read_summary


def run_study(
    config: ConfigLike = None, *, out: StrPath, overrides: Overrides = (), only: str | None = None
) -> dict[str, Any]:
    """Train and score every arm under every seed, and return the report. Finished runs are not redone.

    With `only` (`ARM` or `ARM/SEED`), just those runs are made. While others are missing, the result is `pending`.
    """
    study, folder = load_config_for(Path(out), config, overrides), Path(out)
    points = sweep_points(study) if study.sweep else [study]
    for point in points:
        if not any(arm.controls for arm in point.arms.values()):
            raise UsageError("No arm has a control, so there is nothing to compare. Add one to arms, or use `train`.")
        _select(point, only)
        _require_enough_samples(point)
    refuse_other_config(folder, study)
    return _run_sweep(study, points, folder, only) if study.sweep else _run(study, folder, only)


def _run_sweep(sweep: Config, points: list[Config], folder: Path, only: str | None) -> dict[str, Any]:
    is_main, pending = not launched_rank()[0], []
    if is_main:
        claim(folder, sweep, {"digests": {}})
    for number, point in enumerate(points):
        log.info("Point %d of %d", number + 1, len(points))
        pending += [f"{number}/{run}" for run in _run(point, point_path(folder, number), only).get("pending", [])]
    return {} if not is_main else {"pending": pending} if pending else report(folder)


def _run(study: Config, folder: Path, only: str | None) -> dict[str, Any]:
    from grounding.data.preparation import prepare  # torch takes seconds to import, so mistakes are caught first.
    from grounding.distributed import join
    from grounding.study.workers import make_runs

    ranks, device = join(study.device)
    prepared = prepare(study, device)
    if ranks.is_main:
        check_runs(folder, study, prepared.record)
        claim(folder, study, prepared.record)
        write_jsonl(folder / QUESTIONS, question_texts(prepared.tasks))
        for run in _select(study, only):
            repair_run(run_path(folder, *run), prepared.record)
    make_runs([(study.for_run(*run), run_path(folder, *run)) for run in _select(study, only)], prepared, ranks, device)
    if not ranks.is_main:
        return {}
    pending = [f"{arm}/{seed}" for arm, seed in planned_runs(study) if not is_finished(run_path(folder, arm, seed))]
    return {"pending": pending} if pending else report(folder)


def train(config: ConfigLike, *, out: StrPath, overrides: Overrides = ()) -> dict[str, Any]:
    """Train and score one model: the config's `grounded` arm (or else its last) under its first seed."""
    study, folder = load_config_for(Path(out), config, overrides), Path(out)
    if study.sweep:
        raise UsageError("`train` makes one model, and this config has a sweep. Use `run`, or --set sweep=null.")
    run = study.for_run("grounded" if "grounded" in study.arms else list(study.arms)[-1], study.seeds[0])
    refuse_other_config(folder, run)
    _require_enough_samples(run)

    from grounding.data.preparation import prepare
    from grounding.distributed import join
    from grounding.study.run import execute_run

    ranks, device = join(run.device)
    prepared = prepare(run, device)
    if ranks.is_main and is_ours(folder):
        claim(folder, run, prepared.record)  # Changed data are refused before anything is repaired.
        repair_run(folder, prepared.record)
    execute_run(run, prepared, folder, ranks, device)
    if not ranks.is_main:
        return {}
    record: dict[str, Any] = dict(read_trained(folder))
    shown: dict[str, Any] = {
        key: record[key] for key in ("step", "tokens", "data", "caption_loss", "retrieval") if key in record
    }
    return {"run": str(folder), **shown, "tasks": read_summary(folder)["tasks"]}


def _select(config: Config, only: str | None) -> list[tuple[str, int]]:
    if only is None:
        return planned_runs(config)
    arm, _, seed = only.partition("/")
    if arm not in config.arms:
        raise UsageError(f"--only names the arm '{arm}', which the study lacks. {suggestion(arm, config.arms)}")
    if seed and not (re.fullmatch(r"[0-9]+", seed) and int(seed) in config.seeds):
        raise UsageError(
            f"--only names the seed '{seed}', and the study's seeds are {config.seeds}. Choose one of them."
        )
    any_seed = not seed or not config.arms[arm].trained
    return [run for run in planned_runs(config) if run[0] == arm and (any_seed or run[1] == int(seed))]


def _require_enough_samples(config: Config) -> None:
    processes, train = launched_rank()[1], config.train
    later_stages = [stage for stage in (config.say, config.instruct) if stage]
    size = min([train.batch_size // (train.read_every or 1), *(stage.batch_size for stage in later_stages)])
    if size < processes * train.accumulate:
        raise UsageError(
            f"A batch size is the whole step's, and {size} samples are too few for {processes} "
            f"processes of {train.accumulate} parts each. Raise it."
        )
