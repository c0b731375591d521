"""Which samples a step trains on: a pure function of seed and position, with no state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.files import digest
from grounding_datasets.shards import Shard, Shards

# Shards that are read through the size-capped cache are shuffled this many at a time, so that each is fetched once
# an epoch. Plain local files are shuffled all together.
COPIED_SHARDS_PER_BLOCK = 16
_FEISTEL_ROUNDS = 6


def stream_seed(seed: int, *purpose: str | int) -> int:
    """An independent seed for each purpose, so that what one arm draws never shifts what another does."""
    return int(digest(seed, *purpose)[:15], 16)


def _scramble(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64's finalizer."""
    values = values.astype(np.uint64) + np.uint64(key * 0x9E3779B97F4A7C15 % 2**64)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((values ^ (values >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)


def permute(positions: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    """Where a random permutation of range(size) sends `positions`: a Feistel network, repeated until in range."""
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    values = np.array(positions, dtype=np.int64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for step in range(_FEISTEL_ROUNDS):
            if inverse:
                left, right = right ^ (_scramble(left, key + _FEISTEL_ROUNDS - 1 - step) & mask), left
            else:
                left, right = right, left ^ (_scramble(right, key + step) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values


def _spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Cut positions start..stop of an endless stream into (epoch, first, end) within epochs of `size`."""
    while start < stop:
        epoch, first = divmod(start, size)
        end = min(size, first + stop - start)
        yield epoch, first, end
        start += end - first


def shuffled_range(start: int, stop: int, size: int, seed: int) -> list[int]:
    """Positions start..stop of range(size), repeated for ever and shuffled anew each time."""
    return [
        number
        for epoch, first, end in _spans(start, stop, size)
        for number in permute(np.arange(first, end), size, stream_seed(seed, epoch)).tolist()
    ]


def source_counts(total: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `total` samples each source gives. No count falls as `total` grows."""
    shares = [Fraction(weight) for weight in weights]
    counts: list[int] = []
    for number, share in enumerate(shares):
        counts.append(round((total - sum(counts)) * share / sum(shares[number:])))
    return counts


@dataclass(frozen=True)
class Pair:
    captions: list[str]
    image: tuple[Shard, int]


@dataclass(frozen=True)
class Kinds:
    """A block's samples, grouped by their first caption."""

    members: np.ndarray  # kind by kind, each in a random order
    counts: np.ndarray

    @classmethod
    def of(cls, block: Shards, seed: int) -> "Kinds":
        captions = pa.chunked_array([pc.list_element(shard.table["captions"], 0) for shard in block.shards])
        kinds = captions.combine_chunks().dictionary_encode().indices.to_numpy()
        return cls(np.lexsort((_scramble(np.arange(len(kinds)), seed), kinds)), np.bincount(kinds))

    def __len__(self) -> int:
        return len(self.counts)

    def samples(self, kinds: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Each kind's sample in this epoch, and how often that has been drawn before."""
        visits, turns = np.divmod(epoch, self.counts[kinds])
        return self.members[(self.counts.cumsum() - self.counts)[kinds] + turns], visits


class SourceOrder:
    """One source's endless stream. Each epoch holds every sample once, with the next of its captions.

    If it is balanced, an epoch holds every kind once, with the next of its samples.
    """

    def __init__(
        self, source: Shards, seed: int, shuffle_images: bool, captions_each: int, balanced: bool = False
    ) -> None:
        self.seed, self.shuffle_images, self.captions_each = seed, shuffle_images, captions_each
        shards = [shard for shard in source.shards if len(shard)]
        count = -(-len(shards) // COPIED_SHARDS_PER_BLOCK) if any(shard.file.copied for shard in shards) else 1
        dealt = shuffled_range(0, len(shards), len(shards), stream_seed(seed, "blocks"))
        self.blocks = [Shards([shards[number] for number in sorted(dealt[first::count])]) for first in range(count)]
        self.kinds = [Kinds.of(block, stream_seed(seed, "kinds")) for block in self.blocks] if balanced else None
        self.sizes = [len(each) for each in self.kinds or self.blocks]
        self.size = sum(self.sizes)
        if shuffle_images and len(source) < 2:
            raise GroundingError("The shuffled arm needs at least two samples in each source. Add data.")

    def pairs(self, start: int, stop: int) -> Iterator[Pair]:
        for epoch, first, end in _spans(start, stop, self.size):
            count = len(self.blocks)
            for number in shuffled_range(epoch * count, (epoch + 1) * count, count, stream_seed(self.seed, "visit")):
                size = self.sizes[number]
                if first < size and end > 0:
                    yield from self._block_pairs(number, epoch, np.arange(max(first, 0), min(end, size)))
                first, end = first - size, end - size

    def _block_pairs(self, number: int, epoch: int, positions: np.ndarray) -> Iterator[Pair]:
        block = self.blocks[number]
        samples = permute(positions, self.sizes[number], stream_seed(self.seed, "order", number, epoch))
        visits = np.full(len(samples), epoch)  # how often each has been drawn before
        if self.kinds:
            samples, visits = self.kinds[number].samples(samples, epoch)
        pictured = samples
        if self.shuffle_images:
            # Each sample takes the image of the next on one random cycle: never its own, and the same every epoch.
            key = stream_seed(self.seed, "pairing", number)
            pictured = permute((permute(samples, len(block), key, inverse=True) + 1) % len(block), len(block), key)
        turns = _scramble(samples, stream_seed(self.seed, "caption", number)).tolist()
        drawn = zip(block.locate(samples), block.locate(pictured), turns, visits.tolist(), strict=True)
        for (shard, row), image, turn, visit in drawn:
            captions, first = shard.captions(row), turn + visit * self.captions_each
            count = min(self.captions_each, len(captions))
            yield Pair([captions[(first + later) % len(captions)] for later in range(count)], image)


class Mixture:
    """Several sources, interleaved in proportion to their weights."""

    def __init__(
        self,
        sources: Sequence[Shards],
        weights: Sequence[float],
        seed: int,
        shuffle_images: bool,
        captions_each: int = 1,
        balanced: bool = False,
    ) -> None:
        self.weights = weights
        self.orders = [
            SourceOrder(source, stream_seed(seed, "source", number), shuffle_images, captions_each, balanced)
            for number, source in enumerate(sources)
        ]

    def pairs(self, start: int, stop: int) -> list[Pair]:
        spans = zip(self.orders, source_counts(start, self.weights), source_counts(stop, self.weights), strict=True)
        return [pair for order, first, end in spans for pair in order.pairs(first, end)]
