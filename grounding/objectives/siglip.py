"""SigLIP's loss (Zhai et al. 2023): each pair of an image and a caption is judged right or wrong by itself."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Pairing
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Setup, Terms
from grounding.objectives.contrastive import NEVER, Contrastive


class Siglip(Contrastive):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.logit_bias = nn.Parameter(torch.tensor(-10.0))
        if setup.config.model.logit_scale is None:
            nn.init.constant_(setup.model.bridge.log_logit_scale, math.log(10))

    def features(self, model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """CLIP's features, with the bias as one more column, so that a logit stays a plain product."""
        images, texts = super().features(model, batch, outputs)
        return torch.cat([images, self.logit_bias.expand(len(images), 1)], 1), F.pad(texts, (0, 1), value=1)

    def compare(self, images: Tensor, texts: Tensor, pairing: Pairing, ranks: Distributed) -> Terms:
        all_images = ranks.all_gather(images, pairing.local_images, len(pairing.image_ids))
        right = (images.index_select(0, pairing.local_image_of) * texts).sum(1)
        matching = pairing.matching(captions=pairing.local_captions)
        wrong = (all_images @ texts.T).masked_fill(matching, NEVER)
        # The best that one logit for all pairs can do.
        negatives = (~matching).sum(0).float()
        chance = torch.xlogy(negatives + 1, negatives + 1) - torch.xlogy(negatives, negatives)
        loss, count = F.softplus(-right).sum() + F.softplus(wrong).sum(), len(pairing.caption_ids)
        return {"siglip": loss / count, "siglip/chance": chance.sum() / count}
