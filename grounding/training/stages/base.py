"""What a stage is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from grounding.config.schema import Config
from grounding.data.loader import Loader
from grounding.data.preparation import Prepared
from grounding.distributed import Distributed
from grounding.model.batch import Step
from grounding.model.joint import JointModel


@dataclass
class Stage:
    """A span of steps with its own data, losses, optimizer and schedule."""

    steps: range
    load: Callable[[int], Step]
    losses: dict[str, float]
    optimizer: torch.optim.Optimizer
    context: AbstractContextManager[Any] = field(default_factory=nullcontext)  # around its steps
    after_step: Callable[[], None] = lambda: None


@dataclass
class Run:
    """What the stages are built from."""

    config: Config
    prepared: Prepared
    model: JointModel
    tokenizer: Any
    loader: Loader
    folder: Path
    ranks: Distributed
    evaluating: Callable[[], AbstractContextManager[None]]  # for using the model outside a step
    text_parameters: list[torch.nn.Parameter]  # those of the text tower that the config lets train


class StageModule(Protocol):
    def losses(self, config: Config) -> dict[str, float]:
        """The stage's losses in this run. With none, the run lacks the stage."""

    def build(self, run: Run, first_step: int, steps_done: int) -> Stage: ...
