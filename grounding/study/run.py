"""One run from start to finish: train, save, measure. Called again, it goes on from where it stopped."""

import gc
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from grounding.config.schema import Config
from grounding.data.preparation import Prepared
from grounding.distributed import Distributed, shaped_like
from grounding.inference.evaluation import OpenModel
from grounding.model.building import attach_teacher, build_model, save_model
from grounding.model.joint import JointModel
from grounding.run_folder import CHECKPOINT, FOLDER_FORMAT, MODEL, TEACHER, TRAINING, claim, is_finished, sole_writer
from grounding.training.checkpoints import Progress, collected, saving, weights_of
from grounding.training.loop import Trainer
from grounding.training.validation import Validator
from grounding_datasets.common.files import remove_unfinished, write_json
from grounding_encoders.hardware import choose_device, cpu_threads, device_name, training_dtype
from grounding_encoders.hub import weights_digest
from grounding_encoders.hubness import BANK_SIZE
from grounding_encoders.tokenization import load_tokenizer
from grounding_eval.grading import grade
from grounding_eval.scores import write_scores

IMAGE_USE_CAPTIONS = 500


def execute_run(
    config: Config, prepared: Prepared, folder: Path, ranks: Distributed, device: str, patience: float = 3
) -> None:
    """Every rank calls it. All train, and the leader does the rest."""
    with sole_writer(folder, patience) if ranks.is_main else nullcontext(), cpu_threads(config.train.threads):
        if ranks.is_main:
            claim(folder, config, {key: prepared.record[key] for key in ("digests", "data", "vision", "versions")})
            remove_unfinished(folder)
        if not ranks.all_max(ranks.is_main and (folder / MODEL).exists()):
            if teacher := config.for_teacher():
                execute_run(teacher, prepared, folder / TEACHER, ranks, device)
                ranks.barrier()  # All read what the leader saved.
            _train_and_save(config, prepared, folder, ranks, choose_device(device))
            gc.collect()  # Hooks tie a model into cycles, which would hold its memory through the next runs.
        if not ranks.is_main:
            return
        (folder / CHECKPOINT).unlink(missing_ok=True)
        if not is_finished(folder):
            # From the saved files, so that the scores are those of the model that users get.
            model = OpenModel(folder, device)
            graded = {task.name: grade(task, model.scorer) for task in prepared.tasks}
            summaries = {
                task.name: graded[task.name][1] | model.read_out(task, config.eval.readouts) for task in prepared.tasks
            }
            summary = model.describe() | {"tasks": summaries}
            write_scores(folder, (row for rows, _ in graded.values() for row in rows), summary)


def _train_and_save(config: Config, prepared: Prepared, folder: Path, ranks: Distributed, device: torch.device) -> None:
    tokenizer = load_tokenizer(prepared.tokenizer)
    model = build_model(config, tokenizer, prepared.image_width)
    record: dict[str, Any] = {
        "format": FOLDER_FORMAT,
        "initial_weights": weights_digest(model.text),
        "device": device_name(device),
        "precision": str(training_dtype(model.to(device).text, config.train.precision)).removeprefix("torch."),
        "torch": torch.__version__,
    }
    record |= asdict(Progress()) | {"parameters": sum(parameter.numel() for parameter in model.parameters())}
    attach_teacher(model, config, tokenizer, folder / TEACHER)
    if config.arm.trained:
        trainer = Trainer(config, prepared, model, tokenizer, folder, ranks)
        record |= asdict(trainer.train()) | {"parameters": trainer.trained_parameters}
        del trainer  # and the optimizer's memory with it
    if config.train.compile or (ranks.world_size > 1 and config.train.parallel == "fsdp"):
        weights = collected(weights_of(model), ranks)
        if ranks.is_main:
            model = _plain_model(config, prepared, tokenizer, weights).to(device)
    if not ranks.is_main:
        return
    if model.bridge is not None and model.bridge.hubs is not None:
        train = Validator(
            model.eval(), tokenizer, config.data.max_caption_tokens, prepared.images, prepared.train.pooled
        )
        model.bridge.hubs.fill(*train.features(BANK_SIZE, captions_each=1)[:2])
    if len(prepared.test):
        test = Validator(model.eval(), tokenizer, config.data.max_caption_tokens, prepared.test_images, prepared.test)
        record["caption_loss"] = test.caption_losses(IMAGE_USE_CAPTIONS)
        if model.bridge is not None:
            record["retrieval"] = test.retrieval()
    with saving(folder / MODEL) as scratch:
        save_model(model, tokenizer, scratch)
        write_json(scratch / TRAINING, record)


@torch.no_grad()
def _plain_model(config: Config, prepared: Prepared, tokenizer: Any, weights: dict[str, torch.Tensor]) -> JointModel:
    """Neither sharded nor compiled."""
    model = build_model(config, tokenizer, prepared.image_width)
    for name, tensor in weights_of(model).items():
        tensor.copy_(shaped_like(tensor, weights[name]))
    return model
