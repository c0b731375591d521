"""Tunes LoRA adapters to choose the right answer, on a copy of the model that shares its frozen weights."""

import math
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import digest
from grounding_datasets.common.progress import bar, chunks
from grounding_datasets.sampling import stream_seed
from grounding_encoders.hardware import fuse_frozen_layers, remove_fused_kernels, tune_for_inference
from grounding_encoders.tuning import add_adapters, frozen_twin
from grounding_eval.questions import Question
from grounding_eval.readouts.choices import ChoiceReader

RANK, LEARNING_RATE = 8, 7e-4
STEPS, BATCH_SIZE, WARMUP_STEPS = 140, 32, 10
NEIGHBORS = 4  # Questions that begin alike stay together in runs of this many, so that their beginning is read once.
# A training split with longer answers gets one pass, at a rate that is usual for LoRA.
TEXT_LEARNING_RATE = 3e-4


def require_tunable(lm: Any, task_name: str) -> None:
    starts = not lm.config.is_encoder_decoder or getattr(lm.config, "decoder_start_token_id", None) is not None
    if lm.get_output_embeddings() is None or not starts:
        raise UsageError(f"{task_name} needs answers in words, which {type(lm).__name__} cannot give. Use :probe.")


class Tuner:
    def __init__(self, scorer: Any, seed: int) -> None:
        self._scorer, self._seed = scorer, seed
        self._tuned: dict[str, Any] = {}  # by the digest of the training questions

    def answer(self, train: list[Question], reported: list[Question]) -> list[np.ndarray]:
        key = digest([question.digest for question in train])
        if key not in self._tuned:
            self._tuned[key] = tune(self._scorer, train, self._seed)
        lm = self._tuned[key]
        if not self._scorer.plain:
            tune_for_inference(lm)
        reader = ChoiceReader(lm, self._scorer)
        order = sorted(range(len(reported)), key=lambda number: reported[number].requests)
        scores = []
        with torch.inference_mode():
            for part in bar("Answering", reader.parts([reported[number] for number in order], passes=4)):
                scores += [choices.double().cpu().numpy() for choices in reader.scores(part)]
        remove_fused_kernels(lm)  # They hold a second copy of the weights.
        if not all(np.isfinite(choices).all() for choices in scores):
            raise GroundingError("The tuned model's scores are not finite. Its weights are faulty.")
        return [scores[place] for place in np.argsort(order)]


def tune(scorer: Any, train: list[Question], seed: int) -> Any:
    """A copy of the scorer's model, with adapters that have learned from `train`."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stream_seed(seed, "adapters"))
        lm = frozen_twin(scorer.lm).eval()
        add_adapters(lm, RANK)
        if not scorer.plain:
            fuse_frozen_layers(lm.base_model)
        reader = ChoiceReader(lm, scorer)
        steps, rate = _schedule(train)
        parameters = [parameter for parameter in lm.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, rate, weight_decay=0, fused=True)
        batches = list(islice(_batches(train, random.Random(stream_seed(seed, "tuning"))), steps))
        for step, batch in enumerate(bar("Tuning", batches)):
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / WARMUP_STEPS, 1 - step / steps)
            for part in reader.parts(batch):
                pairs = zip(reader.scores(part), part, strict=True)
                losses = [-choices.log_softmax(0)[question.label] for choices, question in pairs]
                (torch.stack(losses).sum() / len(batch)).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return lm


def _schedule(train: list[Question]) -> tuple[int, float]:
    """The number of steps, and the highest learning rate."""
    if not train[0].objects:
        return max(STEPS, math.ceil(len(train) / BATCH_SIZE)), TEXT_LEARNING_RATE
    # Properties share what they teach about the form of an answer, so several need fewer steps each.
    properties = len({question.choices for question in train})
    return round(STEPS * math.sqrt(min(properties, 25))), LEARNING_RATE


def _batches(train: list[Question], rng: random.Random) -> Iterator[list[Question]]:
    while True:
        # Sorting by the first words alone leaves chance to decide which of the questions that share them meet.
        shuffled = rng.sample(train, len(train))
        runs = list(chunks(sorted(shuffled, key=_opening), NEIGHBORS))
        rng.shuffle(runs)
        yield from chunks([question for run in runs for question in run], BATCH_SIZE)


def _opening(question: Question) -> str:
    """The text up to the end of the first object that a comparison names. Other questions share too little."""
    context = question.requests[0][0]
    ends = [context.find(f" {name}") + len(name) + 2 for name in question.objects]
    return context[: min(ends)] if len(ends) == 2 else ""
