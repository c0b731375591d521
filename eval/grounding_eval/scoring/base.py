"""What the scorers of all families share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.progress import chunks
from grounding_encoders.text import CAUSAL, context_window, family_of
from grounding_encoders.tokenization import encode_plain
from grounding_eval.questions import Request, Score, Task, split_request
from grounding_eval.scoring.prefix_tree import Tokens

TOKENS_PER_PASS = {"cpu": 512, "mps": 2048, "cuda": 8192}
REQUESTS_AT_ONCE = 2000

Parts = tuple[str, str, str]  # before the choice, the choice, after it
Result = tuple[float, bool]  # a log-probability, and whether every token was the model's first choice


class BaseScorer(ABC):
    """With `plain`, each sequence goes through the model alone and whole: the oracle for the fast path."""

    def __init__(self, lm: Any, tokenizer: Any, plain: bool = False, tokens_per_pass: int | None = None) -> None:
        self.lm, self.tokenizer, self.plain = lm.eval(), tokenizer, plain
        self.window = context_window(lm)
        self.tokens_per_pass = 1 if plain else tokens_per_pass or TOKENS_PER_PASS[lm.device.type]

    def settings(self) -> dict[str, Any]:
        return {
            "family": family_of(self.lm.config),
            "window": self.window,
            "path": "plain" if self.plain else "batched",
            "dtype": str(self.lm.dtype).removeprefix("torch."),
        }

    def require_possible(self, tasks: Iterable[Task]) -> None:
        family = family_of(self.lm.config)
        for task in tasks:
            if task.kind == "perplexity" and family != CAUSAL:
                raise UsageError(f"{task.name} measures perplexity, which {family} models lack. Leave it out.")

    def word_vectors(self, words: Sequence[str]) -> np.ndarray:
        """The mean input embedding of each word's tokens, as it is spelled inside a sentence."""
        embeddings = self.lm.get_input_embeddings().weight.detach()
        spellings = encode_plain(self.tokenizer, [f" {word}" for word in words])
        return torch.stack([embeddings[tokens].mean(0) for tokens in spellings]).cpu().numpy()

    @torch.inference_mode()
    def score(self, requests: Sequence[Request]) -> list[Score]:
        separator = self.separator
        asked = [split_request(request, separator) for request in requests]
        distinct = list(dict.fromkeys(asked))
        scores = dict(zip(distinct, self._score(distinct), strict=True))
        for (_, choice, _), score in scores.items():
            if not np.isfinite(score.logprob):
                raise GroundingError(f"The model gives {score.logprob} for {choice[:40]!r}. Its weights are faulty.")
        return [scores[parts] for parts in asked]

    @property
    def separator(self) -> str | None:
        return None

    @abstractmethod
    def _score(self, requests: list[Parts]) -> Iterable[Score]: ...

    def _tokens(self, texts: list[str], special: bool = False) -> list[Tokens]:
        encoded = self.tokenizer(texts, add_special_tokens=special, return_attention_mask=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def _equal_lengths(self, sequences: Iterable[Tokens]) -> Iterator[list[Tokens]]:
        """Batches that need no padding, and so are exact for any architecture."""
        by_length = defaultdict(list)
        for sequence in sequences:
            by_length[len(sequence)].append(sequence)
        for length, alike in by_length.items():
            yield from chunks(alike, max(1, self.tokens_per_pass // length))


def require_tokens(tokens: Sequence[int], context: str, choice: str) -> None:
    if not tokens:
        raise GroundingError(f"The choice {choice!r} after {context[-40:]!r} has no tokens. Give it some text.")


def joined(results: list[Result], truncated: bool) -> Score:
    return Score(sum(logprob for logprob, _ in results), all(greedy for _, greedy in results), truncated)


def sum_logprobs(logits: Tensor, places: Tensor | Sequence[int], answers: Sequence[Tokens]) -> list[Result]:
    """`places` gives the row of `logits` for each token of each answer. Overwrites `logits`, to save their size."""
    targets = torch.tensor([token for answer in answers for token in answer], device=logits.device)
    rows = torch.as_tensor(places, device=logits.device)
    is_first_choice = (logits[rows, targets] == logits.amax(-1)[rows]).cpu().numpy()
    logprobs = torch.log_softmax(logits, -1, out=logits)[rows, targets].cpu().double().numpy()
    starts = np.cumsum([0, *map(len, answers[:-1])])
    sums, greedy = np.add.reduceat(logprobs, starts), np.logical_and.reduceat(is_first_choice, starts)
    return list(zip(sums.tolist(), greedy.tolist(), strict=True))
