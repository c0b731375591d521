"""The loss on the captions' next or masked tokens, with no image: what the tower must do at test time."""

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Terms


class Blind(Objective):
    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        return {"blind": model.token_loss(batch.text, batch.text.predictors(outputs.text_states))}
