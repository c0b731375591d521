"""Reads and writes a run's `model/` folder."""

import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from grounding.config.schema import Config
from grounding.model.building import bridge_for, vision_tower
from grounding.model.joint import JointModel
from grounding.run_folder import CHANGES, MODEL, SIGHT_WEIGHTS, read_run_config, read_trained
from grounding_datasets.common.errors import GroundingError, reason
from grounding_datasets.common.files import expand_variables
from grounding_encoders.hub import weights_digest
from grounding_encoders.text import load_language_model
from grounding_encoders.tokenization import load_tokenizer
from grounding_encoders.tuning import merge_changes, stored_changes

# Format 1 of runs, and formats 1 and 2 of checkpoints, kept the objectives' weights in the bridge.
_MOVED_WEIGHTS = {
    "bridge.logit_bias": "objectives.siglip.logit_bias",
    "bridge.token_projection.": "objectives.token_contrastive.projection.",
    "bridge.imagination.": "objectives.imagine.linear.",
}
_EARLIER_ORDER = ["text.", "vision.", "bridge.log_", "objectives.siglip", "bridge.", "objectives.token", "objectives."]


def current_name(name: str) -> str:
    """A stored weight's name in today's model."""
    for old, new in _MOVED_WEIGHTS.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def earlier_place(name: str) -> int:
    """Sorts weights as they stood in those formats, which old checkpoints' numbers and old indexes' hashes follow."""
    return next(place for place, prefix in enumerate(_EARLIER_ORDER) if name.startswith(prefix))


def save_model(model: JointModel, tokenizer: Any, folder: Path) -> None:
    """Write the text tower, or only its changes if its own weights were frozen, and all else that was trained."""
    if model.text_is_frozen:
        model.text.config.architectures = [type(model.text).__name__]
        model.text.config.save_pretrained(folder)
        save_file(stored_changes(model.text), folder / CHANGES)
    else:
        model.text.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items() if not name.startswith("text.")}
    if weights:
        save_file(weights, folder / SIGHT_WEIGHTS)


def base_location(config: Config) -> str | None:
    """Where a run's pretrained LM is to be found again from any working folder."""
    name = config.model.text.name and expand_variables(config.model.text.name)
    return os.path.abspath(name) if name and os.path.isdir(name) else name


def load_run_lm(run: Path) -> Any:
    """Load a run's text tower as a plain transformers model, with any changes merged into the pretrained one."""
    if not (run / MODEL / CHANGES).exists():
        return load_language_model(str(run / MODEL))
    record, name = read_trained(run), str(read_run_config(run).model.text.name)
    base = os.path.expanduser(record["base"] or name)
    lm = load_language_model(base if os.path.isdir(base) else expand_variables(name))
    if weights_digest(lm) != record["digests"]["text tower"]:
        raise GroundingError(
            f"{run} holds only its changes to '{name}', which has other weights than when the run was trained. "
            "Restore that version."
        )
    merge_changes(lm, _read_weights(run / MODEL / CHANGES))
    return lm


def load_model(run: Path, with_frozen_tower: bool = True) -> tuple[JointModel, Any, Config]:
    """Load a trained run's model, with its tokenizer and config. No objective is imported or built.

    Without its frozen tower, the model takes that tower's cached features in place of pixels.
    """
    config, record, text = read_run_config(run), read_trained(run), load_run_lm(run)
    tokenizer, frozen = load_tokenizer(str(run / MODEL)), config.model.vision.mode == "frozen"
    if config.arm.images == "none":
        return JointModel(text, None, None).eval(), tokenizer, config
    vision = vision_tower(config, config.seed, for_test=True) if with_frozen_tower or not frozen else None
    assert record["vision"]
    expected = record["vision"].get("test_weights", record["vision"]["weights"])
    if frozen and vision is not None and weights_digest(vision) != expected:
        raise GroundingError(
            f"The vision tower '{config.model.vision.name}' has other weights than when {run} was trained. "
            "Restore that version."
        )
    weights = read_sight_weights(run)
    model = JointModel(text, vision, bridge_for(text, len(weights["bridge.head.image_norm.weight"]), config))
    model.bridge.load_state_dict(_under("bridge.", weights))
    if vision is not None and not frozen:
        vision.load_state_dict(_under("vision.", weights))
    return model.eval(), tokenizer, config


def model_digest(model: JointModel, run: Path) -> str:
    """A hash of a loaded model and its run's objectives, by which an index knows it."""
    stored = read_sight_weights(run) if model.bridge is not None else {}
    names = sorted((name for name in stored if name.startswith("objectives.")), key=_in_module_order)
    weights = model.state_dict() | {name: stored[name] for name in names}
    return weights_digest({name: weights[name] for name in sorted(weights, key=earlier_place)})


def _in_module_order(name: str) -> tuple[str, bool]:
    module, _, kind = name.rpartition(".")
    return module, kind == "bias"


def load_objective_weights(run: Path, name: str) -> dict[str, Tensor]:
    return _under(f"objectives.{name}.", read_sight_weights(run))


def read_sight_weights(run: Path) -> dict[str, Tensor]:
    return {current_name(name): tensor for name, tensor in _read_weights(run / MODEL / SIGHT_WEIGHTS).items()}


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise GroundingError(
            f"Cannot read {path} ({reason(error)}). Copy it again, or delete {path.parent} and train the run again."
        ) from error


def _under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
