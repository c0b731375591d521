"""Zhuang, Fedorenko and Andreas's loss (2024): CLIP's, between images and single tokens after the first block."""

import torch.nn.functional as F
from torch import Tensor

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Pairing
from grounding.model.joint import JointModel, Outputs
from grounding.objectives import contrastive


def features(model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
    """Every token but the start token."""
    assert outputs.early_states is not None
    tokens = model.bridge.token_projection(outputs.early_states.index_select(0, batch.text.later))
    return model.image_features(outputs.image_tokens) * model.logit_scale, F.normalize(tokens.float(), dim=-1)


def compare(images: Tensor, tokens: Tensor, pairing: Pairing, ranks: Distributed) -> dict[str, Tensor]:
    """Each token picks its image, and each image picks that token against those of other images' captions."""
    return {"token_contrastive": contrastive.compare(images, tokens, pairing.by_token(), ranks)["contrastive"]}
