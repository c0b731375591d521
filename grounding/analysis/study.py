"""Reads a study's finished runs, checks them against its config, and gives its verdicts, audits and headline."""

from dataclasses import dataclass
from pathlib import Path

from grounding.analysis import audits
from grounding.analysis.headline import Headline, find_headline
from grounding.analysis.records import Analysis, Finding
from grounding.analysis.verdicts import Evidence
from grounding.config.schema import WORLD, Config
from grounding.records import Inputs
from grounding.run_folder import (
    RUNS,
    is_finished,
    is_ours,
    read_inputs,
    read_metrics,
    read_run_config,
    read_trained,
    require_matching_run,
    run_path,
)
from grounding_datasets.common.errors import GroundingError
from grounding_eval.scores import Scores, read_scores


@dataclass
class FinishedRuns:
    folders: dict[str, list[Path]]  # each arm's, in seed order
    seeds: list[int]
    other_versions: list[str]  # a phrase for each library that some run had in another version than the study


@dataclass
class JudgedStudy:
    config: Config
    inputs: Inputs
    seeds: list[int]
    scores: dict[str, list[Scores]]
    records: audits.Records  # of every arm
    curves: audits.Curves  # of the trained arms
    analysis: Analysis
    audits: list[Finding]
    headline: Headline


def judge_study(study: Path) -> JudgedStudy:
    config, inputs = read_run_config(study), read_inputs(study)
    finished = finished_runs(study, config)
    scores = {arm: list(map(read_scores, runs)) for arm, runs in finished.folders.items()}
    records = {arm: list(map(read_trained, runs)) for arm, runs in finished.folders.items()}
    untouched = [name for name, arm in config.arms.items() if not arm.trained]
    trained = {arm: runs for arm, runs in records.items() if arm not in untouched}
    curves = {arm: list(map(read_metrics, finished.folders[arm])) for arm in trained}

    first_task = next(iter(next(iter(scores.values()))[0].tasks))
    evidence = Evidence(
        scores,
        config.verdict.model_copy(update={"primary": config.verdict.primary or first_task}),
        fixed=untouched,
        matched=not audits.unshared(config, [(config.arms[arm], runs) for arm, runs in trained.items()]),
        collapsed=[arm for arm in trained if audits.collapsed_losses(config, arm, curves[arm])],
    )
    analysis = evidence.analyze({name: arm.controls for name, arm in config.arms.items() if arm.controls}, untouched)
    if unfinished := sorted(set(config.seeds) - set(finished.seeds)):
        analysis["notes"].append(f"The seeds {unfinished} have not finished, and are left out.")
    findings = audits.audit(config, inputs, trained, curves, finished.other_versions, evidence, analysis)
    if any(source.path == WORLD for source in config.data.train):
        analysis["notes"].append("The planted world calibrates the instrument. It is no evidence about the real world.")
    headline = find_headline(analysis, config)
    return JudgedStudy(config, inputs, finished.seeds, scores, records, curves, analysis, findings, headline)


def finished_runs(study: Path, config: Config) -> FinishedRuns:
    """The runs of the seeds that every arm has finished, so that they stay paired. Each must match the study."""

    def path(arm: str, seed: int) -> Path:
        return run_path(study, arm, seed if config.arms[arm].trained else min(config.seeds))

    if not any(arm.controls for arm in config.arms.values()):
        raise GroundingError(f"{study} is one run, not a study. Name the study's folder, or use `grounding compare`.")
    seeds = [seed for seed in config.seeds if all(is_finished(path(arm, seed)) for arm in config.arms)]
    if not seeds:
        raise GroundingError(f"No seed of {study} has finished in every arm. Run the study again to complete it.")
    folders = {arm: list(dict.fromkeys(path(arm, seed) for seed in seeds)) for arm in config.arms}
    inputs = read_inputs(study)
    versions = [
        phrase for runs in folders.values() for run in runs for phrase in require_matching_run(run, config, inputs)
    ]
    return FinishedRuns(folders, seeds, list(dict.fromkeys(versions)))


def read_run_scores(folder: Path) -> Scores:
    """The scores of one run or one evaluation. A whole study is refused, with the path of one of its arms."""
    if is_ours(folder) and (folder / RUNS).is_dir():
        raise GroundingError(f"{folder} is a whole study. Name an arm's runs, such as {folder / RUNS}/grounded/*.")
    return read_scores(folder)


def source_run(scores: Scores) -> Path | None:
    """The run whose model was scored, if it is one and is still where it was."""
    if is_ours(scores.folder):
        return scores.folder
    model = Path(scores.summary.get("model") or scores.folder).expanduser()
    return model if is_ours(model) else None
