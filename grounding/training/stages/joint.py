"""The first stage of every trained arm: images with their captions."""

import torch

from grounding.config.schema import Config
from grounding.distributed import full_tensor, shaped_like
from grounding.model.joint import JointModel
from grounding.training.optimizer import adamw, joint_groups
from grounding.training.stages.base import Run, Stage
from grounding_encoders.tuning import embedding_change


def losses(config: Config) -> dict[str, float]:
    return config.loss_weights(config.arm)


def build(run: Run, first_step: int, steps_done: int) -> Stage:
    config, model = run.config, run.model

    def keep_in_bounds() -> None:
        model.clamp_logit_scale()
        _limit_embedding_change(model, config.train.max_change)

    steps = range(first_step, first_step + config.train.steps)
    return Stage(steps, run.loader.step, losses(config), adamw(joint_groups(model, config)), after_step=keep_in_bounds)


@torch.no_grad()
def _limit_embedding_change(model: JointModel, share: float) -> None:
    """Shorten each token's change to a share of its embedding's length, beyond which the LM would be harmed."""
    if change := embedding_change(model.text):
        moved = full_tensor(change.weight)
        factors = (share * change.lengths / moved.norm(dim=1, keepdim=True).clamp(min=1e-12)).clamp(max=1)
        change.weight.copy_(shaped_like(change.weight, moved * factors))
