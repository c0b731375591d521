"""The blind loss again, from states that have looked at the image."""

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Terms


class Caption(Objective):
    needs = "images"

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        assert batch.image_index is not None
        states = model.caption_states(
            batch.text.predictors(outputs.text_states), outputs.image_tokens, batch.image_index
        )
        return {"caption": model.token_loss(batch.text, states)}
