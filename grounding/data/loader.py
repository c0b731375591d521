"""Turns a step number into its batches. What an arm reads depends on the seed and the step alone."""

import copy
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from grounding.config.schema import Config
from grounding.data.preparation import Prepared
from grounding.distributed import Distributed
from grounding.model.batch import Batch, Packing, Pairing, Step, TextBatch, image_index
from grounding.model.joint import JointModel
from grounding.model.targets import Example, target_count, targets_for, without_targets
from grounding_datasets.common.files import digest
from grounding_datasets.sampling import Mixture, stream_seed
from grounding_encoders.hardware import send
from grounding_encoders.tokenization import encode_captions

_STEPS_AHEAD = 2


class Loader:
    """Every rank tokenizes the whole step, so token counts and matching pairs need no communication."""

    def __init__(
        self, config: Config, prepared: Prepared, model: JointModel, tokenizer: Any, ranks: Distributed
    ) -> None:
        self.config, self.prepared, self.ranks = config, prepared, ranks
        self.tokenizer = copy.deepcopy(tokenizer)  # A fast tokenizer cannot serve two threads.
        self.packing, self.to_device = Packing.of(model.text), partial(send, device=model.text.device)
        self.examiner = targets_for(model.text, tokenizer, config.model.text.mask_share)
        self.teacher = model.teacher
        train, shuffled = prepared.train, config.arm.images == "shuffled"
        self.mixture = Mixture(train.sources, train.weights, config.seed, shuffled, config.train.captions_per_image)

    def step(self, number: int) -> Step:
        """Steps count from 0."""
        size, sighted = self.config.train.batch_size, self.config.arm.images != "none"
        samples, captions = self.samples(number)
        texts, passages = list(chain(*captions)), self.passages(number)
        examples = self.examiner.on(texts, stream_seed(self.config.seed, "masks", number))
        inputs = ([example.inputs for example in own] for own in (examples, passages))
        step = Step(pairs=len(texts), tokens=target_count(examples + passages), digest=digest(*inputs))
        every, remaining = self.config.train.read_every, iter(examples)
        read = [list(islice(remaining, len(own))) for own in captions]
        read = [own[: place % every == 0] for place, own in enumerate(read)] if every else read
        counts = list(map(target_count, read))
        for part, parts in self.own_parts():
            own = share(size, part, parts)
            batch = Batch(
                TextBatch.of(list(chain(*read[own])), self.packing, self.to_device, sum(counts)),
                self.to_device(self.prepared.images.get(samples[own])) if sighted else torch.empty(0),
                image_index(counts[own], self.to_device),
            )
            if every and sighted:
                batch.all_captions = TextBatch.to_read(list(chain(*captions[own])), self.packing, self.to_device)
            if self.teacher:
                batch.teacher_text = TextBatch.of(list(chain(*read[own])), self.teacher.packing, self.to_device)
            step.parts.append(self.completed(batch, number, passages, part, parts))
        if sighted:
            image_ids = [shard.image_ids[row] for shard, row in samples]
            step.pairing = Pairing.of(
                image_ids, captions, share(size, self.ranks.rank, self.ranks.world_size), self.to_device
            )
        return step

    def own_parts(self) -> list[tuple[int, int]]:
        """The number of each of this rank's parts, with the count of all ranks' parts."""
        each = self.config.train.accumulate
        return [(self.ranks.rank * each + part, self.ranks.world_size * each) for part in range(each)]

    def completed(self, batch: Batch, number: int, passages: list[Example], part: int, parts: int) -> Batch:
        """With the part's dropout and its passages."""
        batch.dropout_seed = stream_seed(self.config.seed, "dropout", number, *[part] * bool(part))
        if passages:
            # Sharded ranks must make the same passes, so a part with no passage reads one token.
            read = passages[share(len(passages), part, parts)] or [without_targets([0])]
            batch.passages = TextBatch.of(read, self.packing, self.to_device, target_count(passages))
        return batch

    def samples(self, number: int) -> tuple[list[Any], list[list[list[int]]]]:
        """Where each image of a step is, and the tokens of its captions."""
        size = self.config.train.batch_size
        pairs = self.mixture.pairs(number * size, (number + 1) * size)
        texts = [caption for pair in pairs for caption in pair.captions]
        tokens = iter(encode_captions(self.tokenizer, texts, self.config.data.max_caption_tokens))
        return [pair.image for pair in pairs], [[next(tokens) for _ in pair.captions] for pair in pairs]

    def passages(self, number: int) -> list[Example]:
        corpus, text = self.prepared.corpus, self.config.data.text
        if not corpus or not text:
            return []
        seed = stream_seed(self.config.seed, "passages")
        passages = corpus.passages(number * text.passages, (number + 1) * text.passages, seed).tolist()
        return self.examiner.on(list(map(self.examiner.passage, passages)), stream_seed(seed, "masks", number))


def share(size: int, part: int, parts: int) -> slice:
    return slice(size * part // parts, size * (part + 1) // parts)


def prefetched(make: Callable[[int], Step], numbers: range) -> Generator[Step, None, None]:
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
