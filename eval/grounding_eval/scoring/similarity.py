"""Scores under a text encoder: how near a choice's embedding is to its context's.

Some choices are near every context. So a question about an object loses what the same words score about the mean noun.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.progress import bar, chunks
from grounding_datasets.nouns import plural
from grounding_encoders.text_encoders import TextEncoder
from grounding_eval.questions import Request, Score, Task, split_request
from grounding_eval.scoring.base import BaseScorer, Parts, Settings
from grounding_eval.scoring.prefix_tree import Tokens

# Broad kinds of thing, and the same for every task, so that no item's score depends on the others.
NOUNS = "animal bird fish plant flower fruit vegetable food drink tool machine vehicle building toy garment container"
TEXTS_AT_ONCE = 256

Frame = tuple[str, ...]  # a context, cut where it names its objects


class SimilarityScorer(BaseScorer):
    """A `logprob` is a scaled cosine: a logit among the choices. Call `expect` first, so that objects are known."""

    def __init__(self, encoder: TextEncoder) -> None:
        super().__init__(encoder.lm, encoder.tokenizer)
        self.window, self._encoder = encoder.window, encoder
        self._frames: dict[str, Frame] = {}

    def settings(self) -> Settings:
        return super().settings() | {"family": "text encoder", "path": "similarity"}

    def require_possible(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.kind in ("perplexity", "greedy", "generation") or task.readout == "tuned":
                raise UsageError(
                    f"{task.name} needs a model that predicts words, and this one embeds texts. Leave it out."
                )
            if task.shots:
                raise UsageError("A model that embeds texts cannot learn from worked examples. Leave out the shots.")

    def expect(self, tasks: Sequence[Task]) -> None:
        super().expect(tasks)
        for question in (question for task in tasks for question in task.questions if question.objects):
            names = ["thing"] if question.neutral else sorted(question.objects, key=len, reverse=True)
            forms = "|".join(re.escape(form) for name in names for form in (plural(name), name))
            for request, neutral in zip(question.requests, question.neutral or question.requests, strict=True):
                frame = tuple(re.split(rf"\b(?:{forms})\b", _context(neutral), flags=re.IGNORECASE))
                if question.neutral or len(frame) > 1:
                    self._frames[_context(request)] = self._frames[_context(neutral)] = frame

    def word_vectors(self, words: Sequence[str]) -> np.ndarray:
        vectors = self._embed(words)
        return np.stack([vectors[word] for word in words])

    def _score(self, requests: list[Parts]) -> Iterator[Score]:
        contexts = [(before + after).strip() for before, _, after in requests]
        choices = [choice.strip() for _, choice, _ in requests]
        for context, choice, tokens in zip(contexts, choices, self._spellings(choices), strict=True):
            self._require_readable(tokens, context, choice)
        frames = dict.fromkeys(self._frames[context] for context in contexts if context in self._frames)
        filled = {frame: [noun.join(frame) for noun in NOUNS.split()] for frame in frames}
        vectors = self._embed([*contexts, *choices, *(text for texts in filled.values() for text in texts)])
        means = {frame: np.mean([vectors[text] for text in texts], axis=0) for frame, texts in filled.items()}
        for context, choice, tokens in zip(contexts, choices, self._tokens(contexts, special=True), strict=True):
            query = vectors[context] - means[self._frames[context]] if context in self._frames else vectors[context]
            yield Score(self._encoder.logit_scale * float(query @ vectors[choice]), False, len(tokens) > self.window)

    def _spellings(self, texts: list[str]) -> list[Tokens]:
        return self._tokens([text.lower() for text in texts] if self._encoder.lowercases else texts)

    @torch.inference_mode()
    def _embed(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Unit vectors. Texts with equal tokens are embedded once, so that they tie exactly."""
        distinct = list(dict.fromkeys(texts))
        spellings = dict(zip(distinct, self._spellings(distinct), strict=True))
        text_of = {tokens: text for text, tokens in spellings.items()}
        vectors: dict[Tokens, np.ndarray] = {}
        for part in bar("Embedding texts", list(chunks(sorted(text_of, key=len), TEXTS_AT_ONCE))):
            embedded = self._encoder.embed([text_of[tokens] for tokens in part])
            vectors.update(zip(part, torch.nn.functional.normalize(embedded.double()).numpy(), strict=True))
        return {text: vectors[tokens] for text, tokens in spellings.items()}


def _context(request: Request) -> str:
    before, _, after = split_request(request)
    return (before + after).strip()
