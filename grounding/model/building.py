"""Builds a joint model from its config, saves it, and loads it again."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from grounding.config.schema import Config
from grounding.config.sections.model import Model
from grounding.model.joint import Bridge, JointModel
from grounding.run_folder import MODEL, SIGHT_WEIGHTS, read_run_config, read_trained
from grounding_datasets.common.errors import GroundingError, UsageError, reason
from grounding_datasets.common.files import expand_variables
from grounding_datasets.sampling import stream_seed
from grounding_encoders import layers
from grounding_encoders.hardware import seed_generators
from grounding_encoders.hub import weights_digest
from grounding_encoders.text import (
    ENCODER_DECODER,
    family_of,
    hidden_states,
    load_language_model,
    new_language_model,
    untie_embeddings,
)
from grounding_encoders.tokenization import load_tokenizer
from grounding_encoders.vision import VisionTower, build_vision_tower

_CPU = torch.device("cpu")
# Where format 1 of runs, and formats 1 and 2 of checkpoints, keep the objectives' weights.
_MOVED_WEIGHTS = {
    "bridge.logit_bias": "objectives.siglip.logit_bias",
    "bridge.token_projection.": "objectives.token_contrastive.projection.",
    "bridge.imagination.": "objectives.imagine.linear.",
}


def text_tower(config: Model, tokenizer: Any, seed: int) -> Any:
    seed_generators(stream_seed(seed, "text weights"), _CPU)
    if config.text.name:
        return load_language_model(expand_variables(config.text.name))
    return new_language_model(config.text.config or {}, tokenizer, config.text.narrow_first_block)


def teacher_lm(config: Model, tokenizer: Any, trained: Path | None = None) -> Any:
    """Load the teacher LM. Without the folder of its run, a new one has random weights, for checks and rehearsals."""
    assert config.teacher
    name = expand_variables(config.teacher.name) if config.teacher.name else trained and str(trained / MODEL)
    lm = load_language_model(name) if name else new_language_model(config.teacher.config or {}, tokenizer)
    if family_of(lm.config) == ENCODER_DECODER:
        raise UsageError("The teacher is an encoder-decoder model. Use one of the text tower's kind.")
    return lm


def vision_tower(config: Model, seed: int, for_test: bool = False) -> VisionTower:
    seed_generators(stream_seed(seed, "vision weights"), _CPU)
    vision = config.vision
    size = (for_test and vision.test_image_size) or vision.image_size
    name = vision.name and expand_variables(vision.name)
    return build_vision_tower(vision.library, name, vision.mode != "new", size, vision.options, vision.grid)


def build_model(config: Config, tokenizer: Any, image_width: int) -> JointModel:
    """Build a run's model. Each part draws its weights from a stream of its own, so a seed's arms start alike."""
    text = text_tower(config.model, tokenizer, config.seed)
    if config.say:
        untie_embeddings(text)
    if config.arm.images == "none":
        return JointModel(text, None, None)
    vision = None if config.model.vision.mode == "frozen" else vision_tower(config.model, config.seed)
    seed_generators(stream_seed(config.seed, "bridge weights"), _CPU)
    return JointModel(text, vision, Bridge(text, image_width, config.model))


def set_up_text(text: Any, config: Config) -> None:
    if count := config.train.frozen_text_layers:
        layers.freeze_first(
            text, count, lambda: hidden_states(text, input_ids=torch.tensor([[1, 2]], device=text.device))
        )


def set_up_vision(vision: VisionTower, config: Config) -> None:
    settings, pixels = config.train, vision.mean.new_zeros(2, vision.image_size, vision.image_size, 3)
    if settings.frozen_vision_layers:
        layers.freeze_first(vision, settings.frozen_vision_layers, lambda: vision(pixels))
    if settings.patch_dropout:
        layers.drop_patches(vision, settings.patch_dropout, lambda: vision(pixels))


def set_up_for_training(model: JointModel, config: Config) -> None:
    settings = config.train
    set_up_text(model.text, config)
    if model.vision is not None:
        set_up_vision(model.vision, config)
    if settings.activation_checkpointing:
        layers.rerun_in_backward(model)
    if settings.compile:
        layers.compile_blocks(model)


def save_model(model: JointModel, tokenizer: Any, folder: Path) -> None:
    """Write a plain transformers folder, with all else that was trained in one more file."""
    model.text.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items() if not name.startswith("text.")}
    if weights:
        save_file(weights, folder / SIGHT_WEIGHTS)


def load_run_lm(run: Path) -> Any:
    """Load a run's text tower, as a plain transformers model."""
    return load_language_model(str(run / MODEL))


def load_model(run: Path, with_frozen_tower: bool = True) -> tuple[JointModel, Any, Config]:
    """Load a trained run's model, with its tokenizer and config. No objective is imported or built.

    Without its frozen tower, the model takes that tower's cached features in place of pixels.
    """
    config, record, text = read_run_config(run), read_trained(run), load_run_lm(run)
    tokenizer, frozen = load_tokenizer(str(run / MODEL)), config.model.vision.mode == "frozen"
    if config.arm.images == "none":
        return JointModel(text, None, None).eval(), tokenizer, config
    vision = vision_tower(config.model, config.seed, for_test=True) if with_frozen_tower or not frozen else None
    expected = record["vision"].get("test_weights", record["vision"]["weights"])
    if frozen and vision is not None and weights_digest(vision) != expected:
        raise GroundingError(
            f"The vision tower '{config.model.vision.name}' has other weights than when {run} was trained. "
            "Restore that version."
        )
    weights = read_sight_weights(run)
    model = JointModel(text, vision, Bridge(text, len(weights["bridge.head.image_norm.weight"]), config.model))
    model.bridge.load_state_dict(_under("bridge.", weights))
    if vision is not None and not frozen:
        vision.load_state_dict(_under("vision.", weights))
    return model.eval(), tokenizer, config


def load_objective_weights(run: Path, name: str) -> dict[str, torch.Tensor]:
    return _under(f"objectives.{name}.", read_sight_weights(run))


def current_name(name: str) -> str:
    """A stored weight's name in today's model."""
    for old, new in _MOVED_WEIGHTS.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def read_sight_weights(run: Path) -> dict[str, torch.Tensor]:
    path = run / MODEL / SIGHT_WEIGHTS
    try:
        return {current_name(name): tensor for name, tensor in load_file(path).items()}
    except (OSError, SafetensorError) as error:
        raise GroundingError(
            f"Cannot read {path} ({reason(error)}). Copy it again, or delete {run / MODEL} and train the run again."
        ) from error


def _under(prefix: str, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
