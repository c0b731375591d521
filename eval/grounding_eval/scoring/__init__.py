"""Log-probabilities of choices under a Hugging Face language model of any family, in fp32."""

from typing import Any

from grounding_encoders.text import CAUSAL, ENCODER_DECODER, MASKED, family_of
from grounding_eval.scoring.base import BaseScorer
from grounding_eval.scoring.causal import CausalScorer
from grounding_eval.scoring.encoder_decoder import EncoderDecoderScorer
from grounding_eval.scoring.masked import MaskedScorer

_SCORERS: dict[str, type[BaseScorer]] = {
    CAUSAL: CausalScorer,
    MASKED: MaskedScorer,
    ENCODER_DECODER: EncoderDecoderScorer,
}


def scorer_for(lm: Any, tokenizer: Any, plain: bool = False, tokens_per_pass: int | None = None) -> BaseScorer:
    """The scorer of the model's family. It takes the fast path only if a trial gives the plain path's scores."""
    scorer = _SCORERS[family_of(lm.config)]
    fast, oracle = scorer(lm, tokenizer, False, tokens_per_pass), scorer(lm, tokenizer, True)
    return fast if not plain and fast.agrees_with(oracle) else oracle
