"""The first stage of every trained arm: images with their captions."""

from grounding.config.schema import Config
from grounding.training.optimizer import adamw, joint_groups
from grounding.training.stages.base import Run, Stage


def losses(config: Config) -> dict[str, float]:
    return config.loss_weights(config.arm)


def build(run: Run, first_step: int, steps_done: int) -> Stage:
    steps = range(first_step, first_step + run.config.train.steps)
    return Stage(steps, run.loader.step, losses(run.config), adamw(joint_groups(run.model, run.config)))
