"""Turns a step number into its batches. What an arm reads depends on the seed and the step alone."""

import copy
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from grounding.batches import Batch, Packing, Pairing, Step, TextBatch, seats_for
from grounding.config import Config
from grounding.exercises import Exercise, examiner_for, target_count, unasked
from grounding.model import JointModel
from grounding.preparation import Prepared
from grounding.ranks import Ranks
from grounding_datasets.files import digest
from grounding_datasets.sampling import Mixture, stream_seed
from grounding_encoders.hardware import send
from grounding_encoders.tokenization import encode_captions

_STEPS_AHEAD = 2


class Feeder:
    """Every rank tokenizes the whole step, so token counts and matching pairs need no communication."""

    def __init__(self, config: Config, prepared: Prepared, model: JointModel, tokenizer: Any, ranks: Ranks) -> None:
        self.config, self.prepared, self.ranks = config, prepared, ranks
        self.tokenizer = copy.deepcopy(tokenizer)  # A fast tokenizer cannot serve two threads.
        self.packing, self.put = Packing.of(model.text), partial(send, device=model.text.device)
        self.examiner = examiner_for(model.text, tokenizer, config.model.text.mask_share)
        self.teacher = model.teacher
        train, shuffled = prepared.train, config.arm.images == "shuffled"
        self.mixture = Mixture(train.sources, train.weights, config.seed, shuffled, config.train.captions_per_image)

    def step(self, number: int) -> Step:
        """Steps count from 0."""
        size, sighted = self.config.train.batch_size, self.config.arm.images != "none"
        samples, captions = self.samples(number)
        texts, passages = list(chain(*captions)), self.passages(number)
        exercises = self.examiner.on(texts, stream_seed(self.config.seed, "masks", number))
        inputs = ([exercise.inputs for exercise in own] for own in (exercises, passages))
        step = Step(pairs=len(texts), tokens=target_count(exercises + passages), digest=digest(*inputs))
        every, remaining = self.config.train.read_every, iter(exercises)
        read = [list(islice(remaining, len(own))) for own in captions]
        read = [own[: place % every == 0] for place, own in enumerate(read)] if every else read
        counts = list(map(target_count, read))
        for part, parts in self.own_parts():
            own = share(size, part, parts)
            batch = Batch(
                TextBatch.of(list(chain(*read[own])), self.packing, self.put, sum(counts)),
                self.put(self.prepared.images.get(samples[own])) if sighted else torch.empty(0),
                seats_for(counts[own], self.put),
            )
            if every and sighted:
                batch.all_captions = TextBatch.to_read(list(chain(*captions[own])), self.packing, self.put)
            if self.teacher:
                batch.teacher_text = TextBatch.of(list(chain(*read[own])), self.teacher.packing, self.put)
            step.parts.append(self.completed(batch, number, passages, part, parts))
        if sighted:
            image_ids = [shard.image_ids[row] for shard, row in samples]
            step.pairing = Pairing.of(image_ids, captions, share(size, self.ranks.number, self.ranks.count), self.put)
        return step

    def own_parts(self) -> list[tuple[int, int]]:
        """The number of each of this rank's parts, with the count of all ranks' parts."""
        each = self.config.train.accumulate
        return [(self.ranks.number * each + part, self.ranks.count * each) for part in range(each)]

    def completed(self, batch: Batch, number: int, passages: list[Exercise], part: int, parts: int) -> Batch:
        """With the part's dropout and its passages."""
        batch.dropout_seed = stream_seed(self.config.seed, "dropout", number, *[part] * bool(part))
        if passages:
            # Sharded ranks must make the same passes, so a part with no passage reads one token.
            read = passages[share(len(passages), part, parts)] or [unasked([0])]
            batch.passages = TextBatch.of(read, self.packing, self.put, target_count(passages))
        return batch

    def samples(self, number: int) -> tuple[list[Any], list[list[list[int]]]]:
        """Where each image of a step is, and the tokens of its captions."""
        size = self.config.train.batch_size
        pairs = self.mixture.pairs(number * size, (number + 1) * size)
        texts = [caption for pair in pairs for caption in pair.captions]
        tokens = iter(encode_captions(self.tokenizer, texts, self.config.data.max_caption_tokens))
        return [pair.image for pair in pairs], [[next(tokens) for _ in pair.captions] for pair in pairs]

    def passages(self, number: int) -> list[Exercise]:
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
