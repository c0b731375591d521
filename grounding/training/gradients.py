"""Gradient accumulation: a step's gradients are the same whether it comes whole, in microbatches or over ranks."""

from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Step
from grounding.model.joint import JointModel
from grounding.objectives.base import StepLoss, Terms
from grounding_encoders.hardware import autocast, seed_generators

Features = list[Tensor]
Weighted = dict[Any, float]  # objectives with their weights


class _Network(nn.Module):
    """Holds every use of a parameter inside one forward pass, as DDP and FSDP require."""

    def __init__(self, model: JointModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, step_losses: Weighted, batch_losses: Weighted) -> tuple[Features, Terms]:
        model = self.model
        outputs = model(batch, [module for each in step_losses | batch_losses for module in each.taps(model)])
        features = [tensor.float() for each in step_losses for tensor in each.features(model, batch, outputs)]
        return features, _weighted([(each.losses(model, batch, outputs), w) for each, w in batch_losses.items()])


def _weighted(groups: list[tuple[Terms, float]]) -> Terms:
    """All the terms, and their weighted sum as `loss`."""
    merged = {name: term for terms, _ in groups for name, term in terms.items()}
    loss: Any = sum(weight * term for terms, weight in groups for name, term in terms.items() if "/" not in name)
    return {"loss": loss} | merged if merged else {}


class GradientAccumulator:
    def __init__(self, model: JointModel, ranks: Distributed, parallel: str, dtype: torch.dtype) -> None:
        self.ranks, self.dtype, self.device = ranks, dtype, model.text.device
        self.network = ranks.wrap(_Network(model), parallel)

    def backpropagate(self, step: Step, objectives: Weighted) -> Terms:
        """Add the step's gradients to the model's. Returns this rank's share of each loss term."""
        step_losses = {each: weight for each, weight in objectives.items() if isinstance(each, StepLoss)}
        batch_losses = {each: weight for each, weight in objectives.items() if each not in step_losses}
        if len(step.microbatches) == 1:
            features, terms = self._forward(step.microbatches[0], step_losses, batch_losses)
            shares = [terms, self._compare(features, step, step_losses)]
            self._backward(sum(share["loss"] for share in shares if share))
        else:
            shares = self._accumulate(step, step_losses, batch_losses)
        totals: dict[str, Any] = defaultdict(int)
        for share in shares:
            for name, term in share.items():
                totals[name] = totals[name] + term.detach()
        return totals

    def _accumulate(self, step: Step, step_losses: Weighted, batch_losses: Weighted) -> list[Terms]:
        """GradCache (Gao et al. 2021), so that the whole step serves as negatives.

        A first pass finds every microbatch's features. The second, under the same dropout, carries their gradients
        into the model.
        """
        shares: list[Terms] = []
        cached: list[Features] = [[] for _ in step.microbatches]
        if step_losses:
            with torch.no_grad():
                cached = [self._forward(batch, step_losses, {})[0] for batch in step.microbatches]
            cached = [[each.detach().requires_grad_() for each in features] for features in cached]
            shares.append(self._compare([torch.cat(column) for column in zip(*cached, strict=True)], step, step_losses))
            self._backward(shares[0]["loss"])
        for batch, known in zip(step.microbatches, cached, strict=True):
            gradients: list[Any] = [each.grad for each in known]
            with self._gradient_sync(batch is step.microbatches[-1]):
                features, terms = self._forward(batch, step_losses, batch_losses)
                carried = sum((live * gradient).sum() for live, gradient in zip(features, gradients, strict=True))
                self._backward(terms.get("loss", 0) + carried / self.ranks.world_size)
            shares.append(terms)
        return shares

    def _gradient_sync(self, wanted: bool) -> Any:
        if isinstance(self.network, nn.parallel.DistributedDataParallel) and not wanted:
            return self.network.no_sync()
        return nullcontext()

    def _forward(self, batch: Batch, step_losses: Weighted, batch_losses: Weighted) -> tuple[Features, Terms]:
        seed_generators(batch.dropout_seed, self.device)
        with autocast(self.device, self.dtype):
            return self.network(batch, step_losses, batch_losses)

    def _compare(self, features: Features, step: Step, step_losses: Weighted) -> Terms:
        pairs = zip(step_losses.items(), features[::2], features[1::2], strict=True)
        return _weighted([(each.compare(*two, step.pairing, self.ranks), weight) for (each, weight), *two in pairs])

    def _backward(self, loss: Any) -> None:
        if (
            isinstance(loss, Tensor) and loss.requires_grad
        ):  # An arm without images has nothing to train in a frozen LM.
            (loss * self.ranks.world_size).backward()  # The ranks' gradients are averaged; their shares should add up.
