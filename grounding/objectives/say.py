"""After a sentence frame, the tower should choose among a property's words as its teacher does."""

from typing import NamedTuple

from torch import Tensor

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.base import Objective, Terms
from grounding.objectives.contrastive import NEVER


class Answers(NamedTuple):
    """Soft labels for the token after each text. The say stage's loader makes them."""

    words: Tensor  # [words], token ids
    allowed: Tensor  # [texts, words]: those of each text's property
    probs: Tensor  # [texts, words], summing to 1 over the whole step


class Say(Objective):
    needs = "a later stage"

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        """Cross-entropy among the property's words alone, or the tower would go on with a color everywhere."""
        words, allowed, probs = batch.inputs[Say]
        last_states = outputs.text_states.index_select(0, batch.text.lengths.cumsum(0) - 1)
        logits = model.output_layer.logits(last_states, words).float().masked_fill(~allowed, NEVER)
        return {"say": -(probs * logits.log_softmax(1)).sum()}
