"""A language model's last step, from hidden states to a loss, without ever holding all the logits."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grounding_datasets.common.errors import GroundingError
from grounding_encoders.hardware import FusedLinear
from grounding_encoders.text import read_and_predict

LOGITS_AT_ONCE = {"cpu": 2**23, "mps": 2**25, "cuda": 2**27}
_CAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class OutputLayer:
    """A linear layer, which some models follow with a scale and a soft cap. Checked against the model's own logits."""

    def __init__(self, lm: Any) -> None:
        self.linear = lm.get_output_embeddings()
        config = lm.config.get_text_config()
        self.cap: float | None = next(filter(None, (getattr(config, key, None) for key in _CAP_KEYS)), None)
        self.scale = 1.0
        columns = torch.arange(4, device=lm.device)  # Several tokens, because a padding token's states can be zero.
        with torch.no_grad():
            states, logits = read_and_predict(lm, (0 * columns, columns), input_ids=columns[None] + 1)
            raw, uncapped = self.linear(states[0]), self.cap * (logits / self.cap).atanh() if self.cap else logits
            scale = (uncapped / raw).nanmedian().item()
            self.scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-4) else scale
            if not torch.allclose(self.finish(raw), logits, atol=1e-3 * logits.abs().max().item()):
                raise GroundingError(
                    f"{type(lm).__name__} changes its logits in a way that training cannot follow. Use another tower."
                )

    def finish(self, raw: Tensor) -> Tensor:
        logits = raw if self.scale == 1 else raw * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits

    def logits(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """The logits of all tokens, or of these alone."""
        if tokens is None and isinstance(self.linear.forward, FusedLinear):
            return self.finish(self.linear.forward(states))
        weight, bias = (
            each if each is None or tokens is None else each.index_select(0, tokens)
            for each in (self.linear.weight, self.linear.bias)
        )
        return self.finish(F.linear(states, weight, bias))

    @torch.no_grad()
    def token_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Each target's cross-entropy, for measuring."""
        size = max(1, LOGITS_AT_ONCE[states.device.type] // self.linear.out_features)
        chunks = zip(states.split(size), targets.split(size), strict=True)
        return torch.cat([F.cross_entropy(self.logits(chunk), right, reduction="none") for chunk, right in chunks])

    def summed_loss(self, states: Tensor, targets: "Tensor | SoftTargets", temperature: float = 1.0) -> Tensor:
        """The cross-entropy of [tokens] targets, or KL(soft targets || this model), given [tokens, width] states."""
        inputs = states, self.linear.weight, self.linear.bias
        wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]
        return _CrossEntropy.apply(*inputs, targets, self, wanted, temperature)


class SoftTargets(NamedTuple):
    """Another model's predictions, as its output layer and the states that it reads."""

    layer: OutputLayer
    states: Tensor


class _CrossEntropy(torch.autograd.Function):
    """Fused cross-entropy: each chunk's gradients are taken while its logits are at hand, so that none is kept."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor | SoftTargets,
        layer: OutputLayer,
        wanted: list[bool],
        temperature: float,
    ) -> Tensor:
        kind = states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        cast_weight, loss = weight.to(dtype), weight.new_zeros(())
        fused = layer.linear.forward if isinstance(layer.linear.forward, FusedLinear) else None
        grad_states: Any = torch.empty_like(states) if wanted[0] else None
        grad_weight: Any = torch.zeros_like(weight) if wanted[1] else None
        grad_bias: Any = weight.new_zeros(len(weight)) if wanted[2] else None
        chunks = max(1, math.ceil(len(states) * len(weight) / LOGITS_AT_ONCE[kind]))
        size = max(1, math.ceil(len(states) / chunks))
        for rows in (slice(first, first + size) for first in range(0, len(states), size)):
            chunk = states[rows].to(dtype)
            logits = layer.finish((fused(chunk) if fused else F.linear(chunk, cast_weight, bias)).to(weight.dtype))
            slope = 1 - (logits / layer.cap).square() if layer.cap else None
            if isinstance(targets, SoftTargets):
                loss += _divergence(logits, targets.layer.logits(targets.states[rows]).to(logits), temperature)
            else:
                loss += _negative_log_likelihood(logits, targets[rows, None])
            if not any(wanted):
                continue
            grad_logits = (logits if slope is None else logits.mul_(slope)).to(dtype)
            if wanted[0]:
                grad_states[rows] = fused.transposed(grad_logits) if fused else grad_logits @ cast_weight
            if wanted[1] and dtype == weight.dtype:
                grad_weight.addmm_(grad_logits.T, chunk)
            elif wanted[1]:
                grad_weight += grad_logits.T @ chunk
            if wanted[2]:
                grad_bias += grad_logits.sum(0)
        context.gradients, context.scale = (grad_states, grad_weight, grad_bias), layer.scale / temperature
        return loss

    @staticmethod
    def backward(context: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = vars(context).pop("gradients"), grad_loss * context.scale
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None, None, None


def _negative_log_likelihood(logits: Tensor, right: Tensor) -> Tensor:
    """The summed loss. `logits` is overwritten with its gradient."""
    logprobs = torch.log_softmax(logits, -1, out=logits)
    loss = -logprobs.gather(1, right).sum()
    logprobs.exp_().scatter_add_(1, right, logprobs.new_full(right.shape, -1))
    return loss


def _divergence(logits: Tensor, target_logits: Tensor, temperature: float) -> Tensor:
    """The summed KL(target || model). `logits` is overwritten with its gradient, times the temperature."""
    width = min(logits.shape[1], target_logits.shape[1])  # Some models pad their vocabulary.
    logprobs, target = ((each[:, :width] / temperature).log_softmax(1) for each in (logits, target_logits))
    probs = target.exp()
    logits[:, :width], logits[:, width:] = logprobs.exp() - probs, 0
    return (probs * (target - logprobs)).sum()
