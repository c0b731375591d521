"""Builds a joint model from its config, and sets up what trains in it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from grounding.config.schema import Config
from grounding.config.sections.model import ModelConfig
from grounding.model.joint import Bridge, JointModel
from grounding.run_folder import MODEL
from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.files import expand_variables
from grounding_datasets.sampling import stream_seed
from grounding_encoders import layers
from grounding_encoders.hardware import fuse_frozen_layers, seed_generators, training_dtype
from grounding_encoders.text import (
    ENCODER_DECODER,
    family_of,
    hidden_states,
    load_language_model,
    new_language_model,
    refuse_run_as_tower,
    untie_embeddings,
)
from grounding_encoders.tuning import add_adapters, add_embedding_change
from grounding_encoders.vision import VisionTower, build_vision_tower

_CPU = torch.device("cpu")


def text_tower(config: ModelConfig, tokenizer: Any, seed: int) -> Any:
    seed_generators(stream_seed(seed, "text weights"), _CPU)
    if config.text.name:
        refuse_run_as_tower(expand_variables(config.text.name))
        return load_language_model(expand_variables(config.text.name))
    return new_language_model(config.text.config or {}, tokenizer, config.text.narrow_first_block)


def teacher_lm(config: ModelConfig, tokenizer: Any, trained: Path | None = None) -> Any:
    """Load the teacher LM. Without the folder of its run, a new one has random weights, for checks and rehearsals."""
    assert config.teacher
    name = expand_variables(config.teacher.name) if config.teacher.name else trained and str(trained / MODEL)
    lm = load_language_model(name) if name else new_language_model(config.teacher.config or {}, tokenizer)
    if family_of(lm.config) == ENCODER_DECODER:
        raise UsageError("The teacher is an encoder-decoder model. Use one of the text tower's kind.")
    return lm


def vision_tower(config: Config, seed: int, for_test: bool = False) -> VisionTower:
    seed_generators(stream_seed(seed, "vision weights"), _CPU)
    vision = config.model.vision
    size = (for_test and vision.test_image_size) or vision.image_size
    name = vision.name and expand_variables(vision.name)
    return build_vision_tower(
        vision.library, name, vision.mode != "new", size, vision.options, vision.grid, config.rules, vision.colors
    )


def bridge_for(text: Any, image_width: int, config: Config) -> Bridge:
    seed_generators(stream_seed(config.seed, "bridge weights"), _CPU)
    return Bridge(text, image_width, config.model)


def build_model(config: Config, tokenizer: Any, image_width: int) -> JointModel:
    """Build a run's model. Each part draws its weights from a stream of its own, so a seed's arms start alike."""
    text, frozen = text_tower(config.model, tokenizer, config.seed), "everything" not in config.tuned_parts
    if config.say and not frozen:
        untie_embeddings(text)
    if config.arm.images == "none":
        return JointModel(text, None, None, frozen)
    vision = None if config.model.vision.mode == "frozen" else vision_tower(config, config.seed)
    return JointModel(text, vision, bridge_for(text, image_width, config), frozen)


def set_up_text(text: Any, config: Config, moving_tokens: Sequence[int]) -> None:
    """Freeze what the config does not tune, and add what it tunes in its place."""
    parts = config.tuned_parts
    if "everything" not in parts:
        text.requires_grad_(False)
    if "adapters" in parts:
        seed_generators(stream_seed(config.seeds[0], "adapters"), text.device)
        add_adapters(text, config.train.adapter_rank)
    if "embeddings" in parts and moving_tokens:
        add_embedding_change(text, moving_tokens)
    if count := config.train.frozen_text_layers:
        _freeze(text, count, lambda: hidden_states(text, input_ids=torch.tensor([[1, 2]], device=text.device)), config)


def _freeze(tower: Any, count: int, run: Callable[[], object], config: Config) -> None:
    """Freeze a tower's first blocks. All of them means the final norm too."""
    layers.freeze_first(tower, count, run)
    if count == len(layers.blocks_of(tower)) and config.rules > 1:
        tower.requires_grad_(False)


def set_up_vision(vision: VisionTower, config: Config) -> None:
    settings, pixels = config.train, vision.mean.new_zeros(2, vision.image_size, vision.image_size, 3)
    if settings.frozen_vision_layers:
        _freeze(vision, settings.frozen_vision_layers, lambda: vision(pixels), config)
    if settings.patch_dropout:
        layers.drop_patches(vision, settings.patch_dropout, lambda: vision(pixels))


def can_fuse(text: Any, config: Config) -> bool:
    """Whether frozen layers may take fused kernels, which are in fp32 and can be neither compiled nor sharded."""
    train = config.train
    return training_dtype(text, train.precision) == torch.float32 and not train.compile and train.parallel != "fsdp"


def set_up_for_training(model: JointModel, config: Config, moving_tokens: Sequence[int]) -> None:
    settings = config.train
    set_up_text(model.text, config, moving_tokens)
    if model.text_is_frozen and can_fuse(model.text, config):
        fuse_frozen_layers(model.text)
    if model.vision is not None:
        set_up_vision(model.vision, config)
    if settings.activation_checkpointing:
        layers.rerun_in_backward(model)
    if settings.compile:
        layers.compile_blocks(model)
