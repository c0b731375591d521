"""Two more ways to answer from text alone. They use more than the exported LM, so they decide no verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grounding.model.batch import Packing, TextBatch, image_index
from grounding.model.joint import JointModel
from grounding.model.targets import NextToken
from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.progress import bar, chunks
from grounding_encoders.text import context_window
from grounding_encoders.tokenization import encode_captions
from grounding_eval.grading import grade
from grounding_eval.questions import Request, Score, Task, split_request

_AT_ONCE = 128


@dataclass
class Readout:
    """A scorer. Texts are read as captions were: between a start and an end token."""

    name: str
    model: JointModel
    tokenizer: Any

    @torch.inference_mode()
    def score(self, requests: Sequence[Request]) -> list[Score]:
        scores = getattr(self, f"_{self.name}")
        requests = [(before, choice + after) for before, choice, after in map(split_request, requests)]
        values = [value for part in bar(self.name, list(chunks(requests, _AT_ONCE))) for value in scores(part).tolist()]
        return [Score(value, False, False) for value in values]

    def _similarity(self, requests: list[Request]) -> Tensor:
        """How near the sentence with the choice is to the sentence without."""
        neutral = self._of_each_context(requests, self.model.text_features)
        return (neutral * self.model.text_features(*self._read(["".join(request) for request in requests]))).sum(1)

    def _imagination(self, requests: list[Request]) -> Tensor:
        """The choice's log-probability, while the head looks at what the model imagines from the context."""
        text, states = self._read(["".join(request) for request in requests])
        lengths, to_device = text.lengths.cpu(), partial(torch.as_tensor, device=states.device)
        imagined = self._of_each_context(requests, self.model.imagine)
        sighted = self.model.caption_states(
            text.predictors(states), imagined, image_index((lengths - 1).tolist(), to_device)
        )
        owners = text.owners[text.predicting]
        places = text.predicting + 1 - (text.lengths.cumsum(0) - text.lengths)[owners]
        first = to_device([len(tokens) - 1 for tokens in self._tokens([context for context, _ in requests])])
        chosen = (places >= first[owners]) & (places < text.lengths[owners] - 1)
        logprobs = self.model.output_layer.logits(sighted[chosen]).log_softmax(1).gather(1, text.targets[chosen, None])
        return logprobs.new_zeros(len(requests)).index_add(0, owners[chosen], logprobs[:, 0])

    def _of_each_context(self, requests: list[Request], compute: Any) -> Tensor:
        rows = {context: row for row, context in enumerate(dict.fromkeys(context for context, _ in requests))}
        return compute(*self._read(list(rows)))[[rows[context] for context, _ in requests]]

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        return encode_captions(self.tokenizer, texts, context_window(self.model.text))

    def _read(self, texts: list[str]) -> tuple[TextBatch, Tensor]:
        to_device = partial(torch.as_tensor, device=self.model.text.device)
        text = TextBatch.of(NextToken().on(self._tokens(texts)), Packing.of(self.model.text), to_device)
        return text, self.model.encode_text(text)


def read_out(task: Task, names: Sequence[str], model: JointModel, tokenizer: Any) -> dict[str, float]:
    """The accuracy under each readout, for a probe that has no worked examples."""
    if not task.questions[0].objects or task.shots:
        return {}
    if "imagination" in names and not Packing.of(model.text).causal:
        raise UsageError("The imagination readout needs a causal text tower. Leave it out.")
    bare = replace(task, questions=[replace(question, neutral=()) for question in task.questions])
    measured = {}
    for name in names:
        summary = grade(bare, Readout(name, model, tokenizer))[1]
        measured[f"acc_{name}"] = summary["acc"]
        if "unstated" in summary.get("groups", {}):
            measured[f"acc_{name}_unstated"] = summary["groups"]["unstated"]
    return measured
