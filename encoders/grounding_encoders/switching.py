"""Switches off a part of a text tower, or lends it another's, for as long as a `with` block lasts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from grounding_datasets.common.errors import UsageError
from grounding_encoders.layers import blocks_of

Switch = AbstractContextManager[Any]
_HEAD_MIXERS = ("c_proj", "o_proj", "out_proj", "out_lin", "dense")


def without_layer(lm: Any, layer: int) -> Switch:
    def skip(_: nn.Module, arguments: tuple[Tensor, ...], result: Any) -> Any:
        return arguments[0] if isinstance(result, Tensor) else (arguments[0], *result[1:])

    return blocks_of(lm)[layer].register_forward_hook(skip)


def without_head(lm: Any, layer: int, head: int) -> Switch:
    def silence(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        heads = arguments[0].unflatten(-1, (head_count(lm), -1)).clone()
        heads[..., head, :] = 0
        return heads.flatten(-2)

    return _head_mixer(lm, layer).register_forward_pre_hook(silence)


def head_count(lm: Any) -> int:
    _head_mixer(lm, 0)
    return lm.config.get_text_config().num_attention_heads


def _head_mixer(lm: Any, layer: int) -> nn.Module:
    """The linear map that reads the heads' outputs side by side."""
    for part in blocks_of(lm)[layer].children():
        for name, module in part.named_modules() if "Attention" in type(part).__name__ else ():
            if name.rpartition(".")[2] in _HEAD_MIXERS:
                return module
    raise UsageError(f"No attention heads were found in {type(lm).__name__}. Ablate only layers and embeddings.")


def with_input_embeddings(lm: Any, lender: Any, tokens: Sequence[int] | None = None) -> Switch:
    """Of these tokens, or of all. The output layer stays, even if it is tied to them."""

    def lend(_: nn.Module, arguments: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
        lent = lender.get_input_embeddings()(*arguments)
        if tokens is None:
            return lent
        return torch.where(torch.isin(arguments[0], arguments[0].new_tensor(tokens)).unsqueeze(-1), lent, vectors)

    return lm.get_input_embeddings().register_forward_hook(lend)


def with_output_embeddings(lm: Any, lender: Any) -> Switch:
    lent = lender.get_output_embeddings()
    return lm.get_output_embeddings().register_forward_hook(lambda _, arguments, __: lent(*arguments))
