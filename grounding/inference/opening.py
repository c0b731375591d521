"""Opens any model for scoring: a run, a public model or one in memory. torch is imported only when weights load."""

import copy
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from grounding.run_folder import MODEL, is_ours, read_run_config, read_trained
from grounding_datasets.common.errors import UsageError, reason
from grounding_datasets.common.files import StrPath
from grounding_eval.questions import Task

if TYPE_CHECKING:
    from grounding.inference.readouts import JointReadouts
    from grounding_eval.scoring.base import BaseScorer, Settings

ModelInMemory = tuple[Any, Any]  # a transformers or PEFT language model, and its tokenizer


class Identity(TypedDict):
    """Which model was scored and how: the head of `scores.json`."""

    model: str
    seed: int | None  # of a trained run
    weights: str  # their digest
    parameters: int
    scoring: "Settings"


class OpenModel:
    """A run folder, a model folder, a hub id or `(model, tokenizer)`. The weights load on first use."""

    def __init__(self, model: StrPath | ModelInMemory, device: str = "auto", plain: bool = False) -> None:
        self._device, self._plain = device, plain
        self._in_memory: ModelInMemory | None = None
        self.config = None
        if isinstance(model, str | os.PathLike):
            self.name, folder = os.fspath(model), Path(os.path.abspath(model))
            if folder.name == MODEL and is_ours(folder.parent):
                self.name = os.path.normpath(Path(model) / "..")
            if is_ours(Path(self.name)):
                read_trained(Path(self.name))
                self.config = read_run_config(Path(self.name))
        elif isinstance(model, tuple | list) and len(model) == 2:
            self._in_memory = model
            self.name = f"{getattr(model[0], 'name_or_path', '') or type(model[0]).__name__} (in memory)"
        else:
            raise UsageError("Give a model as a folder, a hub id, or a pair (model, tokenizer).")

    @cached_property
    def _loaded(self) -> tuple["BaseScorer", str, str]:
        """The scorer, the digest of the weights, and the device's name."""
        from grounding_encoders.hardware import choose_device, device_name, tune_for_inference
        from grounding_encoders.hub import weights_digest
        from grounding_encoders.text_encoders import load_text_encoder
        from grounding_eval.scoring import scorer_for
        from grounding_eval.scoring.similarity import SimilarityScorer

        device = choose_device(self._device)
        encoder = None if self.config or self._in_memory else load_text_encoder(self.name)
        lm, tokenizer = (encoder.lm, encoder.tokenizer) if encoder else self._language_model()
        if self._in_memory and self._device == "auto" and lm.device.type != "cpu":
            device = lm.device
        weights = weights_digest(lm)
        lm.to(device)
        if not self._plain:
            tune_for_inference(lm)
        scorer = SimilarityScorer(encoder) if encoder else scorer_for(lm, tokenizer, self._plain)
        return scorer, weights, device_name(device)

    def _language_model(self) -> tuple[Any, Any]:
        from grounding.model.stored import load_run_lm
        from grounding_encoders.text import load_language_model
        from grounding_encoders.tokenization import load_tokenizer

        if self._in_memory:
            return _private_copy(*self._in_memory, self.name)
        if self.config:
            return load_run_lm(Path(self.name)), load_tokenizer(str(Path(self.name) / MODEL))
        return load_language_model(self.name), load_tokenizer(self.name)

    @property
    def scorer(self) -> "BaseScorer":
        return self._loaded[0]

    def read_out(self, task: Task, wanted: Sequence[str]) -> dict[str, float]:
        """The accuracy under those of the wanted readouts that this model has."""
        names = self.config.readouts(wanted) if self.config and not task.readout else []
        return self._joint.accuracies(task, names) if names else {}

    @cached_property
    def _joint(self) -> "JointReadouts":
        from grounding.inference.readouts import JointReadouts
        from grounding_encoders.hardware import choose_device

        return JointReadouts(Path(self.name), choose_device(self._device))

    def describe(self) -> Identity:
        scorer, weights, device = self._loaded
        scoring, name = scorer.settings(), Path(self.name)
        scoring["device"] = device
        return {
            "model": str("~" / name.relative_to(Path.home())) if name.is_relative_to(Path.home()) else self.name,
            "seed": self.config.seed if self.config and self.config.arm.trained else None,
            "weights": weights,
            "parameters": sum(parameter.numel() for parameter in scorer.lm.parameters()),
            "scoring": scoring,
        }


def _private_copy(model: Any, tokenizer: Any, name: str) -> tuple[Any, Any]:
    """Copies that scoring is free to change: in fp32, unwrapped, and with any PEFT adapter merged."""
    import peft
    import torch
    import transformers
    from torch._dynamo import OptimizedModule

    from grounding_encoders.hub import quiet
    from grounding_encoders.peft_folders import merged
    from grounding_encoders.text import prepared

    wrappers = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel, OptimizedModule
    while isinstance(model, wrappers):
        model = next(model.children())
    is_model = isinstance(model, transformers.PreTrainedModel | peft.PeftModel)
    if not is_model or not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError("Give (model, tokenizer), both of transformers. Of a joint model, give its `.text`.")
    if model.get_output_embeddings() is None:
        raise UsageError(f"{type(model).__name__} has no output layer. Give the language model, with its head.")
    with quiet():
        try:
            lm = copy.deepcopy(model).float()
        except (RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot copy {name} in fp32: {reason(error)}. Save it, and give the folder.") from error
        lm = merged(lm, name) if isinstance(lm, peft.PeftModel) else lm
        return prepared(lm, name), copy.deepcopy(tokenizer)


@contextmanager
def isolated_from_caller() -> Iterator[None]:
    """Set aside the caller's autocast and `no_grad`, and give back the random state of Python, NumPy and torch."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False), ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
