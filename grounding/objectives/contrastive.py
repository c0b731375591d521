"""CLIP's loss: each image picks its caption among the step's, and each caption its image."""

import torch.nn.functional as F
from torch import Tensor

from grounding.distributed import Distributed, full_tensor
from grounding.model.batch import Batch, Pairing
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Terms

NEVER = -1e9  # the logit of what is no candidate


class Contrastive(Objective):
    needs = "images"

    def features(self, model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Unit vectors. The logit scale is folded in, so that its gradient counts once however the step is split."""
        images = model.image_features(outputs.image_tokens) * model.logit_scale
        return images, model.text_features(batch.all_captions or batch.text, outputs.text_states)

    def compare(self, images: Tensor, texts: Tensor, pairing: Pairing, ranks: Distributed) -> Terms:
        loss, chance = clip_loss(images, texts, pairing, ranks)
        return {"contrastive": loss, "contrastive/chance": chance}

    def metrics(self, model: JointModel) -> Terms:
        return {"logit_scale": full_tensor(model.logit_scale.detach())}


def clip_loss(images: Tensor, texts: Tensor, pairing: Pairing, ranks: Distributed) -> tuple[Tensor, Tensor]:
    """The InfoNCE loss in both directions, and its value where all logits are equal.

    Each right pair competes with the wrong ones alone, and never with another right one.
    """
    all_images = ranks.all_gather(images, pairing.local_images, len(pairing.image_ids))
    all_texts = ranks.all_gather(texts, pairing.local_captions, len(pairing.caption_ids))
    owners = pairing.local_image_of
    right = (images.index_select(0, owners) * texts).sum(1)
    right_texts, right_images = (
        pairing.matching(images=pairing.local_images),
        pairing.matching(captions=pairing.local_captions),
    )
    wrong_texts = (images @ all_texts.T).masked_fill(right_texts, NEVER).logsumexp(1).index_select(0, owners)
    wrong_images = (all_images @ texts.T).masked_fill(right_images, NEVER).logsumexp(0)
    loss = F.softplus(wrong_texts - right) + F.softplus(wrong_images - right)
    chance = (~right_texts).sum(1).index_select(0, owners).log1p() + (~right_images).sum(0).log1p()
    return loss.sum() / (2 * len(all_texts)), chance.sum() / (2 * len(all_texts))
