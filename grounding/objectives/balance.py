"""The Switch Transformer's load-balancing loss (Fedus et al. 2021), over the real tokens of the whole step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Pairing
from grounding.model.joint import JointModel, Outputs


def features(model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
    """Each [1, layers, experts]: how many tokens went to an expert, and the sum of its probabilities."""
    counts, chances, real = [], [], batch.text.places
    for logits, _, chosen in outputs.routing:
        counts.append(F.one_hot(chosen.index_select(0, real), logits.shape[1]).sum((0, 1)))
        chances.append(logits.index_select(0, real).float().softmax(1).sum(0))
    return torch.stack(counts)[None].float(), torch.stack(chances)[None]


def compare(counts: Tensor, chances: Tensor, pairing: Pairing | None, ranks: Distributed) -> dict[str, Tensor]:
    """The mean over layers, which is 1 if the experts are used evenly. Each expert's share of its layer is logged."""
    used, meant = (F.normalize(ranks.all_reduce(each.sum(0)), p=1, dim=1) for each in (counts, chances))
    terms = {"balance": used.shape[1] * (used * meant).sum(1).mean(), "experts/busiest": used.max()}
    terms |= {f"experts/{layer}/{expert}": share for layer, own in enumerate(used) for expert, share in enumerate(own)}
    return {name: term / ranks.world_size for name, term in terms.items()}
