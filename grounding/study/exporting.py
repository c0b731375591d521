"""`export`: a run's text tower as a plain transformers folder with a model card."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from grounding.reporting.text_formats import markdown_table
from grounding.reporting.wording import Table, level
from grounding.run_folder import CHANGES, MODEL, SIGHT_WEIGHTS, TRAINING, read_run_config, read_trained
from grounding_datasets.common.files import StrPath, atomic, read_json, require_unused, write_text
from grounding_datasets.common.secrets import without_secrets
from grounding_eval.scores import read_summary


def export(run: StrPath, out: StrPath) -> dict[str, Any]:
    """Export a run's text tower, exactly as it was scored. Its changes, if it holds no more, are merged."""
    card = _model_card(Path(run))
    require_unused(Path(out))
    with atomic(Path(out).resolve()) as scratch:
        shutil.copytree(Path(run) / MODEL, scratch, ignore=shutil.ignore_patterns(SIGHT_WEIGHTS, TRAINING, CHANGES))
        if (Path(run) / MODEL / CHANGES).exists():
            from grounding.model.stored import load_run_lm  # Only merging needs torch.
            from grounding_encoders.hub import quiet

            with quiet():
                load_run_lm(Path(run)).save_pretrained(scratch)
        for path in scratch.glob("*config.json"):
            _forget_local_paths(path)
        (scratch / "README.md").write_text(card, encoding="utf-8")
    return {"out": str(out), "files": sorted(path.name for path in Path(out).iterdir())}


def _forget_local_paths(path: Path) -> None:
    """transformers records where a tokenizer or a model was loaded from, and does not need it to load them again."""
    settings = read_json(path)
    local = [key for key in settings if key.endswith(("_path", "_file")) and Path(str(settings[key])).is_absolute()]
    if local:
        write_text(path, json.dumps({key: value for key, value in settings.items() if key not in local}, indent=2))


def _public_name(name: str | None) -> str:
    """A hub id whole, and of a local folder only its own name."""
    if name is None:
        return "new"
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists()
    return name if is_hub_id else Path(without_secrets(name)).name


def _model_card(run: Path) -> str:
    """The export's README. It names no local path, because cards get published."""
    config, record = read_run_config(run), read_trained(run)
    losses = record.get("losses") or config.loss_weights(config.arm)
    architecture = read_json(run / MODEL / "config.json")["architectures"][0]
    family, tag = ("masked", "fill-mask") if "MaskedLM" in architecture else ("causal", "text-generation")
    facts = {
        "arm": next(iter(config.arms)),
        "seed": config.seed,
        "text tower": _public_name(config.model.text.name),
        "images": config.arm.images,
        "vision tower": "none" if config.arm.images == "none" else _public_name(config.model.vision.name),
        "losses": ", ".join(_public_name(name) for name in losses) if config.arm.trained else "none",
        "trained in the text tower": ", ".join(sorted(config.tuned_parts)) if config.arm.trained else "nothing",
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
