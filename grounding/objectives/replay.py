"""The blind loss on passages of plain text, so that a pretrained tower keeps what it knew."""

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Terms


class Replay(Objective):
    needs = "corpus"

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        assert batch.passages is not None and outputs.passage_states is not None
        return {"replay": model.token_loss(batch.passages, batch.passages.predictors(outputs.passage_states))}
