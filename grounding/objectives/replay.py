"""The blind loss on passages of plain text, so that a pretrained tower keeps what it knew."""

from torch import Tensor

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs


def losses(model: JointModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    assert batch.passages is not None and outputs.passage_states is not None
    return {"replay": model.token_loss(batch.passages, batch.passages.predictors(outputs.passage_states))}
