"""After a sentence frame, the tower should choose among a property's words as its teacher does."""

from torch import Tensor

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives.contrastive import NEVER


def losses(model: JointModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    """Only among those words, so that the tower does not learn that every sentence goes on with a color."""
    assert batch.answers is not None
    words, allowed, shares = batch.answers
    last_states = outputs.text_states.index_select(0, batch.text.lengths.cumsum(0) - 1)
    logits = model.output_layer.logits(last_states, words).float().masked_fill(~allowed, NEVER)
    return {"say": -(shares * logits.log_softmax(1)).sum()}
