"""The one training loop. Arms differ only in the config that it is given."""

import math
from contextlib import closing, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grounding.batches import Step, TextBatch
from grounding.building import set_up_for_training
from grounding.checkpoints import Progress, restore_checkpoint, save_checkpoint
from grounding.config import Config
from grounding.feeding import Feeder, prefetched
from grounding.held_out import HeldOut
from grounding.learner import Learner
from grounding.metrics import FlopCounter, Row, Speedometer, metrics_log
from grounding.model import JointModel
from grounding.optimizer import build_optimizer, set_rates
from grounding.preparation import Prepared
from grounding.ranks import Ranks, all_weights_present, whole
from grounding.run_folder import CHECKPOINT
from grounding.stopping import deferred_stop
from grounding_datasets.errors import GroundingError
from grounding_datasets.files import digest, log
from grounding_datasets.progress import bar
from grounding_encoders.hardware import keep_freed_memory, training_dtype

VALIDATION_IMAGES = 200
_CALIBRATION_CAPTIONS = 256


class Trainer:
    def __init__(
        self, config: Config, prepared: Prepared, model: JointModel, tokenizer: Any, folder: Path, ranks: Ranks
    ) -> None:
        self.config, self.model, self.folder, self.ranks = config, model, folder, ranks
        self.feeder = Feeder(config, prepared, model.text, tokenizer, ranks)
        self.validation = HeldOut(
            model, tokenizer, config.data.max_caption_tokens, prepared.images, prepared.validation
        )
        self.weights = config.loss_weights(config.arm)
        if model.bridge is not None and config.model.text.name:
            self.calibrate()
        set_up_for_training(model, config)
        dtype = training_dtype(model.text, config.train.precision)
        self.learner = Learner(model, ranks, config.train.parallel, dtype)
        self.optimizer = build_optimizer(model, config)
        self.parameters = list(model.parameters())
        self.progress = Progress()
        keep_freed_memory()

    def train(self) -> Progress:
        settings, checkpoint = self.config.train, self.folder / CHECKPOINT
        if checkpoint.exists():
            self.progress = restore_checkpoint(checkpoint, self.model, self.optimizer)
        progress, speed = self.progress, Speedometer()
        self.model.train()
        with (
            deferred_stop() as stop,
            metrics_log(self.folder, self.config, progress.step) if self.ranks.leads else nullcontext(len) as record,
            closing(prefetched(self.feeder.step, range(progress.step, settings.steps))) as steps,
            bar(f"Training {self.config.run_name}", initial=progress.step, total=settings.steps) as shown,
        ):
            for step in speed.watching(steps):
                terms = self.take_step(step)
                stopping = self.ranks.largest(stop.signal)
                last = progress.step == settings.steps
                saving = stopping or (progress.step % settings.checkpoint_every == 0 and not last)
                validating = progress.step % settings.validate_every == 0 or last
                if progress.step == 1 or progress.step % settings.log_every == 0 or saving or validating:
                    row = self.finite_values(terms) | speed.reading(progress.step_flops)
                    progress.seconds += speed.seconds
                    shown.set_postfix_str(_summary(row), refresh=False)
                    record(row | (self.validate() if validating else {}))
                    if saving:
                        save_checkpoint(checkpoint, self.model, self.optimizer, progress, self.ranks)
                    speed.restart()
                if stopping:
                    stop.signal = stopping
                    log.warning("Stopped and saved at step %d. The same command goes on from there.", progress.step)
                    break
                shown.update()
        return progress

    def take_step(self, step: Step) -> dict[str, Tensor]:
        """Nothing here waits for the device."""
        settings, progress = self.config.train, self.progress
        set_rates(self.optimizer, progress.step, settings.steps, settings.warmup)
        with nullcontext() if progress.step_flops else FlopCounter() as counter:
            terms = self.learner.backpropagate(step, self.weights)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.parameters, settings.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.clamp_logit_scale()
        if counter:
            progress.step_flops = counter.total * self.ranks.count
        progress.step, progress.tokens = progress.step + 1, progress.tokens + step.tokens
        progress.tokens_digest = digest(progress.tokens_digest, step.digest)
        return terms | {"gradient_norm": whole(gradient_norm) / self.ranks.count}  # Each rank gives a share.

    @torch.no_grad()
    def calibrate(self) -> None:
        captions = list(chain(*self.feeder.samples(0)[1]))[:_CALIBRATION_CAPTIONS]
        text = TextBatch.of(captions, self.feeder.packing, self.feeder.put)
        self.model.bridge.calibrate(self.model.eval().read(text))

    def finite_values(self, shares: dict[str, Tensor]) -> Row:
        """NaN never leaves the weights, so a check before each log line and checkpoint is enough."""
        values = dict(zip(shares, self.ranks.total(torch.stack(list(shares.values()))).tolist(), strict=True))
        if self.weights.keys() & {"contrastive", "siglip"}:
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
        if not len(self.validation.shards):
            return {}
        self.model.eval()
        with all_weights_present(self.learner.network), torch.compiler.set_stance("force_eager"):
            row = self.validation.caption_losses(VALIDATION_IMAGES)
            if self.model.bridge is not None:
                recall = self.validation.retrieval(VALIDATION_IMAGES, captions_each=1)
                row |= {f"{way}_r1": recall[way]["r1"] for way in ("text_to_image", "image_to_text")}
        self.model.train()
        return {f"validation_{name}": value for name, value in row.items()}


def _summary(row: Row) -> str:
    return (
        f"loss {row['loss']:.3f}, {row['pairs_per_second']:.1f} pairs/s, {row['flops_per_second'] / 1e9:,.0f} GFLOP/s, "
        f"waiting {row['data_wait_seconds']:.3f} s a step"
    )
