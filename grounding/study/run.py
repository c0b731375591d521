"""One run from start to finish: train, save, measure. Called again, it goes on from where it stopped."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from grounding.config.schema import Config
from grounding.data.preparation import Prepared
from grounding.distributed import Distributed, shaped_like
from grounding.inference.evaluation import score_tasks
from grounding.inference.opening import OpenModel, isolated_from_caller
from grounding.model.batch import Collator
from grounding.model.building import build_model, set_up_text
from grounding.model.joint import JointModel
from grounding.model.stored import base_location, load_model, read_sight_weights, save_model
from grounding.objectives import attach_objectives
from grounding.objectives.base import Setup
from grounding.records import Training
from grounding.run_folder import (
    CHECKPOINT,
    FOLDER_FORMAT,
    MODEL,
    SIGHT_WEIGHTS,
    TEACHER,
    TRAINING,
    claim,
    is_finished,
    sole_writer,
)
from grounding.training.checkpoints import Progress, collected, saving, weights_of
from grounding.training.loop import Trainer
from grounding.training.stages import all_losses
from grounding.training.validation import Validator
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import read_json, remove_unfinished, write_json
from grounding_datasets.common.process import release_freed_memory
from grounding_encoders.hardware import (
    choose_device,
    cpu_threads,
    device_name,
    forked_generators,
    training_dtype,
    tune_for_inference,
)
from grounding_encoders.hub import quiet, weights_digest
from grounding_encoders.hubness import BANK_SIZE
from grounding_encoders.tokenization import load_tokenizer
from grounding_eval.scores import write_scores

IMAGE_USE_CAPTIONS = 500


def execute_run(
    config: Config, prepared: Prepared, folder: Path, ranks: Distributed, device: str, patience: float = 3
) -> None:
    """Train, save, measure and score a run. Every rank calls it: all train, and the main one does the rest."""
    with (
        sole_writer(folder, patience) if ranks.is_main else nullcontext(),
        cpu_threads(config.train.threads),
        forked_generators(choose_device(device)),
    ):
        if ranks.is_main:
            claim(folder, config, {key: prepared.record[key] for key in ("digests", "data", "vision", "versions")})
            remove_unfinished(folder)
        if not ranks.all_max(ranks.is_main and (folder / MODEL).exists()):
            release_freed_memory()
            if teacher := config.for_teacher():
                execute_run(teacher, prepared, folder / TEACHER, ranks, device)
                ranks.barrier()  # All read what the main rank saved.
            with _memory_errors_explained():
                _train_and_save(config, prepared, folder, ranks, choose_device(device))
            release_freed_memory()
        if not ranks.is_main:
            return
        (folder / CHECKPOINT).unlink(missing_ok=True)
        if not is_finished(folder):
            # From the saved files, so that a failure costs no training, and the figures are of the model users get.
            _measure_on_images(config, prepared, folder, choose_device(device))
            release_freed_memory()
            model = OpenModel(folder, device)
            with isolated_from_caller():
                graded = list(score_tasks(model, prepared.tasks, config.seed, config.eval.readouts))
            summary = {**model.describe(), "tasks": {task.name: result for task, _, result in graded}}
            write_scores(folder, (row for _, rows, _ in graded for row in rows), summary)


@contextmanager
def _memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise GroundingError(
            "Training ran out of memory. Raise train.accumulate, or set train.activation_checkpointing=true, and run "
            "the same command again."
        ) from error


def _train_and_save(config: Config, prepared: Prepared, folder: Path, ranks: Distributed, device: torch.device) -> None:
    tokenizer = load_tokenizer(prepared.tokenizer)
    model = build_model(config, tokenizer, prepared.image_width)
    record: Training = {
        "format": FOLDER_FORMAT,
        "initial_weights": weights_digest(model.text),
        "device": device_name(device),
        "precision": str(training_dtype(model.to(device).text, config.train.precision)).removeprefix("torch."),
        "torch": torch.__version__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
    }
    if model.text_is_frozen:
        record["base"] = base_location(config)
    progress = Progress()
    if config.arm.trained:
        trainer = Trainer(config, prepared, model, tokenizer, folder, ranks)
        progress, record["parameters"] = trainer.train(), trainer.trained_parameters
        record["losses"] = {
            name: w for name, w in config.loss_weights(config.arm).items() if name in trainer.objectives
        }
        del trainer  # and the optimizer's memory with it
    # transformers cannot save a sharded or compiled tower, so a plain one takes its weights.
    rebuilt = config.train.compile or (ranks.world_size > 1 and config.train.parallel == "fsdp")
    weights = collected(weights_of(model), ranks) if rebuilt else {}
    if ranks.is_main:
        with saving(folder / MODEL) as scratch, quiet():
            save_model(
                _plain_model(config, prepared, tokenizer, folder, weights) if rebuilt else model, tokenizer, scratch
            )
            write_json(scratch / TRAINING, {**record, **asdict(progress)})


def _measure_on_images(config: Config, prepared: Prepared, folder: Path, device: torch.device) -> None:
    """Fit the hubness correction, and add the held-out caption losses and retrieval to the run's record."""
    corrects_hubness = config.model.hub_correction and config.arm.images != "none"
    if not corrects_hubness and not len(prepared.test):
        return
    model, tokenizer, _ = load_model(folder, with_frozen_tower=False)
    tune_for_inference(model.to(device).text)
    collator = Collator(model.text, tokenizer, config.data.max_caption_tokens)
    if corrects_hubness:
        train = Validator(model, collator, prepared.images, prepared.train.pooled)
        model.bridge.hubs.fill(*train.features(BANK_SIZE, captions_each=1)[:2])
        with saving(folder / MODEL / SIGHT_WEIGHTS) as scratch:
            save_file(read_sight_weights(folder) | model.bridge.hubs.state_dict(prefix="bridge.hubs."), scratch)
    if len(prepared.test):
        test, record = (
            Validator(model, collator, prepared.test_images, prepared.test),
            read_json(folder / MODEL / TRAINING),
        )
        losses, gain = test.caption_losses(IMAGE_USE_CAPTIONS)
        record["caption_loss"] = losses | gain
        if model.bridge is not None:
            record["retrieval"] = test.retrieval()
        write_json(folder / MODEL / TRAINING, record)


@torch.no_grad()
def _plain_model(
    config: Config, prepared: Prepared, tokenizer: Any, folder: Path, weights: dict[str, torch.Tensor]
) -> JointModel:
    model = build_model(config, tokenizer, prepared.image_width)
    attach_objectives(all_losses(config), Setup(config, model, tokenizer, prepared.image_width, folder))
    if model.text_is_frozen and config.arm.trained:
        set_up_text(model.text, config, prepared.words.moving)
    for name, tensor in weights_of(model).items():
        tensor.copy_(shaped_like(tensor, weights[name]))
    return model
