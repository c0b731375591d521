"""Scores under a masked LM: the pseudo-log-likelihood of the choice, which for one token is filling the mask.

Each token of the choice is hidden in turn, with the rest of its word, which would otherwise give it away (Kauf and
Ivanova 2023).
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from grounding_datasets.common.progress import bar, chunks
from grounding_encoders.text import read_and_predict
from grounding_encoders.tokenization import end_token, mask_token, start_token
from grounding_eval.questions import Score
from grounding_eval.scoring.base import (
    REQUESTS_AT_ONCE,
    BaseScorer,
    Parts,
    Result,
    Settings,
    joined,
    sum_logprobs,
)
from grounding_eval.scoring.prefix_tree import Tokens


class Blank(NamedTuple):
    inputs: Tokens
    place: int
    target: int


class MaskedScorer(BaseScorer):
    @property
    def separator(self) -> str | None:
        return self.tokenizer.sep_token

    @cached_property
    def _period(self) -> str:
        """What ends a text. BERT has read whole sentences, and with no period its Memory Colors score falls by half.

        A tower whose tokenizer was trained on a study's captions, and so has no separator, may know no periods.
        """
        return "." if self.separator else ""

    def settings(self) -> Settings:
        settings = super().settings()
        settings["adds_period"] = bool(self._period)
        return settings

    @cached_property
    def _special(self) -> tuple[int, int, int]:
        return start_token(self.tokenizer), mask_token(self.tokenizer), end_token(self.tokenizer)

    def _score(self, requests: list[Parts]) -> Iterator[Score]:
        first_scores: dict[tuple[Tokens, Tokens], Score] = {}  # so that equal tokens tie exactly, in whichever batch
        with bar("Scoring", total=len(requests), unit=" choices") as progress:
            for chunk in chunks(requests, REQUESTS_AT_ONCE // 4):
                texts = [text + self._period if text[-1:].isalnum() else text for text in map("".join, chunk)]
                encodings = self.tokenizer(texts, add_special_tokens=False).encodings
                places = [self._places(parts, encoding) for parts, encoding in zip(chunk, encodings, strict=True)]
                blanks = [list(self._blanks(*each)) for each in zip(places, encodings, strict=True)]
                results = self._fill({blank for of_choice in blanks for blank in of_choice})
                for of_choice, encoding, hidden in zip(blanks, encodings, places, strict=True):
                    score = joined([results[blank] for blank in of_choice], len(encoding.ids) + 2 > self.window)
                    yield first_scores.setdefault((tuple(encoding.ids), hidden), score)
                progress.update(len(chunk))

    def _places(self, parts: Parts, encoding: Any) -> Tokens:
        """Where the choice's tokens are."""
        (before, choice, _), tokens, spans = parts, encoding.ids, enumerate(encoding.offsets)
        places = tuple(place for place, (first, last) in spans if last > len(before) and first < len(before + choice))
        self._require_readable([tokens[place] for place in places], before, choice)
        return places

    def _blanks(self, places: Tokens, encoding: Any) -> Iterator[Blank]:
        tokens, words = encoding.ids, encoding.word_ids
        (start, mask, end), room = self._special, self.window - 2
        for place in places:
            hidden = list(tokens)
            for later in places:
                if later >= place and words[later] == words[place]:
                    hidden[later] = mask
            first = max(0, min(len(tokens) - room, place - room // 2))  # Cut on the left where that is enough.
            yield Blank((start, *hidden[first : first + room], end), place - first + 1, tokens[place])

    def _fill(self, blanks: set[Blank]) -> dict[Blank, Result]:
        """Score each blank. Choices of one token share their pass."""
        by_inputs = defaultdict(list)
        for blank in sorted(blanks):
            by_inputs[blank.inputs].append(blank)
        results: dict[Blank, Result] = {}
        for batch in self._equal_lengths(by_inputs):
            input_ids = torch.tensor(batch, device=self.lm.device)
            asked = [blank for inputs in batch for blank in by_inputs[inputs]]
            spots = input_ids.new_tensor(
                [(row, b.place) for row, inputs in enumerate(batch) for b in by_inputs[inputs]]
            )
            needed, places = spots.unique(dim=0, return_inverse=True)
            where = needed[:, 0], needed[:, 1]
            if self.plain:
                logits = self.lm(input_ids=input_ids).logits[where]
            else:
                _, logits = read_and_predict(self.lm, where, input_ids=input_ids)
            targets = [(blank.target,) for blank in asked]
            results.update(zip(asked, sum_logprobs([logits], places.tolist(), targets), strict=True))
        return results
