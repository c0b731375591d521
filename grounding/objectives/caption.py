"""The blind loss again, from states that have looked at the image."""

from torch import Tensor

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs


def losses(model: JointModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    assert batch.seats is not None
    sighted = model.caption_states(batch.text.predictors(outputs.text_states), outputs.image_tokens, batch.seats)
    return {"caption": model.token_loss(batch.text, sighted)}
