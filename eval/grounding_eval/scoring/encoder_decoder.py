"""Scores under a model such as T5. The encoder reads the context once, and the decoder is scored on each choice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.progress import bar, chunks
from grounding_eval.questions import Score
from grounding_eval.scoring.base import REQUESTS_AT_ONCE, BaseScorer, Parts, Result, sum_logprobs
from grounding_eval.scoring.prefix_tree import Tokens

Pair = tuple[Tokens, Tokens]  # context, choice


class EncoderDecoderScorer(BaseScorer):
    @cached_property
    def _decoder_start(self) -> Tokens:
        """The tokens that open the decoder's text in generation.

        Passing `labels` instead would make mBART start from their last token, and so read the answer.
        """
        generation = self.lm.generation_config
        starts = generation.decoder_start_token_id, getattr(self.lm.config, "decoder_start_token_id", None)
        start = next((token for token in (*starts, generation.bos_token_id) if token is not None), None)
        if start is None:
            raise GroundingError(
                "The model does not say how its decoder starts. Set decoder_start_token_id in its config."
            )
        return (start,) if generation.forced_bos_token_id is None else (start, generation.forced_bos_token_id)

    def _score(self, requests: list[Parts]) -> Iterator[Score]:
        results: dict[Pair, Result] = {}  # across chunks, so that equal tokens tie exactly
        with bar("Scoring", total=len(requests), unit=" choices") as progress:
            for chunk in chunks(requests, REQUESTS_AT_ONCE):
                contexts = self._tokens([before for before, _, _ in chunk], special=True)
                choices = self._tokens([choice + after for _, choice, after in chunk])
                for (before, choice, _), tokens in zip(chunk, choices, strict=True):
                    self._require_readable(tokens, before, choice)
                pairs = [(context[-self.window :], choice) for context, choice in zip(contexts, choices, strict=True)]
                new = {pair for pair in pairs if pair not in results}
                results |= {pair: self._alone(*pair) for pair in new} if self.plain else self._together(new)
                for pair, context in zip(pairs, contexts, strict=True):
                    yield Score(*results[pair], len(context) > self.window)
                progress.update(len(chunk))

    def _alone(self, context: Tokens, choice: Tokens) -> Result:
        return self._decode([choice], input_ids=self._padded([context]))[0]

    def _decode(self, choices: Sequence[Tokens], **context: Tensor | BaseModelOutput) -> list[Result]:
        """Score choices of one length."""
        inputs = self._padded([self._decoder_start + choice[:-1] for choice in choices])
        logits = self.lm(**context, decoder_input_ids=inputs, use_cache=False).logits
        logits = logits[:, -len(choices[0]) :].flatten(0, 1)
        return sum_logprobs([logits], range(len(logits)), choices)

    def _together(self, pairs: set[Pair]) -> dict[Pair, Result]:
        encoded: dict[Tokens, Tensor] = {}
        for batch in self._equal_lengths(sorted({context for context, _ in pairs})):
            encoded.update(zip(batch, self.lm.get_encoder()(input_ids=self._padded(batch))[0], strict=True))
        by_length = defaultdict(list)
        for context, choice in sorted(pairs, key=lambda pair: (len(pair[0]), pair)):
            by_length[len(choice)].append((context, choice))
        results: dict[Pair, Result] = {}
        for length, alike in by_length.items():
            # A context's token costs the decoder about an eighth of what a choice's does.
            for group in chunks(alike, max(1, self.tokens_per_pass // (length + len(alike[-1][0]) // 8))):
                contexts, choices = zip(*group, strict=True)
                states = BaseModelOutput(pad_sequence([encoded[context] for context in contexts], batch_first=True))
                mask = self._padded([(1,) * len(context) for context in contexts])
                scored = self._decode(choices, encoder_outputs=states, attention_mask=mask)
                results.update(zip(group, scored, strict=True))
        return results

    def _padded(self, sequences: Sequence[Tokens]) -> Tensor:
        return pad_sequence([torch.tensor(each) for each in sequences], batch_first=True).to(self.lm.device)
