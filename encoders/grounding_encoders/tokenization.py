"""Tokenizers: a model's own, or a byte-level BPE trained on the captions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from grounding_datasets.common.errors import GroundingError
from grounding_encoders.hub import find_file, loading
from grounding_encoders.peft_folders import base_of

START, END, MASK, PAD = "<|start|>", "<|end|>", "<|mask|>", "<|pad|>"


def load_tokenizer(name: str) -> Any:
    """A model's tokenizer. An adapter that has none takes its base model's."""
    with loading("tokenizer", name):
        if not find_file(name, "tokenizer_config.json") and (base := base_of(name)):
            return load_tokenizer(base)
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
    """Train and save a byte-level BPE, which has no unknown token. It adds the special tokens as training does."""
    special: list[Any] = [START, END]
    around, template, more = [(START, 0)], f"{START} $A", {}
    if masked:
        more = {"mask_token": AddedToken(MASK, lstrip=True), "pad_token": PAD}
        special, around, template = [*special, *more.values()], [*around, (END, 1)], f"{template} {END}"
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(captions, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=around)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=START, eos_token=END, **more).save_pretrained(out)


def start_token(tokenizer: Any) -> int:
    """The token that opens a text. What the tokenizer itself puts first wins: for XGLM, that is the end token."""
    if added := added_start(tokenizer):
        return added[0]
    candidates = tokenizer.bos_token_id, tokenizer.cls_token_id if tokenizer.eos_token_id is None else None
    return next((token for token in candidates if token is not None), end_token(tokenizer))


def end_token(tokenizer: Any) -> int:
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def mask_token(tokenizer: Any) -> int:
    if tokenizer.mask_token_id is None:
        raise GroundingError(f"The tokenizer of '{tokenizer.name_or_path}' has no mask token. Use a masked LM's.")
    return tokenizer.mask_token_id


def added_start(tokenizer: Any) -> list[int]:
    """The special tokens that the tokenizer puts before a text, as the scorer will. Often one, or none."""
    whole, bare = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
    return whole[: whole.index(bare[0])] if bare else []


def encode_plain(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Tokenize with no special token added. One that a text spells out stays text."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
    return tokenizer(texts, **options, verbose=False)["input_ids"]


def first_words_whole(tokenizer: Any, texts: list[str]) -> list[str]:
    """Put a space before a first word that it keeps whole: GPT-2 spells "snow" as "s" and "now", but not " snow"."""
    bare, spaced = (encode_plain(tokenizer, [space + text for text in texts]) for space in ("", " "))
    return [
        f" {text}" if text[:1].islower() and len(with_space) < len(without) else text
        for text, without, with_space in zip(texts, bare, spaced, strict=True)
    ]


def encode_captions(tokenizer: Any, captions: list[str], max_tokens: int) -> list[list[int]]:
    """Start token, caption, end token: `max_tokens` at most."""
    start, end = start_token(tokenizer), end_token(tokenizer)
    return [[start, *tokens[: max_tokens - 2], end] for tokens in encode_plain(tokenizer, captions)]
