"""LM targets: what a tower is asked to predict. Training knows no other difference between causal and masked LMs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grounding_encoders.text import MASKED, family_of
from grounding_encoders.tokenization import end_token, mask_token, start_token

Tokens = Sequence[int]


class Example(NamedTuple):
    inputs: Tokens
    places: Sequence[int]  # of the states that predict
    targets: Tokens


def without_targets(tokens: Tokens) -> Example:
    """A text that is only read."""
    return Example(tokens, (), ())


def target_count(examples: Sequence[Example]) -> int:
    return sum(len(example.targets) for example in examples)


class NextToken:
    def on(self, texts: Sequence[Tokens], seed: int = 0) -> list[Example]:
        return [self.on_the_end(text, 1) for text in texts]

    def on_the_end(self, text: Tokens, first: int) -> Example:
        """Only the tokens from `first` on are asked for."""
        return Example(text, range(first - 1, len(text) - 1), text[first:])

    def passage(self, tokens: list[int]) -> list[int]:
        return tokens


@dataclass(frozen=True)
class MaskedTokens:
    """Masked-LM targets. Each is replaced by the mask, and all losses share that one pass, so none can see it."""

    start: int
    mask: int
    end: int
    share: float

    def on(self, texts: Sequence[Tokens], seed: int = 0) -> list[Example]:
        """At least one token of each text, and never its start or end."""
        rng, examples = np.random.default_rng(seed), []
        for text in texts:
            draws = rng.random(max(0, len(text) - 2))
            hidden = (draws < self.share) | (draws == draws.min(initial=1))
            examples.append(self._hiding(text, (np.flatnonzero(hidden) + 1).tolist()))
        return examples

    def on_the_end(self, text: Tokens, first: int) -> Example:
        return self._hiding(text, range(first, len(text) - 1))

    def passage(self, tokens: list[int]) -> list[int]:
        return [self.start, *tokens[:-2], self.end]

    def _hiding(self, text: Tokens, places: Sequence[int]) -> Example:
        inputs = list(text)
        for place in places:
            inputs[place] = self.mask
        return Example(inputs, places, [text[place] for place in places])


def targets_for(lm: Any, tokenizer: Any, mask_share: float = 0.15) -> NextToken | MaskedTokens:
    if family_of(lm.config) != MASKED:
        return NextToken()
    return MaskedTokens(start_token(tokenizer), mask_token(tokenizer), end_token(tokenizer), mask_share)
