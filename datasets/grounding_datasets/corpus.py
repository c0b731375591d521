"""A corpus of plain text, whose passages every arm reads alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import cache_dir, digest
from grounding_datasets.common.progress import bar, chunks
from grounding_datasets.sampling import shuffled_range


def corpus_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from (line for line in file if line.strip())
    except OSError as error:
        raise GroundingError(f"Cannot read the corpus {path}: {error.strerror}. Check data.text.path.") from error
    except UnicodeError as error:
        raise GroundingError(f"The corpus {path} is not UTF-8 text. Save it as UTF-8.") from error


@dataclass(frozen=True)
class Corpus:
    tokens: Path  # int32, in the cache
    length: int  # tokens in a passage

    @property
    def passage_count(self) -> int:
        return self.tokens.stat().st_size // 4 // self.length

    def token_counts(self, vocabulary: int) -> np.ndarray:
        """How often each token occurs in the first ten million."""
        return np.bincount(np.memmap(self.tokens, np.int32, "r")[: 10**7], minlength=vocabulary)

    def passages(self, start: int, stop: int, seed: int) -> np.ndarray:
        """[stop - start, length] token ids from an endless shuffled stream."""
        passages = np.memmap(self.tokens, np.int32, "r", shape=(self.passage_count, self.length))
        return passages[shuffled_range(start, stop, self.passage_count, seed)].astype(np.int64)


def tokenize_corpus(
    lines: Iterator[str], encode: Callable[[list[str]], list[list[int]]], length: int, key: object
) -> Corpus:
    """The lines as cached tokens. `key` must change whenever the lines or the tokenizer do."""

    def write(path: Path) -> None:
        with path.open("wb") as file:
            for chunk in chunks(bar("Tokenizing the corpus", lines), 1000):
                file.write(np.concatenate(encode(chunk)).astype(np.int32).tobytes())

    corpus = Corpus(ensure_cached(cache_dir("corpora") / f"{digest(key)}.int32", write), length)
    if not corpus.passage_count:
        raise GroundingError(f"The text corpus has fewer than {length} tokens. Add text, or lower data.text.length.")
    return corpus
