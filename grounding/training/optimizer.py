"""AdamW with a learning rate for each part of the model, and the schedule of those rates."""

import math
from collections import defaultdict
from typing import Any

import torch

from grounding.config.schema import Config
from grounding.model.joint import JointModel
from grounding_encoders.tuning import embedding_change

PRETRAINED_LR, ADAPTER_LR = 5e-5, 2e-4
Group = dict[str, Any]  # torch's parameter group, with the `peak_lr` that the schedule scales


def adamw(groups: list[Group]) -> torch.optim.Optimizer:
    """A group is decayed only if it says so."""
    return torch.optim.AdamW(groups or [{"params": [], "peak_lr": 0}], betas=(0.9, 0.98), weight_decay=0, fused=True)


def text_rate(config: Config) -> float:
    if not config.model.text.name:
        return config.train.lr or config.train.new_lr
    return config.train.lr or (ADAPTER_LR if "adapters" in config.tuned_parts else PRETRAINED_LR)


def joint_groups(model: JointModel, config: Config) -> list[Group]:
    """Group all that trains by rate and decay. Gains, biases and the logit scale are not decayed."""
    train, change = config.train, embedding_change(model.text)
    vision_rate = train.vision_lr or (train.new_lr if config.model.vision.mode == "new" else PRETRAINED_LR)
    rates = {"text": text_rate(config), "vision": vision_rate, "bridge": train.new_lr, "objectives": train.new_lr}
    embeddings = model.text.get_input_embeddings().weight
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not (change and parameter is change.weight):
            rate = (train.embedding_lr or rates["text"]) if parameter is embeddings else rates[name.partition(".")[0]]
            members[rate, train.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    groups = [{"params": group, "peak_lr": rate, "weight_decay": decay} for (rate, decay), group in members.items()]
    if change:
        # An epsilon far above any gradient makes this plain SGD. Adam would scale up whatever gradient a word gets, so
        # that a faint loss in a control would move it as far as the images do. Its limit stands in for clipping.
        groups.append(
            {"params": [change.weight], "peak_lr": train.change_lr, "eps": 1, "betas": (0.0, 0.98), "clip": False}
        )
    return groups


def set_rates(optimizer: torch.optim.Optimizer, step: int, steps: int, warmup: float) -> None:
    """A linear warm-up, then a cosine."""
    rising = round(steps * warmup)
    factor = (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
