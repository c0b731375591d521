"""What the scorers of all families share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.progress import chunks
from grounding_encoders.hub import quiet
from grounding_encoders.text import CAUSAL, MASKED, context_window, family_of
from grounding_encoders.tokenization import encode_plain
from grounding_eval.questions import BLANK, Request, Score, Task, split_request
from grounding_eval.scoring.prefix_tree import Tokens

TOKENS_PER_PASS = {"cpu": 512, "mps": 2048, "cuda": 8192}
REQUESTS_AT_ONCE = 2000
TOLERANCE = 1e-3  # nats between a fast path and the model's own forward pass

Parts = tuple[str, str, str]  # before the choice, the choice, after it
Result = tuple[float, bool]  # a log-probability, and whether every token was the model's first choice


class Settings(TypedDict):
    """How scores were made, as `scores.json` records it."""

    family: str
    window: int
    path: str
    dtype: str
    device: NotRequired[str]
    adds_start_token: NotRequired[bool]
    adds_period: NotRequired[bool]


class BaseScorer(ABC):
    """Scores choices. With `plain`, each sequence goes through the model alone and whole: the fast path's oracle."""

    def __init__(self, lm: Any, tokenizer: Any, plain: bool = False, tokens_per_pass: int | None = None) -> None:
        self.lm, self.tokenizer, self.plain = lm.eval(), tokenizer, plain
        self.window = context_window(lm)
        self.tokens_per_pass = 1 if plain else tokens_per_pass or TOKENS_PER_PASS[lm.device.type]
        self._unknown = tokenizer.unk_token_id

    def settings(self) -> Settings:
        return {
            "family": family_of(self.lm.config),
            "window": self.window,
            "path": "plain" if self.plain else "batched",
            "dtype": str(self.lm.dtype).removeprefix("torch."),
        }

    def agrees_with(self, oracle: "BaseScorer") -> bool:
        """Whether both give the same scores on a trial with shared contexts and choices of unequal length."""
        pieces = (self.tokenizer.decode([token], skip_special_tokens=True) for token in range(len(self.tokenizer)))
        a, b, c, d = islice(cycle(f" {piece.strip()}" for piece in pieces if piece.strip().isalpha()), 4)
        trial = [(a + b + c + d, a + b), (a + b + c + d, c + d), (b, d + a), (c, a)]
        expected = [score.logprob for score in oracle.score(trial)]
        try:
            return scores_agree([score.logprob for score in self.score(trial)], expected)
        except Exception:  # An architecture that does not suit the fast path can fail in any way.
            return False

    def require_possible(self, tasks: Iterable[Task]) -> None:
        family = family_of(self.lm.config)
        for task in tasks:
            if task.kind == "perplexity" and family != CAUSAL:
                raise UsageError(f"{task.name} measures perplexity, which {family} models lack. Leave it out.")
            new_tokens = task.harness.new_tokens if task.harness else 0
            if new_tokens and family == MASKED:
                raise UsageError(f"{task.name} needs a model that writes text, and a masked one cannot. Leave it out.")
            if new_tokens >= self.window and family == CAUSAL:
                raise UsageError(
                    f"{task.name} has the model write up to {new_tokens} tokens, and its window holds {self.window}. "
                    "Lower the task's max_gen_toks."
                )

    def expect(self, tasks: Sequence[Task]) -> None:
        """Hear of the tasks before their requests arrive, and refuse any that this model cannot do."""
        self.require_possible(tasks)

    def word_vectors(self, words: Sequence[str]) -> np.ndarray:
        """The mean input embedding of each word's tokens, as it is spelled inside a sentence."""
        embeddings = self.lm.get_input_embeddings().weight.detach()
        spellings = encode_plain(self.tokenizer, [f" {word}" for word in words])
        return torch.stack([embeddings[tokens].mean(0) for tokens in spellings]).cpu().numpy()

    @torch.inference_mode()
    def score(self, requests: Sequence[Request], blanks: bool = True) -> list[Score]:
        """Score each request. Without `blanks`, a [MASK] in a context is text like any other."""
        if blanks:
            spellings = {"<mask>", self.tokenizer.mask_token or BLANK} - {BLANK}
            requests = [(_with_our_blank(context, spellings), choice) for context, choice in requests]
        separator = self.separator
        asked = [split_request(request, separator, blanks) for request in requests]
        distinct = list(dict.fromkeys(asked))
        with quiet():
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

    def _require_readable(self, tokens: Sequence[int], context: str, choice: str) -> None:
        """Refuse a choice that is mostly unknown tokens: its score would be that of any other such text."""
        if not tokens:
            raise GroundingError(f"The choice {choice!r} after {context[-40:]!r} has no tokens. Give it some text.")
        if self._unknown in tokens and self.tokenizer.unk_token not in choice:
            known = self.tokenizer.decode([token for token in tokens if token != self._unknown])
            if 2 * len("".join(known.split())) < len("".join(choice.split())):
                raise GroundingError(
                    f"The model's tokenizer reads the choice {choice.strip()[:40]!r} after {context[-40:]!r} as its "
                    f"unknown token {self.tokenizer.unk_token}. Reword or drop the item, or use another model."
                )


def _with_our_blank(context: str, blanks: set[str]) -> str:
    """Read a model's own spelling of the blank, such as RoBERTa's <mask>, as [MASK]."""
    for blank in blanks:
        if blank in context and BLANK not in context:
            if context.count(blank) > 1:  # Worked examples fill in only our spelling.
                raise GroundingError(f"{context[-60:]!r} has {blank} more than once. Write the blank as {BLANK}.")
            return context.replace(blank, BLANK)
    return context


def scores_agree(found: Sequence[float], expected: Sequence[float]) -> bool:
    return np.allclose(found, expected, rtol=TOLERANCE / 100, atol=TOLERANCE)


def joined(results: list[Result], truncated: bool) -> Score:
    return Score(sum(logprob for logprob, _ in results), all(greedy for _, greedy in results), truncated)


def sum_logprobs(
    logits: Iterable[Tensor], places: Sequence[int] | np.ndarray, answers: Sequence[Tokens]
) -> list[Result]:
    """Each answer's log-probability. `places` gives a row for each of their tokens, counted through all the chunks.

    Overwrites the chunks of `logits`, to save their size.
    """
    all_rows, all_targets = np.asarray(places), np.array([token for answer in answers for token in answer])
    logprobs, is_first_choice, first = np.empty(len(all_rows)), np.empty(len(all_rows), bool), 0
    for chunk in logits:
        inside = (all_rows >= first) & (all_rows < first + len(chunk))
        rows, targets = torch.as_tensor(np.stack([all_rows[inside] - first, all_targets[inside]]), device=chunk.device)
        is_first_choice[inside] = (chunk[rows, targets] == chunk.amax(-1)[rows]).cpu().numpy()
        logprobs[inside] = torch.log_softmax(chunk, -1, out=chunk)[rows, targets].cpu().numpy()
        first += len(chunk)
    starts = np.cumsum([0, *map(len, answers[:-1])])
    sums, greedy = np.add.reduceat(logprobs, starts), np.logical_and.reduceat(is_first_choice, starts)
    return list(zip(sums.tolist(), greedy.tolist(), strict=True))
