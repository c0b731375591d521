"""The tower's own loss, on the answers to instructions alone."""

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Terms


class Instruct(Objective):
    needs = "a later stage"

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        return {"instruct": model.token_loss(batch.text, batch.text.predictors(outputs.text_states))}
