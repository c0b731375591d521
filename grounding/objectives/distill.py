"""The tower's predictions on the captions should be those of a larger LM that reads only text (Hinton et al. 2015)."""

from collections.abc import Sequence

from grounding.model.batch import Batch, Collator, TextBatch
from grounding.model.building import teacher_lm
from grounding.model.joint import JointModel, Outputs
from grounding.model.targets import Example
from grounding.model.teacher import FrozenLM
from grounding.objectives.base import Objective, Setup, Terms
from grounding.run_folder import TEACHER
from grounding_encoders.output_layer import SoftTargets


class Distill(Objective):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.config.model.teacher
        self.temperature = setup.config.model.teacher.temperature
        lm = teacher_lm(setup.config.model, setup.tokenizer, setup.folder and setup.folder / TEACHER)
        self.teacher = FrozenLM(lm.to(setup.model.text.device))

    def inputs(self, examples: Sequence[Example], collator: Collator) -> TextBatch:
        """The captions again, in the rows that the teacher's architecture needs."""
        return TextBatch.of(examples, self.teacher.packing, collator.to_device)

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        """KL(teacher || tower) for each token, times the squared temperature."""
        taught = SoftTargets(self.teacher.output_layer, self.teacher.predictors(batch.inputs[type(self)]))
        divergence = model.output_layer.summed_loss(
            batch.text.predictors(outputs.text_states), taught, self.temperature
        )
        return {"distill": divergence * self.temperature**2 / batch.text.step_targets}
