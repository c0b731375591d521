"""`export`: a run's text tower as a plain transformers folder with a model card."""

import shutil
from pathlib import Path
from typing import Any

from grounding.reporting.text_formats import markdown_table
from grounding.reporting.wording import Table, level
from grounding.run_folder import MODEL, SIGHT_WEIGHTS, TRAINING, read_run_config, read_trained
from grounding_datasets.common.files import StrPath, atomic, read_json, require_unused
from grounding_eval.scores import read_summary


def export(run: StrPath, out: StrPath) -> dict[str, Any]:
    """The files are copied, not converted, so the export is exactly the model that was scored."""
    card = _model_card(Path(run))
    require_unused(Path(out))
    with atomic(Path(out).resolve()) as scratch:
        shutil.copytree(Path(run) / MODEL, scratch, ignore=shutil.ignore_patterns(SIGHT_WEIGHTS, TRAINING))
        (scratch / "README.md").write_text(card, encoding="utf-8")
    return {"out": str(out), "files": sorted(path.name for path in Path(out).iterdir())}


def _model_card(run: Path) -> str:
    """It names no local path, because cards get published."""
    config, record = read_run_config(run), read_trained(run)

    def public(name: str | None) -> str:
        return "new" if name is None else Path(name).name if Path(name).exists() or name.count("/") > 1 else name

    architecture = read_json(run / MODEL / "config.json")["architectures"][0]
    family, tag = ("masked", "fill-mask") if "MaskedLM" in architecture else ("causal", "text-generation")
    facts = {
        "arm": next(iter(config.arms)),
        "seed": config.seed,
        "text tower": public(config.model.text.name),
        "images": config.arm.images,
        "vision tower": "none" if config.arm.images == "none" else public(config.model.vision.name),
        "losses": ", ".join(config.loss_weights(config.arm)) if config.arm.trained else "none",
        "steps": f"{min(record['step'], config.train.steps):,} of {config.train.batch_size} pairs",
        "then taught to say": ", ".join(config.say.properties) if config.say and config.arm.says else "nothing",
        "then tuned on instructions": f"{config.instruct.steps:,} steps"
        if config.instruct and record["step"]
        else "no",
        "training samples": f"{record['data']['train']['samples']:,}",
        "hash of the training data": record["digests"]["training data"],
        "grounding version": record["versions"]["grounding"],
    }
    scores = [
        [
            name,
            f"{task['items']:,}",
            str(task["shots"]),
            *(level(task.get(key)) for key in ("acc", "chance", "constant")),
        ]
        for name, task in read_summary(run).get("tasks", {}).items()
        if "acc" in task
    ]
    sections = [
        f"---\nlibrary_name: transformers\npipeline_tag: {tag}\ntags: [grounding]\n---\n",
        "# Text tower of a grounding run\n",
        f"A {family} language model that reads text only. Its starting model's and data's licenses apply.\n",
        markdown_table(Table("Training", ["what", "value"], [[name, str(value)] for name, value in facts.items()], 2)),
        markdown_table(
            Table("Text-only accuracy (%)", ["task", "items", "shots", "acc", "chance", "constant"], scores)
        ),
        "These are one run's scores. Whether images helped is for its study's report to say.\n",
    ]
    return "\n".join(sections)
