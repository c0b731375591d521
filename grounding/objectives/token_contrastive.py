"""Zhuang, Fedorenko and Andreas's loss (2024): CLIP's, between images and single tokens after the first block."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from grounding.distributed import Distributed
from grounding.model.batch import Batch, Collator, Pairing, expand
from grounding.model.joint import JointModel, Outputs
from grounding.model.targets import Example
from grounding.objectives.base import Setup, Terms
from grounding.objectives.contrastive import Contrastive, clip_loss
from grounding_encoders.hardware import send
from grounding_encoders.layers import blocks_of, states_in


class TokenContrastive(Contrastive):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = setup.model.text_width
        self.projection = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, setup.model.bridge.image_projection.embed_dim)
        )

    def taps(self, model: JointModel) -> list[nn.Module]:
        return blocks_of(model.text)[:1]

    def inputs(self, examples: Sequence[Example], collator: Collator) -> Tensor:
        """The numbers of all tokens but the start tokens."""
        _, places = expand(np.array([len(example.inputs) for example in examples]))
        return collator.to_device(np.flatnonzero(places))

    def features(self, model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        states = batch.text.unpacked(states_in(outputs.tapped[self.taps(model)[0]]))
        tokens = self.projection(states.index_select(0, batch.inputs[type(self)]))
        return model.image_features(outputs.image_tokens) * model.logit_scale, F.normalize(tokens.float(), dim=-1)

    def compare(self, images: Tensor, tokens: Tensor, pairing: Pairing, ranks: Distributed) -> Terms:
        """Each token picks its image, and each image picks that token against those of other images' captions."""
        loss, chance = clip_loss(images, tokens, _by_token(pairing), ranks)
        return {"token_contrastive": loss, "token_contrastive/chance": chance}


def _by_token(pairing: Pairing) -> Pairing:
    """The pairing as if each token were a copy of its caption."""
    counts, local = pairing.caption_lengths - 1, pairing.local_captions
    captions = send(expand(counts)[0], pairing.image_of.device)
    return replace(
        pairing,
        image_of=pairing.image_of.index_select(0, captions),
        caption_ids=pairing.caption_ids.index_select(0, captions),
        local_captions=slice(int(counts[: local.start].sum()), int(counts[: local.stop].sum())),
    )
