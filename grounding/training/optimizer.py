"""AdamW with a learning rate for each part of the model, and the schedule of those rates."""

import math
from collections import defaultdict

import torch

from grounding.config.schema import Config
from grounding.config.sections.training import Say
from grounding.model.joint import JointModel
from grounding_encoders.layers import blocks_of

PRETRAINED_LR = 5e-5
_BETAS = 0.9, 0.98


def _text_rate(config: Config) -> float:
    return config.train.lr or (PRETRAINED_LR if config.model.text.name else config.train.new_lr)


def build_optimizer(model: JointModel, config: Config) -> torch.optim.Optimizer:
    """Gains, biases and the logit scale are not decayed."""
    train = config.train
    text_rate = _text_rate(config)
    vision_rate = train.vision_lr or (train.new_lr if config.model.vision.mode == "new" else PRETRAINED_LR)
    rates = {"text": text_rate, "vision": vision_rate, "bridge": train.new_lr}
    embeddings = model.text.get_input_embeddings().weight
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = (train.embedding_lr or text_rate) if parameter is embeddings else rates[name.partition(".")[0]]
            members[rate, train.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    groups = [{"params": group, "peak_lr": rate, "weight_decay": decay} for (rate, decay), group in members.items()]
    return torch.optim.AdamW(groups, betas=_BETAS, fused=True)


def build_say_optimizer(model: JointModel, settings: Say) -> torch.optim.Optimizer:
    """Freezes all that it does not train. Nothing is decayed, as most embeddings get no gradient."""
    model.requires_grad_(False)
    groups = [{"params": [model.text.get_input_embeddings().weight], "peak_lr": settings.embedding_lr}]
    if settings.lr:
        groups += [
            {"params": [each for block in blocks_of(model.text) for each in block.parameters()], "peak_lr": settings.lr}
        ]
    for group in groups:
        for parameter in group["params"]:  # type: ignore[attr-defined]
            parameter.requires_grad_()
    return torch.optim.AdamW(groups, betas=_BETAS, weight_decay=0, fused=True)


def build_instruct_optimizer(parameters: list[torch.nn.Parameter], config: Config) -> torch.optim.Optimizer:
    """Nothing is decayed: that alone would wear away what the earlier stages left in the embeddings."""
    assert config.instruct
    group = {
        "params": [each.requires_grad_() for each in parameters],
        "peak_lr": config.instruct.lr or _text_rate(config),
    }
    return torch.optim.AdamW([group], betas=_BETAS, weight_decay=0, fused=True)


def set_rates(optimizer: torch.optim.Optimizer, step: int, steps: int, warmup: float) -> None:
    rising = round(steps * warmup)
    factor = (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
