"""Keeps a pretrained LM what it was: KL to the untouched model, on plain text and on the captions.

The captions hold the words whose embeddings move, and plain text holds all else.
"""

import copy
from collections.abc import Sequence

from torch import Tensor

from grounding.model.batch import Batch, Collator, TextBatch
from grounding.model.building import can_fuse
from grounding.model.joint import JointModel, Outputs
from grounding.model.targets import Example
from grounding.model.teacher import FrozenLM
from grounding.objectives.base import Objective, Setup, Terms
from grounding_encoders.hardware import fuse_frozen_layers
from grounding_encoders.output_layer import SoftTargets
from grounding_encoders.tuning import frozen_twin


class Anchor(Objective):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        lm = setup.model.text
        self.untouched = FrozenLM(copy.deepcopy(lm) if "everything" in setup.config.tuned_parts else frozen_twin(lm))
        if can_fuse(lm, setup.config):
            fuse_frozen_layers(self.untouched.lm)

    def inputs(self, examples: Sequence[Example], collator: Collator) -> bool:
        """Marks a batch of captions. A later stage's texts are meant to change the LM, and are not held."""
        return True

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        """The mean over the captions' tokens, and that over the passages'."""
        terms = {}
        if batch.inputs.get(type(self)):
            terms["anchor"] = self._divergence(model, batch.text, outputs.text_states)
        if batch.passages is not None and outputs.passage_states is not None:
            terms["anchor_on_text"] = self._divergence(model, batch.passages, outputs.passage_states)
        return terms

    def _divergence(self, model: JointModel, text: TextBatch, states: Tensor) -> Tensor:
        before = SoftTargets(self.untouched.output_layer, self.untouched.predictors(text))
        return model.output_layer.summed_loss(text.predictors(states), before) / text.step_targets
