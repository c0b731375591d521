"""CLIP's loss: each image picks its caption among the step's, and each caption its image."""

import torch.nn.functional as F
from torch import Tensor

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Pairing
from grounding.model.joint import JointModel, Outputs

NEVER = -1e9  # the logit of what is no candidate


def features(model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
    """The scale is folded in, so that its gradient is counted once however the step is split."""
    images = model.image_features(outputs.image_tokens) * model.logit_scale
    return images, model.text_features(batch.all_captions or batch.text, outputs.text_states)


def compare(images: Tensor, texts: Tensor, pairing: Pairing, ranks: Distributed) -> dict[str, Tensor]:
    """Each right pair competes with the wrong ones alone, and never with another right one."""
    all_images = ranks.all_gather(images, pairing.own_images, len(pairing.image_ids))
    all_texts = ranks.all_gather(texts, pairing.own_captions, len(pairing.caption_ids))
    owners = pairing.own_image_of
    right = (images.index_select(0, owners) * texts).sum(1)
    wrong_texts = (images @ all_texts.T).masked_fill(pairing.matching(images=pairing.own_images), NEVER)
    wrong_images = (all_images @ texts.T).masked_fill(pairing.matching(captions=pairing.own_captions), NEVER)
    rivals = wrong_texts.logsumexp(1).index_select(0, owners), wrong_images.logsumexp(0)
    loss = F.softplus(rivals[0] - right) + F.softplus(rivals[1] - right)
    return {"contrastive": loss.sum() / (2 * len(all_texts))}
