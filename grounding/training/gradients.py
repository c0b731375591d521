"""The gradients of one step: the same whether it comes whole, in parts or spread over ranks."""

from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Step
from grounding.model.joint import JointModel
from grounding.objectives import objective
from grounding_encoders.hardware import autocast, seed_generators

Terms = dict[str, Tensor]
Features = list[Tensor]


class _Network(nn.Module):
    """Every use of a parameter is inside this forward pass, as DDP and FSDP require."""

    def __init__(self, model: JointModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, compared: list[str], summed: dict[str, float]) -> tuple[Features, Terms]:
        outputs = self.model(batch)
        features = [each.float() for name in compared for each in objective(name).features(self.model, batch, outputs)]
        terms = [(objective(name).losses(self.model, batch, outputs), weight) for name, weight in summed.items()]
        return features, _weighted(terms)


def _weighted(groups: list[tuple[Terms, float]]) -> Terms:
    """All the terms, and their weighted sum as `loss`."""
    terms = {name: term for own, _ in groups for name, term in own.items()}
    loss: Any = sum(weight * term for own, weight in groups for name, term in own.items() if "/" not in name)
    return {"loss": loss} | terms if terms else {}


class GradientAccumulator:
    def __init__(self, model: JointModel, ranks: Distributed, parallel: str, dtype: torch.dtype) -> None:
        self.ranks, self.dtype, self.device = ranks, dtype, model.text.device
        self.network = ranks.wrap(_Network(model), parallel)

    def backpropagate(self, step: Step, weights: dict[str, float]) -> Terms:
        """Adds the step's gradients to the model's. Returns this rank's share of each loss term."""
        compared = {name: weight for name, weight in weights.items() if hasattr(objective(name), "features")}
        summed = {name: weight for name, weight in weights.items() if name not in compared}
        if len(step.parts) == 1:
            features, terms = self._forward(step.parts[0], compared, summed)
            shares = [terms, self._compare(features, step, compared)]
            self._backward(sum(share["loss"] for share in shares if share))
        else:
            shares = self._accumulate(step, compared, summed)
        totals: dict[str, Any] = defaultdict(int)
        for share in shares:
            for name, term in share.items():
                totals[name] = totals[name] + term.detach()
        return totals

    def _accumulate(self, step: Step, compared: dict[str, float], summed: dict[str, float]) -> list[Terms]:
        """A first pass finds every part's features, so that the whole batch serves as negatives.

        The second, under the same dropout, carries their gradients into the model (Gao et al. 2021).
        """
        shares: list[Terms] = []
        cached: list[Features] = [[] for _ in step.parts]
        if compared:
            with torch.no_grad():
                cached = [self._forward(batch, compared, {})[0] for batch in step.parts]
            cached = [[each.detach().requires_grad_() for each in features] for features in cached]
            shares.append(self._compare([torch.cat(column) for column in zip(*cached, strict=True)], step, compared))
            self._backward(shares[0]["loss"])
        for batch, known in zip(step.parts, cached, strict=True):
            gradients: list[Any] = [each.grad for each in known]
            wait: Any = nullcontext if batch is step.parts[-1] else getattr(self.network, "no_sync", nullcontext)
            with wait():
                features, terms = self._forward(batch, compared, summed)
                carried = sum((live * gradient).sum() for live, gradient in zip(features, gradients, strict=True))
                self._backward(terms.get("loss", 0) + carried / self.ranks.world_size)
            shares.append(terms)
        return shares

    def _forward(self, batch: Batch, compared: dict[str, float], summed: dict[str, float]) -> tuple[Features, Terms]:
        seed_generators(batch.dropout_seed, self.device)
        with autocast(self.device, self.dtype):
            return self.network(batch, list(compared), summed)

    def _compare(self, features: Features, step: Step, weights: dict[str, float]) -> Terms:
        pairs = zip(weights.items(), features[::2], features[1::2], strict=True)
        return _weighted([(objective(name).compare(*own, step.pairing, self.ranks), w) for (name, w), *own in pairs])

    def _backward(self, loss: Any) -> None:
        (loss * self.ranks.world_size).backward()  # The ranks' gradients are averaged, and their shares should add up.
