"""Plain text where a config names no corpus: the untouched LM writes it."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.files import cache_dir, digest
from grounding_datasets.common.progress import bar
from grounding_datasets.corpus import Corpus
from grounding_encoders.hardware import seed_generators
from grounding_encoders.hub import quiet, weights_digest
from grounding_encoders.tokenization import start_token

PASSAGES, _AT_ONCE = 256, 64


def sampled_corpus(lm: Any, tokenizer: Any, length: int, device: torch.device) -> Corpus:
    """Sample passages from a causal LM, once. On them, KL is just what the LM's perplexity would lose."""

    @torch.inference_mode()
    def write(path: Path) -> None:
        # In place of the model's own settings, which may be greedy, and would stop at an end token.
        lm.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length, use_cache=True)
        seed_generators(0, device)
        with path.open("wb") as file, quiet():
            for _ in bar("Sampling plain text", range(0, PASSAGES, _AT_ONCE)):
                start = torch.full((_AT_ONCE, 1), start_token(tokenizer), device=device)
                tokens = lm.to(device).generate(start, attention_mask=torch.ones_like(start))[:, 1:]
                file.write(tokens.int().cpu().numpy().tobytes())

    key = digest("sampled", weights_digest(lm), PASSAGES, length)
    return Corpus(ensure_cached(cache_dir("corpora") / f"{key}.int32", write), length)
