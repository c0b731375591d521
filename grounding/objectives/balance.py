"""The Switch Transformer's load-balancing loss (Fedus et al. 2021), over the real tokens of the whole step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Pairing
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Terms
from grounding_encoders.text import routers_of


class Balance(Objective):
    def taps(self, model: JointModel) -> list[nn.Module]:
        return routers_of(model.text)

    def features(self, model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """How many tokens went to each expert, and the sum of its probabilities: each [1, layers, experts]."""
        counts, probs, real = [], [], batch.text.places
        for router in self.taps(model):
            logits, _, chosen = outputs.tapped[router]
            counts.append(F.one_hot(chosen.index_select(0, real), logits.shape[1]).sum((0, 1)))
            probs.append(logits.index_select(0, real).float().softmax(1).sum(0))
        return torch.stack(counts)[None].float(), torch.stack(probs)[None]

    def compare(self, counts: Tensor, probs: Tensor, pairing: Pairing | None, ranks: Distributed) -> Terms:
        """The mean over layers, which is 1 if the experts are used evenly. Each expert's share is logged."""
        used, meant = (F.normalize(ranks.all_reduce(each.sum(0)), p=1, dim=1) for each in (counts, probs))
        terms = {"balance": used.shape[1] * (used * meant).sum(1).mean(), "experts/busiest": used.max()}
        for layer, shares in enumerate(used):
            terms |= {f"experts/{layer}/{expert}": share for expert, share in enumerate(shares)}
        return {name: term / ranks.world_size for name, term in terms.items()}
