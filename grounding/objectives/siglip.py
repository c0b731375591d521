"""SigLIP's loss (Zhai et al. 2023): each pair of an image and a caption is judged right or wrong by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Pairing
from grounding.model.joint import JointModel, Outputs
from grounding.objectives import contrastive


def features(model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
    """The bias is one more column, so that a logit stays a plain product."""
    images, texts = contrastive.features(model, batch, outputs)
    return torch.cat([images, model.bridge.logit_bias.expand(len(images), 1)], 1), F.pad(texts, (0, 1), value=1)


def compare(images: Tensor, texts: Tensor, pairing: Pairing, ranks: Distributed) -> dict[str, Tensor]:
    all_images = ranks.all_gather(images, pairing.own_images, len(pairing.image_ids))
    right = (images.index_select(0, pairing.own_image_of) * texts).sum(1)
    wrong = (all_images @ texts.T).masked_fill(pairing.matching(captions=pairing.own_captions), contrastive.NEVER)
    return {"siglip": (F.softplus(-right).sum() + F.softplus(wrong).sum()) / len(pairing.caption_ids)}
