"""The one training loop. Arms differ only in the config that it is given."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grounding.config.schema import Config
from grounding.data.loader import Loader, prefetched
from grounding.data.preparation import Prepared
from grounding.distributed import Distributed, all_weights_present, whole
from grounding.model.batch import Step, TextBatch
from grounding.model.building import set_up_for_training
from grounding.model.joint import JointModel
from grounding.run_folder import CHECKPOINT
from grounding.training.checkpoints import Progress, restore_optimizer, restore_weights, save_checkpoint
from grounding.training.gradients import GradientAccumulator
from grounding.training.metrics import FlopCounter, Row, Speedometer, metrics_log
from grounding.training.optimizer import build_instruct_optimizer, build_optimizer, build_say_optimizer, set_rates
from grounding.training.stages.instruct import InstructionLoader
from grounding.training.stages.say.stage import SentenceLoader, nudge, only_nouns_learn, write_lesson
from grounding.training.stages.say.teachers import Teacher
from grounding.training.stopping import deferred_stop
from grounding.training.validation import Validator
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.logs import log
from grounding_datasets.common.progress import bar
from grounding_encoders.hardware import keep_freed_memory, training_dtype

VALIDATION_IMAGES = 200
_CALIBRATION_CAPTIONS = 256


@dataclass
class Stage:
    """A span of steps with its own data, losses, optimizer and schedule."""

    steps: range
    feed: Callable[[int], Step]
    weights: dict[str, float]
    optimizer: torch.optim.Optimizer


class Trainer:
    def __init__(
        self, config: Config, prepared: Prepared, model: JointModel, tokenizer: Any, folder: Path, ranks: Distributed
    ) -> None:
        self.config, self.model, self.folder, self.ranks = config, model, folder, ranks
        self.prepared, self.tokenizer = prepared, tokenizer
        self.loader = Loader(config, prepared, model, tokenizer, ranks)
        if model.bridge is not None and config.model.text.name:
            self.calibrate()
        set_up_for_training(model, config)
        self.trained_parameters = sum(each.numel() for each in model.parameters() if each.requires_grad)
        dtype = training_dtype(model.text, config.train.precision)
        self.accumulator = GradientAccumulator(model, ranks, config.train.parallel, dtype)
        self.progress = Progress()
        self.stage = Stage(
            range(config.train.steps), self.loader.step, config.loss_weights(config.arm), build_optimizer(model, config)
        )
        keep_freed_memory()

    def train(self) -> Progress:
        if (self.folder / CHECKPOINT).exists():
            self.progress = restore_weights(self.folder / CHECKPOINT, self.model)
        first, leads = self.progress.step, self.ranks.is_main
        tower = [parameter for parameter in self.model.text.parameters() if parameter.requires_grad]
        with metrics_log(self.folder, self.config, first) if leads else nullcontext(len) as record:
            self.run_stage(record)
            if self.config.say_weights(self.config.arm):
                with self.say_stage() as self.stage:
                    self.run_stage(record)
            if self.config.instruct_weights(self.config.arm):
                self.stage = self.instruct_stage(tower)
                self.run_stage(record)
        return self.progress

    def run_stage(self, record: Callable[[Row], object]) -> None:
        settings, progress, stage = self.config.train, self.progress, self.stage
        if stage.steps.start < progress.step < stage.steps.stop:
            restore_optimizer(self.folder / CHECKPOINT, stage.optimizer)
        speed, remaining = Speedometer(), range(progress.step, stage.steps.stop)
        self.model.train()
        with (
            deferred_stop() as stop,
            closing(prefetched(stage.feed, remaining)) as steps,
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
                        save_checkpoint(self.folder / CHECKPOINT, self.model, stage.optimizer, progress, self.ranks)
                    speed.restart()
                if stopping:
                    stop.signal = stopping
                    log.warning("Stopped and saved at step %d. The same command goes on from there.", done)
                    break
                shown.update()

    def take_step(self, step: Step) -> dict[str, Tensor]:
        """Nothing here waits for the device."""
        settings, progress, stage = self.config.train, self.progress, self.stage
        set_rates(stage.optimizer, progress.step - stage.steps.start, len(stage.steps), settings.warmup)
        counting = progress.step == stage.steps.start or not progress.step_flops
        with FlopCounter() if counting else nullcontext() as counter:
            terms = self.accumulator.backpropagate(step, stage.weights)
        parameters = [parameter for group in stage.optimizer.param_groups for parameter in group["params"]]
        gradient_norm = torch.nn.utils.clip_grad_norm_(parameters, settings.clip_norm)
        stage.optimizer.step()
        stage.optimizer.zero_grad()
        self.model.clamp_logit_scale()
        if counter:
            progress.step_flops = counter.total * self.ranks.world_size
        progress.count(step)
        return terms | {"gradient_norm": whole(gradient_norm) / self.ranks.world_size}  # Each rank gives a share.

    @contextmanager
    def say_stage(self) -> Iterator[Stage]:
        config, vocabulary = self.config, self.prepared.vocabulary
        assert vocabulary and config.say
        if config.arm.says and self.progress.step == config.train.steps:
            with self.evaluating():
                context = config, self.prepared, vocabulary, self.model, self.tokenizer
                labels = {name: Teacher(name, *context).soft_labels() for name in config.say.properties}
            nudge(self.model, vocabulary, labels, self.tokenizer)
            if self.ranks.is_main:
                write_lesson(self.folder, vocabulary, labels)
            self.ranks.barrier()  # All read what the leader wrote.
        steps = range(config.train.steps, config.train.steps + config.say.steps)
        feed = SentenceLoader(self.loader, vocabulary, self.folder).step
        with only_nouns_learn(self.model, vocabulary, self.tokenizer):
            yield Stage(steps, feed, config.say_weights(config.arm), build_say_optimizer(self.model, config.say))

    def instruct_stage(self, tower: list[torch.nn.Parameter]) -> Stage:
        config, first = self.config, self.stage.steps.stop
        assert config.instruct
        steps, feed = range(first, first + config.instruct.steps), InstructionLoader(self.loader, first).step
        return Stage(steps, feed, config.instruct_weights(config.arm), build_instruct_optimizer(tower, config))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with all_weights_present(self.accumulator.network), torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()

    @torch.no_grad()
    def calibrate(self) -> None:
        captions = list(chain(*self.loader.samples(0)[1]))[:_CALIBRATION_CAPTIONS]
        text = TextBatch.to_read(captions, self.loader.packing, self.loader.to_device)
        self.model.bridge.calibrate(self.model.eval().encode_text(text))

    def finite_values(self, shares: dict[str, Tensor]) -> Row:
        """NaN never leaves the weights, so a check before each log line and checkpoint is enough."""
        values = dict(zip(shares, self.ranks.all_reduce(torch.stack(list(shares.values()))).tolist(), strict=True))
        if self.stage.weights.keys() & {"contrastive", "siglip", "token_contrastive"}:
            values["logit_scale"] = whole(self.model.logit_scale.detach()).item()
        for name, value in values.items():
            if not math.isfinite(value):
                raise GroundingError(
                    f"Training in {self.folder} diverged: {name} is {value} at step {self.progress.step}. Any "
                    "checkpoint there is the last good one. Lower the learning rates or set train.precision=fp32, in a "
                    "new folder."
                )
        return {"step": self.progress.step, **values}

    def validate(self) -> Row:
        prepared, longest = self.prepared, self.config.data.max_caption_tokens
        if not len(prepared.validation):
            return {}
        with self.evaluating():
            held_out = Validator(self.model, self.tokenizer, longest, prepared.images, prepared.validation)
            row = held_out.caption_losses(VALIDATION_IMAGES)
            if self.model.bridge is not None:
                recall = held_out.retrieval(VALIDATION_IMAGES, captions_each=1)
                row |= {f"{way}_r1": recall[way]["r1"] for way in ("text_to_image", "image_to_text")}
        return {f"validation_{name}": value for name, value in row.items()}


def _summary(row: Row) -> str:
    return (
        f"loss {row['loss']:.3f}, {row['pairs_per_second']:.1f} pairs/s, {row['flops_per_second'] / 1e9:,.0f} GFLOP/s, "
        f"waiting {row['data_wait_seconds']:.3f} s a step"
    )
