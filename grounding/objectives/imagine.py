"""Learns to predict an image's features from its caption, for the imagination readout. It changes neither tower."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding.model.batch import Batch, TextBatch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Setup, Terms


class Imagine(Objective):
    needs = "images"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.linear = nn.Linear(setup.model.text_width, 2 * setup.image_width)

    def forward(self, model: JointModel, text: TextBatch, states: Tensor) -> Tensor:
        """Predict [texts, 2, image width]: a pooled token and a mean patch."""
        return self.linear(model.text_summary(text, states)).unflatten(1, (2, -1))

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        """The squared error from the image's tokens, normalized as the head will normalize them."""
        assert batch.image_index is not None
        tokens, text = outputs.image_tokens.detach().float(), batch.text
        targets = F.layer_norm(torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1), tokens.shape[-1:])
        imagined = self(model, text, outputs.text_states.detach()).float()
        # Once for each token, as the step's tokens are counted already.
        captions, images = text.owners.index_select(0, text.predicting), batch.image_index.images
        errors = (imagined.index_select(0, captions) - targets.index_select(0, images)).square().mean((1, 2))
        return {"imagine": errors.sum() / text.step_targets}
