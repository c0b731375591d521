"""The similarity and imagination readouts. They use more than the exported LM, so they decide no verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from grounding.model.batch import Collator, TextBatch
from grounding.model.stored import load_model, load_objective_weights
from grounding.model.targets import NextToken
from grounding.objectives.base import Setup
from grounding.objectives.imagine import Imagine
from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.progress import bar, chunks
from grounding_encoders.text import context_window
from grounding_eval.grading import grade
from grounding_eval.questions import Request, Score, Task, split_request

_AT_ONCE = 128


@dataclass
class _Scorer:
    name: str
    scores: Callable[[list[Request]], Tensor]

    @torch.inference_mode()
    def score(self, requests: Sequence[Request]) -> list[Score]:
        requests = [(before, choice + after) for before, choice, after in map(split_request, requests)]
        batches = bar(self.name, list(chunks(requests, _AT_ONCE)))
        return [Score(value, False, False) for batch in batches for value in self.scores(batch).tolist()]


class JointReadouts:
    """Answers probes with a run's joint model. Texts are read as captions were: between a start and an end token."""

    def __init__(self, run: Path, device: torch.device) -> None:
        model, tokenizer, config = load_model(run)
        self.model, self.imagine = model.to(device), None
        self.collator = Collator(model.text, tokenizer, context_window(model.text))
        if model.vision is not None and "imagine" in config.loss_weights(config.arm):
            self.imagine = Imagine(Setup(config, model, tokenizer, model.vision.width)).to(device)
            self.imagine.load_state_dict(load_objective_weights(run, "imagine"))

    def accuracies(self, task: Task, names: Sequence[str]) -> dict[str, float]:
        """The accuracy under each readout, for a zero-shot probe that has no worked examples."""
        if not task.questions[0].objects or task.shots:
            return {}
        if "imagination" in names and not self.collator.packing.causal:
            raise UsageError("The imagination readout needs a causal text tower. Leave it out.")
        bare = replace(task, questions=[replace(question, neutral=()) for question in task.questions])
        readouts, measured = {"similarity": self._similarity, "imagination": self._imagination}, {}
        for name in names:
            summary = grade(bare, _Scorer(name, readouts[name]))[1]
            measured[f"acc_{name}"] = summary["acc"]
            if "unstated" in summary.get("groups", {}):
                measured[f"acc_{name}_unstated"] = summary["groups"]["unstated"]
        return measured

    def _similarity(self, requests: list[Request]) -> Tensor:
        """How near the sentence with the choice is to the sentence without."""
        neutral = self._of_each_context(requests, self.model.text_features)
        return (neutral * self.model.text_features(*self._encode(["".join(request) for request in requests]))).sum(1)

    def _imagination(self, requests: list[Request]) -> Tensor:
        """The choice's log-probability, while the head attends to image features predicted from the context."""
        model, imagine = self.model, self.imagine
        assert imagine is not None
        text, states = self._encode(["".join(request) for request in requests])
        imagined = self._of_each_context(requests, lambda *context: imagine(model, *context))
        index = self.collator.image_index((text.lengths - 1).tolist())
        states = model.caption_states(text.predictors(states), imagined, index)
        owners = text.owners[text.predicting]
        places = text.predicting + 1 - (text.lengths.cumsum(0) - text.lengths)[owners]
        contexts = self.collator.tokenize([context for context, _ in requests])
        first = owners.new_tensor([len(tokens) - 1 for tokens in contexts])
        chosen = (places >= first[owners]) & (places < text.lengths[owners] - 1)
        logprobs = -model.output_layer.token_losses(states[chosen], text.targets[chosen])
        return logprobs.new_zeros(len(requests)).index_add(0, owners[chosen], logprobs)

    def _of_each_context(self, requests: list[Request], compute: Callable[[TextBatch, Tensor], Tensor]) -> Tensor:
        rows = {context: row for row, context in enumerate(dict.fromkeys(context for context, _ in requests))}
        return compute(*self._encode(list(rows)))[[rows[context] for context, _ in requests]]

    def _encode(self, texts: list[str]) -> tuple[TextBatch, Tensor]:
        text = self.collator.batch(NextToken().on(self.collator.tokenize(texts)))
        return text, self.model.encode_text(text)
