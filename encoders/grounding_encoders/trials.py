"""Small forward passes that hold a shortcut to the model's own result."""

from typing import Any

import torch
from torch import Tensor

TOLERANCE = 1e-4  # of the largest value


def agree(found: Tensor, expected: Tensor) -> bool:
    """Whether two results differ by no more than rounding."""
    return found.shape == expected.shape and bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max())


def trial_tokens(lm: Any, length: int = 4) -> Tensor:
    """[2, length]: two different texts, clear of the lowest ids, which are often padding."""
    table = lm.get_input_embeddings().weight
    return (torch.arange(2 * length, device=table.device).view(2, length) + 5) % len(table)


@torch.no_grad()
def trial_logits(lm: Any) -> Tensor:
    """The model's own logits for `trial_tokens`."""
    tokens = trial_tokens(lm)
    decoder = {"decoder_input_ids": tokens} if lm.config.is_encoder_decoder else {}
    return lm(input_ids=tokens, **decoder, use_cache=False).logits
