"""The tensors of one training step."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grounding.model.targets import Example, Tokens, without_targets
from grounding_encoders.hardware import send
from grounding_encoders.head import ImageIndex
from grounding_encoders.text import CAUSAL, family_of, first_position, longest_packable
from grounding_encoders.tokenization import encode_captions

ToDevice = Callable[[np.ndarray], Tensor]


class Packing(NamedTuple):
    """Sequence packing: how a tower's texts share rows."""

    row_length: int  # the length to aim at
    longest: int  # a batch with a longer text gets a row for each
    causal: bool = True
    first_position: int = 0

    @classmethod
    def of(cls, lm: Any) -> "Packing":
        # At this length, attention across a row is about 3% of a layer's arithmetic.
        row_length = max(32, lm.get_output_embeddings().in_features // 6)
        return cls(row_length, longest_packable(lm, row_length), family_of(lm.config) == CAUSAL, first_position(lm))


def pack_rows(lengths: Sequence[int], row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each text's row and first column. The longest go first, each to the emptiest row, so that rows end level."""
    count = max(1, sum(lengths) // max(row_length, *lengths))
    fills, rows, columns = [(0, row) for row in range(count)], np.empty(len(lengths), int), np.empty(len(lengths), int)
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        column, row = fills[0]
        rows[text], columns[text] = row, column
        heapq.heapreplace(fills, (column + lengths[text], row))
    return rows, columns


@dataclass
class TextBatch:
    """Texts packed into rows. Real tokens are numbered in order; lengths alone tell them from padding."""

    tokens: Tensor  # [rows, length]
    positions: Tensor | None  # [rows, length], each token's place in its text; None if a row is one text
    places: Tensor  # [real tokens]: where each is among the rows
    owners: Tensor  # [real tokens]: the text of each
    lengths: Tensor  # [texts]
    words: Tensor  # the distinct tokens
    word_of_token: Tensor  # [real tokens]
    predicting: Tensor  # the real tokens whose states predict something
    targets: Tensor  # what they predict
    step_targets: int  # how many the whole step has, over all its microbatches and ranks
    packing: Packing

    @classmethod
    def to_read(cls, texts: Sequence[Tokens], packing: Packing, to_device: ToDevice) -> "TextBatch":
        return cls.of([without_targets(text) for text in texts], packing, to_device)

    @classmethod
    def of(
        cls, examples: Sequence[Example], packing: Packing, to_device: ToDevice, step_targets: int = 0
    ) -> "TextBatch":
        texts, asked, targets = zip(*examples, strict=True)
        lengths = np.array([len(text) for text in texts])
        packed = lengths.max() <= packing.longest
        rows, columns = (
            pack_rows(lengths.tolist(), packing.row_length) if packed else (np.arange(len(texts)), 0 * lengths)
        )
        owners, within = expand(lengths)
        shape = rows.max() + 1, (columns + lengths).max()
        places, real = (rows * shape[1] + columns)[owners] + within, _joined(texts)
        tokens, positions = np.zeros((2, *shape), np.int64)
        tokens.flat[places], positions.flat[places] = real, within
        predicting = _joined(asked) + np.repeat(lengths.cumsum() - lengths, list(map(len, asked)))
        words, word_of_token = np.unique(real, return_inverse=True)
        return cls(
            tokens=to_device(tokens),
            positions=to_device(positions) if packed else None,
            places=to_device(places),
            owners=to_device(owners),
            lengths=to_device(lengths),
            words=to_device(words),
            word_of_token=to_device(word_of_token),
            predicting=to_device(predicting),
            targets=to_device(_joined(targets)),
            step_targets=step_targets or max(1, len(predicting)),
            packing=packing,
        )

    def unpacked(self, rows: Tensor) -> Tensor:
        """[real tokens, width] from [rows, length, width]."""
        return rows.flatten(0, 1).index_select(0, self.places)

    def predictors(self, states: Tensor) -> Tensor:
        """Of the real tokens' states, those that predict `targets`."""
        return states.index_select(0, self.predicting)

    def inputs(self) -> dict[str, Tensor]:
        columns = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        if self.positions is None:  # Padding is on the right, where a causal model never looks.
            real = {} if self.packing.causal else {"attention_mask": (columns < self.lengths[:, None]).long()}
            return {"input_ids": self.tokens, **real}
        starts = columns - self.positions  # Each padding token is a text of its own.
        visible = starts[:, None] == starts[..., None]
        visible = visible & (columns <= columns[:, None]) if self.packing.causal else visible
        mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min).unsqueeze(1)
        positions = self.positions + self.packing.first_position
        return {"input_ids": self.tokens, "position_ids": positions, "attention_mask": mask}


def _joined(parts: Sequence[Sequence[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(parts), np.int64)


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For things that come in groups of these sizes, each one's group and its place there."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def image_index(states_of_each_image: Sequence[int], to_device: ToDevice) -> ImageIndex:
    (images, within), most = expand(np.array(states_of_each_image)), max(1, *states_of_each_image)
    return ImageIndex(to_device(images * most + within), most)


class Collator:
    """Makes text batches for one LM, on its device."""

    def __init__(self, lm: Any, tokenizer: Any, max_tokens: int) -> None:
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self.packing, self.to_device = Packing.of(lm), partial(send, device=lm.device)

    def tokenize(self, captions: Sequence[str]) -> list[list[int]]:
        return encode_captions(self.tokenizer, list(captions), self.max_tokens)

    def batch(self, examples: Sequence[Example], step_targets: int = 0) -> TextBatch:
        return TextBatch.of(examples, self.packing, self.to_device, step_targets)

    def captions(self, captions: Sequence[str]) -> TextBatch:
        """A batch of captions to embed, with nothing to predict."""
        return self.batch([without_targets(tokens) for tokens in self.tokenize(captions)])

    def image_index(self, states_of_each_image: Sequence[int]) -> ImageIndex:
        return image_index(states_of_each_image, self.to_device)


@dataclass
class Batch:
    """What one forward pass reads: a whole step, or one microbatch of it."""

    text: TextBatch
    images: Tensor  # pixels, a frozen tower's tokens, or empty
    image_index: ImageIndex | None
    passages: TextBatch | None = None
    all_captions: TextBatch | None = None  # if `text` has only some
    inputs: dict[type, Any] = field(default_factory=dict)  # what each class of objective asked for
    dropout_seed: int = 0


@dataclass
class Pairing:
    """Which images and captions of the whole step go together, and which of them this rank has."""

    image_of: Tensor  # [captions]
    image_ids: Tensor  # [images], equal for equal images
    caption_ids: Tensor  # [captions], equal for equal captions
    captions_of: Tensor  # [images, most]: the ids of each image's captions, then -1
    local_images: slice
    local_captions: slice
    caption_lengths: np.ndarray  # [captions], in tokens

    @classmethod
    def of(
        cls, image_ids: Sequence[int], captions: Sequence[Sequence[Tokens]], local: slice, to_device: ToDevice
    ) -> "Pairing":
        first_use: dict[tuple[int, ...], int] = {}
        ids = np.array([first_use.setdefault(tuple(text), len(first_use)) for texts in captions for text in texts])
        counts = np.array([len(texts) for texts in captions])
        image_of, within = expand(counts)
        captions_of = np.full((len(counts), counts.max()), -1)
        captions_of[image_of, within] = ids
        images = np.unique(image_ids, return_inverse=True)[1]
        local_captions = slice(int(counts[: local.start].sum()), int(counts[: local.stop].sum()))
        lengths = np.array([len(text) for texts in captions for text in texts])
        return cls(
            to_device(image_of),
            to_device(images),
            to_device(ids),
            to_device(captions_of),
            local,
            local_captions,
            lengths,
        )

    def matching(self, images: slice = slice(None), captions: slice = slice(None)) -> Tensor:
        """[images, captions]. Pairs that share their image or their caption must not push each other away."""
        same_image = self.image_ids[images, None] == self.image_ids[self.image_of[captions]]
        return same_image | (self.captions_of[images, :, None] == self.caption_ids[captions]).any(1)

    @property
    def local_image_of(self) -> Tensor:
        """For each of this rank's captions, its image among this rank's."""
        return self.image_of[self.local_captions] - self.local_images.start


@dataclass
class Step:
    """This rank's share of one step. The counts and the digest are those of all ranks together."""

    microbatches: list[Batch] = field(default_factory=list)
    pairing: Pairing | None = None
    pairs: int = 0
    tokens: int = 0
    digest: str = ""  # of the tokens that the arm consumes
    lm_digest: str = ""  # of those that the text tower reads, if they are fewer
    sentences: str = ""  # the same for the sentences of the say stage
