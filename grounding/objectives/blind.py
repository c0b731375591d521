"""The loss on the captions' next or masked tokens, with no image: what the tower must do at test time."""

from torch import Tensor

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs


def losses(model: JointModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    return {"blind": model.token_loss(batch.text, batch.text.predictors(outputs.text_states))}
