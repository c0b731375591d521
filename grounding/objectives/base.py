"""What an objective is: a module that owns its parameters, declares its inputs, and gives named loss terms.

A term with a `/` in its name is only logged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from grounding.config.objectives import Input
from grounding.config.schema import Config
from grounding.distributed import Distributed
from grounding.model.batch import Batch, Collator, Pairing
from grounding.model.joint import JointModel, Outputs
from grounding.model.targets import Example

Terms = dict[str, Tensor]


@dataclass(frozen=True)
class Setup:
    """What an objective is built from."""

    config: Config
    model: JointModel
    tokenizer: Any
    image_width: int
    folder: Path | None = None  # the run's; None in a rehearsal


class Objective(nn.Module):
    """The base of all objectives. A subclass is also a `BatchLoss` or a `StepLoss`."""

    needs: Input = "captions"  # An arm that lacks it trains without this objective.

    def __init__(self, setup: Setup) -> None:
        super().__init__()

    def taps(self, model: JointModel) -> list[nn.Module]:
        """The text tower's modules whose results on the captions it reads, from `outputs.tapped[module]`."""
        return []

    def inputs(self, examples: Sequence[Example], collator: Collator) -> Any:
        """What the loader should make from a batch's captions, to be read from `batch.inputs[type(self)]`."""
        return None

    def metrics(self, model: JointModel) -> Terms:
        """Values for each log line, taken after the optimizer's step."""
        return {}


@runtime_checkable
class BatchLoss(Protocol):
    """A loss that adds up over a step's microbatches."""

    needs: Input

    def losses(self, model: JointModel, batch: Batch, outputs: Outputs) -> Terms:
        """This microbatch's share of each term. Divide by a count of the whole step, such as `step_targets`."""


@runtime_checkable
class StepLoss(Protocol):
    """A loss that needs the whole step at once, as a contrastive one does."""

    needs: Input

    def features(self, model: JointModel, batch: Batch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Two tensors, such as the images' and the texts'. Every use of a parameter belongs here."""

    def compare(self, first: Tensor, second: Tensor, pairing: Pairing, ranks: Distributed, /) -> Terms:
        """This rank's share of each term, from the rows of all its microbatches."""
