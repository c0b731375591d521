"""The tower's own loss, on the answers to instructions alone."""

from torch import Tensor

from grounding.model.batch import Batch
from grounding.model.joint import JointModel, Outputs
from grounding.objectives import blind


def losses(model: JointModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
    return {"instruct": blind.losses(model, batch, outputs)["blind"]}
