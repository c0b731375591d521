"""Tokenizers: a model's own, or a byte-level BPE trained on the captions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from grounding_datasets.common.errors import GroundingError
from grounding_encoders.hub import loading

START, END, MASK, PAD = "<|start|>", "<|end|>", "<|mask|>", "<|pad|>"


def load_tokenizer(name: str) -> Any:
    with loading("tokenizer of", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    require_vocabulary(tokenizer, name)
    if end_token(tokenizer) is None:
        raise GroundingError(f"The tokenizer of '{name}' has no token that ends a text. Use a language model's.")
    return tokenizer


def require_vocabulary(tokenizer: Any, name: str) -> None:
    """With no tokenizer files, transformers builds an empty tokenizer and says nothing."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise GroundingError(f"'{name}' has no tokenizer files. Save the tokenizer beside the model.")


def train_tokenizer(captions: Iterable[str], vocab_size: int, out: Path, masked: bool = False) -> None:
    """Byte-level, so that no task ever meets an unknown token. It adds the special tokens as training does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[START, END, *[AddedToken(MASK, lstrip=True), PAD] * masked],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(captions, trainer)
    around = [(START, 0), (END, 1)] if masked else [(START, 0)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{START} $A" + f" {END}" * masked, special_tokens=around)
    more = {"mask_token": AddedToken(MASK, lstrip=True), "pad_token": PAD} if masked else {}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=START, eos_token=END, **more).save_pretrained(out)


def start_token(tokenizer: Any) -> int:
    candidates = tokenizer.bos_token_id, tokenizer.cls_token_id if tokenizer.eos_token_id is None else None
    return next((token for token in candidates if token is not None), end_token(tokenizer))


def end_token(tokenizer: Any) -> int:
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def mask_token(tokenizer: Any) -> int:
    if tokenizer.mask_token_id is None:
        raise GroundingError(f"The tokenizer of '{tokenizer.name_or_path}' has no mask token. Use a masked LM's.")
    return tokenizer.mask_token_id


def adds_start(tokenizer: Any) -> bool:
    return tokenizer("a")["input_ids"][0] == start_token(tokenizer)


def added_start(tokenizer: Any) -> list[int]:
    """What the scorer will put before a text: the start token, or nothing."""
    return [start_token(tokenizer)] * adds_start(tokenizer)


def encode_plain(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """No special token is added, and one that a text spells out stays text."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
    return tokenizer(texts, **options)["input_ids"]


def first_words_whole(tokenizer: Any, texts: list[str]) -> list[str]:
    """GPT-2 spells a query's "snow" as "s" and "now", and only " snow" as the word that a bag of words has learned."""
    bare, spaced = (encode_plain(tokenizer, [space + text for text in texts]) for space in ("", " "))
    return [
        " " * (text[:1].islower() and len(b) < len(a)) + text for text, a, b in zip(texts, bare, spaced, strict=True)
    ]


def encode_captions(tokenizer: Any, captions: list[str], max_tokens: int) -> list[list[int]]:
    """Start token, caption, end token: `max_tokens` at most."""
    start, end = start_token(tokenizer), end_token(tokenizer)
    return [[start, *tokens[: max_tokens - 2], end] for tokens in encode_plain(tokenizer, captions)]
