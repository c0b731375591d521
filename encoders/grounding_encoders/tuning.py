"""Parameter-efficient tuning of a frozen LM: LoRA adapters, and a change to some tokens' input embeddings."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from grounding_datasets.common.errors import UsageError, reason
from grounding_encoders.hardware import without_fused_kernels
from grounding_encoders.text import untie_embeddings


class EmbeddingChange(nn.Module):
    """What is added to some tokens' input embeddings. Other rows, and the output layer, cost and change nothing."""

    tokens: Tensor
    row_of_token: Tensor  # [vocabulary]; -1 for a token that stays
    lengths: Tensor  # [tokens, 1]: of the embeddings as they were

    def __init__(self, table: Any, tokens: Sequence[int]) -> None:
        super().__init__()
        numbers = torch.tensor(tokens, dtype=torch.long, device=table.weight.device)
        before = table.weight.detach()[numbers]
        row_of_token = numbers.new_full([len(table.weight)], -1)
        row_of_token[numbers] = torch.arange(len(numbers), device=numbers.device)
        self.weight = nn.Parameter(torch.zeros_like(before))
        self.register_buffer("tokens", numbers)
        self.register_buffer("row_of_token", row_of_token, persistent=False)
        self.register_buffer("lengths", before.norm(dim=1, keepdim=True), persistent=False)
        with torch.no_grad():  # Some tables, such as Gemma's, scale what they look up.
            self.scale = (table(numbers).norm() / before.norm()).nan_to_num(1).item()

    def forward(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.row_of_token.unsqueeze(1))
        return nn.functional.embedding(rows.squeeze(-1).clamp(min=0), self.weight) * ((rows >= 0) * self.scale)


def _add_change(table: Any, arguments: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
    return vectors + table.change(arguments[0])


def add_embedding_change(lm: Any, tokens: Sequence[int]) -> None:
    table = lm.get_input_embeddings()
    table.change = EmbeddingChange(table, tokens)
    table.register_forward_hook(_add_change)


def embedding_change(lm: Any) -> EmbeddingChange | None:
    return dict(lm.get_input_embeddings().named_children()).get("change")


def embedding_parameter(lm: Any) -> nn.Parameter:
    """The parameter through which the input embeddings train."""
    return (embedding_change(lm) or lm.get_input_embeddings()).weight


def add_adapters(lm: Any, rank: int) -> None:
    """Put a LoRA adapter on each linear layer but the output layer, and freeze all else."""
    from peft import LoraConfig, inject_adapter_in_model

    transposed = any(isinstance(module, Conv1D) for module in lm.modules())
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed)
    try:
        inject_adapter_in_model(config, lm).train(lm.training)
    except ValueError as error:
        raise UsageError(f"PEFT cannot add adapters to {type(lm).__name__}: {reason(error)}.") from error


def is_change(name: str) -> bool:
    """Whether a weight of an LM is one that this module added."""
    return ".lora_" in name or ".change." in name


def stored_changes(lm: Any) -> dict[str, Tensor]:
    return {name: tensor.contiguous() for name, tensor in lm.state_dict().items() if is_change(name)}


@torch.no_grad()
def merge_changes(lm: Any, changes: dict[str, Tensor]) -> None:
    """Apply stored changes to an untouched LM, which stays a plain transformers model."""
    for name, tensor in changes.items():
        if name.endswith(".change.tokens"):
            untie_embeddings(lm)
            lm.get_input_embeddings().weight[tensor] += changes[name.removesuffix("tokens") + "weight"]
        elif ".lora_A." in name:
            layer = lm.get_submodule(name.partition(".lora_A.")[0])
            product = 2 * changes[name.replace(".lora_A.", ".lora_B.")] @ tensor  # `add_adapters` scales by 2.
            layer.weight += product.T if isinstance(layer, Conv1D) else product


def frozen_twin(lm: Any) -> Any:
    """A copy of an LM that shares its weights' memory, and cannot train them."""
    frozen = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in lm.parameters()}
    with without_fused_kernels(lm):
        return copy.deepcopy(lm, frozen)
