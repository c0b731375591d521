"""Learns to predict an image's features from its caption, for the imagination readout. It changes neither tower."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs


def losses(model: JointModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    """The pooled token and the mean patch, normalized as the head will normalize them."""
    assert batch.seats is not None
    seen, text = outputs.image_tokens.detach().float(), batch.text
    targets = F.layer_norm(torch.stack([seen[:, 0], seen[:, 1:].mean(1)], 1), seen.shape[-1:])
    imagined = model.imagine(text, outputs.text_states.detach()).float()
    # Once for each token, as the step's tokens are counted already.
    captions, images = text.owners.index_select(0, text.predicting), batch.seats.numbers // batch.seats.most
    errors = (imagined.index_select(0, captions) - targets.index_select(0, images)).square().mean((1, 2))
    return {"imagine": errors.sum() / text.step_targets}
