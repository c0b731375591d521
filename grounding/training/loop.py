"""The one training loop. Arms differ only in the config that it is given."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch

from grounding.config.schema import Config
from grounding.data.loader import Loader, TrainingData, prefetched
from grounding.data.preparation import Prepared
from grounding.distributed import Distributed, all_weights_present, full_tensor
from grounding.model.batch import Collator, Step
from grounding.model.building import set_up_for_training
from grounding.model.joint import JointModel
from grounding.model.targets import targets_for, without_targets
from grounding.objectives import attach_objectives
from grounding.objectives.base import Objective, Setup, Terms
from grounding.run_folder import CHECKPOINT
from grounding.training.checkpoints import Progress, restore_optimizer, restore_weights, save_checkpoint
from grounding.training.gradients import GradientAccumulator
from grounding.training.metrics import FlopCounter, Row, Speedometer, metrics_log
from grounding.training.optimizer import set_rates
from grounding.training.stages import STAGES, all_losses
from grounding.training.stages.base import Run
from grounding.training.stopping import deferred_stop
from grounding.training.validation import Validator
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.logs import log
from grounding_datasets.common.process import keep_freed_memory
from grounding_datasets.common.progress import bar
from grounding_encoders.hardware import training_dtype

VALIDATION_IMAGES = 200
_CALIBRATION_SAMPLES = 256


class Trainer:
    def __init__(
        self, config: Config, prepared: Prepared, model: JointModel, tokenizer: Any, folder: Any, ranks: Distributed
    ) -> None:
        """`folder` is the run's path, or None for a rehearsal that only calls `take_step`."""
        self.config, self.prepared, self.model, self.folder, self.ranks = config, prepared, model, folder, ranks
        self.stages = [stage for stage in STAGES if stage.losses(config)]
        setup = Setup(config, model, tokenizer, prepared.image_width, folder)
        self.objectives = attach_objectives(all_losses(config), setup)
        self.collator = Collator(model.text, tokenizer, config.data.max_caption_tokens)
        reads_passages = "anchor" in self.objectives or any(each.needs == "corpus" for each in self.objectives.values())
        self.loader = Loader(
            config,
            TrainingData(
                prepared.train, prepared.images, prepared.corpus if reads_passages or config.rules == 1 else None
            ),
            # A fast tokenizer cannot serve two threads.
            Collator(model.text, copy.deepcopy(tokenizer), config.data.max_caption_tokens),
            targets_for(model.text, tokenizer, config.model.text.mask_share),
            self.objectives.values(),
            ranks,
        )
        if model.bridge is not None:
            self.calibrate()
        set_up_for_training(model, config, prepared.words.moving)
        self.trained_parameters = sum(each.numel() for each in model.parameters() if each.requires_grad)
        dtype = training_dtype(model.text, config.train.precision)
        self.accumulator = GradientAccumulator(model, ranks, config.train.parallel, dtype)
        tower = [parameter for parameter in model.text.parameters() if parameter.requires_grad]
        self.run = Run(config, prepared, model, tokenizer, self.loader, folder, ranks, self.evaluating, tower)
        self.progress = Progress()
        self.stage = self.stages[0].build(self.run, 0, 0)
        keep_freed_memory()

    def train(self) -> Progress:
        """Run every stage, from the checkpoint if there is one."""
        if (self.folder / CHECKPOINT).exists():
            self.progress = restore_weights(self.folder / CHECKPOINT, self.model)
        with metrics_log(self.folder, self.config, self.progress.step, self.ranks.is_main) as record:
            first_step = 0
            for stage in self.stages:
                self.stage = stage.build(self.run, first_step, self.progress.step)
                with self.stage.context:
                    self.run_stage(record)
                first_step = self.stage.steps.stop
        return self.progress

    def run_stage(self, record: Callable[[Row], object]) -> None:
        settings, progress, stage = self.config.train, self.progress, self.stage
        if stage.steps.start < progress.step < stage.steps.stop:
            restore_optimizer(self.folder / CHECKPOINT, self.model, stage.optimizer)
        speed, remaining = Speedometer(), range(progress.step, stage.steps.stop)
        self.model.train()
        with (
            deferred_stop() as stop,
            closing(prefetched(stage.load, remaining)) as steps,
            bar(f"Training {self.config.run_name}", initial=progress.step, total=stage.steps.stop) as shown,
        ):
            for step in speed.watching(steps):
                terms = self.take_step(step)
                stopping, done = self.ranks.all_max(stop.signal), progress.step
                saving = stopping or (done % settings.checkpoint_every == 0 and done != stage.steps.stop)
                validating = done % settings.validate_every == 0 or done == stage.steps.stop
                if done == stage.steps.start + 1 or done % settings.log_every == 0 or saving or validating:
                    row = self.finite_values(terms) | speed.reading(progress.step_flops)
                    progress.seconds += speed.seconds
                    shown.set_postfix_str(_summary(row), refresh=False)
                    record(row | (self.validate() if validating else {}))
                    if saving:
                        self.save_checkpoint()
                    speed.restart()
                if stopping:
                    stop.signal = stopping
                    log.warning("Stopped and saved at step %d. The same command goes on from there.", done)
                    break
                shown.update()

    def take_step(self, step: Step) -> Terms:
        """Take one optimizer step, and return its loss terms. Nothing here waits for the device."""
        settings, progress, stage = self.config.train, self.progress, self.stage
        set_rates(stage.optimizer, progress.step - stage.steps.start, len(stage.steps), settings.warmup)
        counting = progress.step == stage.steps.start or not progress.step_flops
        with FlopCounter() if counting else nullcontext() as counter:
            terms = self.accumulator.backpropagate(step, self.weighted_objectives)
        parameters = [
            each for group in stage.optimizer.param_groups if group.get("clip", True) for each in group["params"]
        ]
        gradient_norm = torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
        stage.optimizer.step()
        stage.optimizer.zero_grad()
        stage.after_step()
        if counter:
            progress.step_flops = counter.total * self.ranks.world_size
        progress.count(step)
        return terms | {
            "gradient_norm": full_tensor(gradient_norm).to(self.model.text.device) / self.ranks.world_size
        }  # Each rank gives a share.

    @property
    def weighted_objectives(self) -> dict[Objective, float]:
        """The present stage's objectives."""
        return {self.objectives[name]: weight for name, weight in self.stage.losses.items() if name in self.objectives}

    def save_checkpoint(self) -> None:
        save_checkpoint(self.folder / CHECKPOINT, self.model, self.stage.optimizer, self.progress, self.ranks)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with all_weights_present(self.accumulator.network), torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()

    @torch.no_grad()
    def calibrate(self) -> None:
        """Fit the bridge's fixed statistics to the towers as they start."""
        model, words, (images, captions) = self.model.eval(), self.prepared.words, self.loader.samples(0)
        if self.config.model.text.name:
            texts = list(chain(*captions))[:_CALIBRATION_SAMPLES]
            model.bridge.calibrate(model.encode_text(self.collator.batch(list(map(without_targets, texts)))))
        if self.config.model.word_projection.direct:
            tokens = torch.tensor(words.moving, dtype=torch.long, device=model.text.device)
            model.bridge.text_projection.fit(words.common, model.text.get_input_embeddings()(tokens))
            shown = self.collator.to_device(self.prepared.images.get(images[:_CALIBRATION_SAMPLES]))
            model.bridge.image_projection.start_blank(model.encode_image(shown))

    def finite_values(self, shares: Terms) -> Row:
        """Sum the ranks' terms, and stop if one is not finite. NaN never leaves the weights, so this can be rare."""
        values = dict(zip(shares, self.ranks.all_reduce(torch.stack(list(shares.values()))).tolist(), strict=True))
        for objective in self.weighted_objectives:
            values |= {name: value.item() for name, value in objective.metrics(self.model).items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise GroundingError(
                    f"Training in {self.folder} diverged: {name} is {value} at step {self.progress.step}. Any "
                    "checkpoint there is the last good one. Lower the learning rates or set train.precision=fp32, in a "
                    "new folder."
                )
        return {"step": self.progress.step, **values}

    def validate(self) -> Row:
        if not len(self.prepared.validation):
            return {}
        validator = Validator(self.model, self.collator, self.prepared.images, self.prepared.validation)
        try:
            with self.evaluating():
                row, _ = validator.caption_losses(VALIDATION_IMAGES)
                if self.model.bridge is not None:
                    recall = validator.retrieval(VALIDATION_IMAGES, captions_each=1)
                    row |= {f"{way}_r1": recall[way]["r1"] for way in ("text_to_image", "image_to_text")}
        except Exception:
            if self.ranks.world_size == 1:  # Saving needs every rank, and the others may not have failed.
                self.save_checkpoint()
            raise
        return {f"validation_{name}": value for name, value in row.items()}


def _summary(row: Row) -> str:
    return (
        f"loss {row['loss']:.3f}, {row['pairs_per_second']:.1f} pairs/s, {row['flops_per_second'] / 1e9:,.0f} GFLOP/s, "
        f"waiting {row['data_wait_seconds']:.3f} s a step"
    )
