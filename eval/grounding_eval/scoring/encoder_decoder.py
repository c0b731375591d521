"""Scores under a model such as T5. The encoder reads the context once, and the decoder is scored on each choice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from grounding_datasets.common.progress import bar, chunks
from grounding_eval.questions import Score
from grounding_eval.scoring.base import REQUESTS_AT_ONCE, BaseScorer, Parts, Result, require_tokens, sum_logprobs
from grounding_eval.scoring.prefix_tree import Tokens

Pair = tuple[Tokens, Tokens]  # context, choice


class EncoderDecoderScorer(BaseScorer):
    def _score(self, requests: list[Parts]) -> Iterator[Score]:
        with bar("Scoring", total=len(requests), unit=" choices") as progress:
            for chunk in chunks(requests, REQUESTS_AT_ONCE):
                contexts = self._tokens([before for before, _, _ in chunk], special=True)
                choices = self._tokens([choice + after for _, choice, after in chunk])
                for (before, choice, _), tokens in zip(chunk, choices, strict=True):
                    require_tokens(tokens, before, choice)
                pairs = [(context[-self.window :], choice) for context, choice in zip(contexts, choices, strict=True)]
                results = {pair: self._alone(*pair) for pair in pairs} if self.plain else self._together(set(pairs))
                for pair, context in zip(pairs, contexts, strict=True):
                    yield Score(*results[pair], len(context) > self.window)
                progress.update(len(chunk))

    def _alone(self, context: Tokens, choice: Tokens) -> Result:
        logits = self.lm(input_ids=self._padded([context]), labels=self._padded([choice])).logits[0]
        return sum_logprobs(logits, range(len(choice)), [choice])[0]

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
            for own in chunks(alike, max(1, self.tokens_per_pass // (length + len(alike[-1][0]) // 8))):
                contexts, choices = zip(*own, strict=True)
                logits = self.lm(
                    encoder_outputs=BaseModelOutput(pad_sequence([encoded[each] for each in contexts], True)),
                    attention_mask=self._padded([(1,) * len(each) for each in contexts]),
                    decoder_input_ids=self.lm.prepare_decoder_input_ids_from_labels(self._padded(choices)),
                    use_cache=False,
                ).logits.flatten(0, 1)
                results.update(zip(own, sum_logprobs(logits, range(len(logits)), choices), strict=True))
        return results

    def _padded(self, sequences: Sequence[Tokens]) -> Tensor:
        return pad_sequence([torch.tensor(each) for each in sequences], batch_first=True).to(self.lm.device)
