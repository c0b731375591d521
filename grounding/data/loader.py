"""The data loader: turns a step's number into its microbatches. What an arm reads depends on the seed and the step."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice

import torch

from grounding.config.schema import Config
from grounding.data.image_cache import ImageCache, Location
from grounding.data.sources import Split
from grounding.distributed import Distributed
from grounding.model.batch import Batch, Collator, Pairing, Step
from grounding.model.targets import Example, MaskedTokens, NextToken, target_count, without_targets
from grounding.objectives.base import Objective
from grounding_datasets.common.files import digest
from grounding_datasets.corpus import Corpus
from grounding_datasets.sampling import Mixture, stream_seed

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class TrainingData:
    pairs: Split
    images: ImageCache
    corpus: Corpus | None


class Loader:
    """Every rank tokenizes the whole step, so token counts and matching pairs need no communication."""

    def __init__(
        self,
        config: Config,
        data: TrainingData,
        collator: Collator,
        targets: NextToken | MaskedTokens,
        objectives: Iterable[Objective],
        ranks: Distributed,
    ) -> None:
        self.config, self.data, self.collator, self.targets = config, data, collator, targets
        self.objectives, self.ranks = list(objectives), ranks
        shuffled, captions_each = config.arm.images == "shuffled", config.train.captions_per_image
        self.mixture = Mixture(
            data.pairs.sources, data.pairs.weights, config.seed, shuffled, captions_each, config.train.balanced
        )

    def step(self, number: int) -> Step:
        """Load a step of the joint stage. Steps count from 0."""
        size, every, collator = self.config.train.batch_size, self.config.train.read_every, self.collator
        has_images = self.config.arm.images != "none"
        images, captions = self.samples(number)
        examples = self.targets.on(list(chain(*captions)), stream_seed(self.config.seed, "masks", number))
        remaining, passages = iter(examples), self.passages(number)
        by_image = [list(islice(remaining, len(texts))) for texts in captions]
        if every:
            by_image = [texts[:1] if place % every == 0 else [] for place, texts in enumerate(by_image)]
        read = list(chain(*by_image))
        consumed = examples if has_images else read  # Only the contrastive loss sees the other captions.
        step = Step(pairs=len(consumed), tokens=target_count(consumed + passages), digest=_digest(consumed, passages))
        step.lm_digest = _digest(read, passages) if every else ""
        for microbatch, count in self.local_microbatches():
            rows = share(size, microbatch, count)
            texts = list(chain(*by_image[rows]))
            batch = Batch(
                collator.batch(texts, target_count(read)),
                collator.to_device(self.data.images.get(images[rows])) if has_images else torch.empty(0),
                collator.image_index(list(map(target_count, by_image[rows]))),
                inputs={type(objective): objective.inputs(texts, collator) for objective in self.objectives},
            )
            if every and has_images:
                batch.all_captions = collator.batch(list(map(without_targets, chain(*captions[rows]))))
            step.microbatches.append(self.completed(batch, number, passages, microbatch, count))
        if has_images:
            image_ids = [shard.image_ids[row] for shard, row in images]
            local = share(size, self.ranks.rank, self.ranks.world_size)
            step.pairing = Pairing.of(image_ids, captions, local, collator.to_device)
        return step

    def local_microbatches(self) -> list[tuple[int, int]]:
        """The number of each of this rank's microbatches, with the count of all ranks'."""
        each = self.config.train.accumulate
        return [(self.ranks.rank * each + number, self.ranks.world_size * each) for number in range(each)]

    def completed(self, batch: Batch, step: int, passages: list[Example], microbatch: int, count: int) -> Batch:
        """Give a microbatch its dropout seed and its share of the passages."""
        place = (step, microbatch) if microbatch else (step,)
        batch.dropout_seed = stream_seed(self.config.seed, "dropout", *place)
        if passages:
            # Sharded ranks must make the same passes, so a microbatch with no passage reads one token.
            read = passages[share(len(passages), microbatch, count)] or [without_targets([0])]
            batch.passages = self.collator.batch(read, target_count(passages))
        return batch

    def samples(self, number: int) -> tuple[list[Location], list[list[list[int]]]]:
        """Where each image of a step is, and the tokens of its captions."""
        size = self.config.train.batch_size
        pairs = self.mixture.pairs(number * size, (number + 1) * size)
        tokens = iter(self.collator.tokenize([caption for pair in pairs for caption in pair.captions]))
        return [pair.image for pair in pairs], [[next(tokens) for _ in pair.captions] for pair in pairs]

    def passages(self, number: int) -> list[Example]:
        """A step's passages of plain text."""
        corpus, text = self.data.corpus, self.config.plain_text
        if not corpus:
            return []
        seed = stream_seed(self.config.seed, "passages")
        passages = corpus.passages(number * text.passages, (number + 1) * text.passages, seed).tolist()
        return self.targets.on(list(map(self.targets.passage, passages)), stream_seed(seed, "masks", number))


def _digest(*groups: list[Example]) -> str:
    return digest(*([example.inputs for example in examples] for examples in groups))


def share(size: int, number: int, count: int) -> slice:
    """One of `count` nearly equal parts of range(size)."""
    return slice(size * number // count, size * (number + 1) // count)


def prefetched(make: Callable[[int], Step], numbers: range) -> Generator[Step, None, None]:
    """Load steps ahead, in another thread."""
    pool, pending = ThreadPoolExecutor(1), deque[Future[Step]]()
    try:
        for number in numbers:
            pending.append(pool.submit(make, number))
            if len(pending) > _STEPS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
