"""One atomic safetensors file with all that a run needs to go on, on any number of processes.

Data order and dropout follow from the seed and the step, so the step is all their state.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from grounding.distributed import Distributed, full_tensor, shaped_like
from grounding.model.batch import Step
from grounding.model.joint import JointModel
from grounding.model.stored import current_name, earlier_place
from grounding_datasets.common.errors import GroundingError, reason
from grounding_datasets.common.files import atomic, digest
from grounding_encoders.tuning import is_change

CHECKPOINT_FORMAT = 3


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    tokens_digest: str = ""  # of every token consumed so far, in order
    lm_digest: str = ""  # of those that the text tower read, if `train.read_every` makes them fewer
    seconds: float = 0.0
    step_flops: float = 0.0  # counted on one step; format 1 lacks it
    sentences_digest: str = ""  # of the say stage's sentences

    def count(self, step: Step) -> None:
        self.step, self.tokens = self.step + 1, self.tokens + step.tokens
        if step.digest:
            self.tokens_digest = digest(self.tokens_digest, step.digest)
        if step.lm_digest:
            self.lm_digest = digest(self.lm_digest, step.lm_digest)
        if step.sentences:
            self.sentences_digest = digest(self.sentences_digest, step.sentences)


def weights_of(model: JointModel) -> dict[str, Tensor]:
    """All that training can change: tied weights once each, and buffers such as BatchNorm's."""
    weights = dict(model.named_parameters()) | dict(model.named_buffers())
    fixed = {name for name in weights if model.text_is_frozen and name.startswith("text.") and not is_change(name)}
    return {name: tensor for name, tensor in weights.items() if name not in fixed}


def collected(tensors: dict[str, Tensor], ranks: Distributed) -> dict[str, Tensor]:
    """Gather tensors, unsharded, into the main rank's CPU memory. Every rank must call it."""
    gathered = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in gathered if ranks.is_main}


@contextmanager
def saving(path: Path) -> Iterator[Path]:
    try:
        with atomic(path) as scratch:
            yield scratch
    except (OSError, SafetensorError) as error:
        raise GroundingError(
            f"Cannot write {path}: {reason(error)}. Any earlier checkpoint is whole; free some space and run again."
        ) from error


def save_checkpoint(
    path: Path, model: JointModel, optimizer: torch.optim.Optimizer, progress: Progress, ranks: Distributed
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in weights_of(model).items()}
    for name, parameter in model.named_parameters():
        state = optimizer.state.get(parameter, {})
        tensors |= {f"optimizer/{name}/{moment}": tensor for moment, tensor in sorted(state.items())}
    tensors = collected(tensors, ranks)
    if ranks.is_main:
        metadata = {"format": str(CHECKPOINT_FORMAT), "progress": json.dumps(asdict(progress))}
        # safetensors makes a temporary file of its own, which after a kill must be where it will be cleared away.
        with saving(path) as scratch, TemporaryDirectory(".partial", scratch.name, path.parent) as inner:
            save_file(tensors, Path(inner, path.name), metadata)
            Path(inner, path.name).replace(scratch)
    ranks.barrier()  # torchrun kills the main rank when another rank leaves.


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            if int(file.metadata()["format"]) > CHECKPOINT_FORMAT:
                raise GroundingError(f"A later release wrote {path}. Upgrade grounding.")
            yield file
    except SafetensorError as error:
        raise GroundingError(f"{path} is damaged ({reason(error)}). Delete it to train this run anew.") from error


@torch.no_grad()
def restore_weights(path: Path, model: JointModel) -> Progress:
    with _opened(path) as file:
        keys = {current_name(key.removeprefix("model/")): key for key in file.keys()}  # noqa: SIM118
        for name, tensor in weights_of(model).items():
            tensor.copy_(shaped_like(tensor, file.get_tensor(keys[name])))
        return Progress(**json.loads(file.metadata()["progress"]))


def restore_optimizer(path: Path, model: JointModel, optimizer: torch.optim.Optimizer) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
    numbers = {name: number for number, name in enumerate(chain(*groups))}
    parameters, state = dict(model.named_parameters()), defaultdict[int, dict[str, Tensor]](dict)
    with _opened(path) as file:
        numbered = [name for group in groups for name in sorted(group, key=earlier_place)]
        by_number = int(file.metadata()["format"]) < 3
        for key in file.keys():  # noqa: SIM118
            if key.startswith("optimizer/"):
                (_, name, moment), values = key.split("/"), file.get_tensor(key).clone()
                name = numbered[int(name)] if by_number else name
                state[numbers[name]][moment] = values if moment == "step" else shaped_like(parameters[name], values)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
