"""A language model's last step, from hidden states to a loss, without ever holding all the logits."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grounding_datasets.common.errors import GroundingError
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
        """Of all tokens, or of these alone."""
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

    def summed_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy of [tokens] targets, given [tokens, width] states."""
        inputs = states, self.linear.weight, self.linear.bias
        wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]
        return _CrossEntropy.apply(*inputs, targets, self, wanted)


def summed_divergence(
    teacher: OutputLayer, teacher_states: Tensor, student: OutputLayer, states: Tensor, temperature: float = 1.0
) -> Tensor:
    """KL(teacher || student), summed over [tokens, width] states, a chunk of logits at a time."""
    width = min(teacher.linear.out_features, student.linear.out_features)  # Some models pad their vocabulary.

    def divergence(*chunks: Tensor) -> Tensor:
        logprobs, target = (
            (layer.logits(chunk)[:, :width].float() / temperature).log_softmax(1)
            for layer, chunk in zip((student, teacher), chunks, strict=True)
        )
        return F.kl_div(logprobs, target, reduction="sum", log_target=True)

    size = max(1, LOGITS_AT_ONCE[states.device.type] // width)
    chunks = zip(states.split(size), teacher_states.split(size), strict=True)
    return torch.stack([checkpoint(divergence, *chunk, use_reentrant=False) for chunk in chunks]).sum()


class _CrossEntropy(torch.autograd.Function):
    """Fused cross-entropy: each chunk's gradients are taken while its logits are at hand, so that none is kept."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        layer: OutputLayer,
        wanted: list[bool],
    ) -> Tensor:
        kind = states.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        cast_weight, loss = weight.to(dtype), weight.new_zeros(())
        grad_states: Any = torch.empty_like(states) if wanted[0] else None
        grad_weight: Any = torch.zeros_like(weight) if wanted[1] else None
        grad_bias: Any = weight.new_zeros(len(weight)) if wanted[2] else None
        chunks = max(1, math.ceil(len(states) * len(weight) / LOGITS_AT_ONCE[kind]))
        size = max(1, math.ceil(len(states) / chunks))
        for first in range(0, len(states), size):
            chunk, right = states[first : first + size].to(dtype), targets[first : first + size, None]
            logits = layer.finish(F.linear(chunk, cast_weight, bias).to(weight.dtype))
            slope = 1 - (logits / layer.cap).square() if layer.cap else None
            logprobs = torch.log_softmax(logits, -1, out=logits)
            loss -= logprobs.gather(1, right).sum()
            if not any(wanted):
                continue
            grad_logits = logprobs.exp_().scatter_add_(1, right, logprobs.new_full(right.shape, -1))
            grad_logits = (grad_logits if slope is None else grad_logits.mul_(slope)).to(dtype)
            if wanted[0]:
                grad_states[first : first + size] = grad_logits @ cast_weight
            if wanted[1] and dtype == weight.dtype:
                grad_weight.addmm_(grad_logits.T, chunk)
            elif wanted[1]:
                grad_weight += grad_logits.T @ chunk
            if wanted[2]:
                grad_bias += grad_logits.sum(0)
        context.gradients, context.scale = (grad_states, grad_weight, grad_bias), layer.scale
        return loss

    @staticmethod
    def backward(context: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = vars(context).pop("gradients"), grad_loss * context.scale
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None, None
