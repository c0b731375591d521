"""The tower's predictions on the captions should be those of a larger LM that reads only text (Hinton et al. 2015)."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding_encoders.output_layer import LOGITS_AT_ONCE


def losses(model: JointModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    """KL(teacher || tower) for each token, times the squared temperature."""
    teacher = model.teacher
    assert teacher is not None and batch.teacher_text is not None
    layers = model.output_layer, teacher.output_layer
    width = min(layer.linear.out_features for layer in layers)  # Some models pad their vocabulary.

    def divergence(*states: Tensor) -> Tensor:
        own, taught = (
            (layer.logits(each)[:, :width].float() / teacher.temperature).log_softmax(1)
            for layer, each in zip(layers, states, strict=True)
        )
        return F.kl_div(own, taught, reduction="sum", log_target=True)

    states = batch.text.predictors(outputs.text_states), teacher.predictors(batch.teacher_text)
    size = max(1, LOGITS_AT_ONCE[states[0].device.type] // width)
    chunks = zip(*(each.split(size) for each in states), strict=True)
    total = torch.stack([checkpoint(divergence, *chunk, use_reentrant=False) for chunk in chunks]).sum()
    return {"distill": total * teacher.temperature**2 / batch.text.step_targets}
