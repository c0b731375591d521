"""A linear probe from features to the words that go with them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.enable_grad()
def fit_probe(features: Tensor, counts: Tensor, penalty: float) -> Callable[[Tensor], Tensor]:
    """Softmax regression on standardized features, with a squared penalty. Each row that has a count weighs the same.

    Gives a function from features to log-probabilities.
    """
    mean, spread = features.mean(0), features.std(0, correction=0).clamp(min=1e-6)
    used, shares = features[counts.any(1)], F.normalize(counts[counts.any(1)], p=1)
    used = (used - mean) / spread
    weight = torch.zeros(counts.shape[1], features.shape[1], requires_grad=True)
    bias = torch.zeros(counts.shape[1], requires_grad=True)
    search = torch.optim.LBFGS([weight, bias], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        fit = F.cross_entropy(F.linear(used, weight, bias), shares, reduction="sum")
        # The bias is held a little too, or a word that no caption uses would sink without end.
        total = (fit + penalty / 2 * weight.square().sum() + bias.square().sum() / 20) / max(len(used), 1)
        total.backward()
        return total

    search.step(loss)
    return lambda rows: F.linear((rows - mean) / spread, weight.detach(), bias.detach()).log_softmax(1)
