"""Measures a joint model on image-caption pairs that it was not trained on."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from grounding.data.image_cache import ImageCache, Location
from grounding.model.batch import Packing, TextBatch, image_index
from grounding.model.joint import JointModel
from grounding.model.targets import target_count, targets_for
from grounding_datasets.common.progress import chunks
from grounding_datasets.sampling import permute
from grounding_datasets.shards import Shards
from grounding_encoders.hardware import send
from grounding_encoders.tokenization import encode_captions
from grounding_eval.retrieval import retrieval_recall

_BATCH_SIZE = 48


@dataclass
class Validator:
    model: JointModel
    tokenizer: Any
    max_caption_tokens: int
    store: ImageCache
    shards: Shards

    def _text(self, tokens: list[list[int]]) -> TextBatch:
        return TextBatch.to_read(tokens, Packing.of(self.model.text), self._to_device)

    def _to_device(self, values: np.ndarray | torch.Tensor) -> torch.Tensor:
        return send(values, self.model.text.device)

    def _look(self, images: list[Location]) -> torch.Tensor:
        return self.model.encode_image(self._to_device(self.store.get(images)))

    @torch.no_grad()
    def caption_losses(self, most: int) -> dict[str, float]:
        """Nats per token with no image, the right one and a wrong one. The gap shows whether the image is used."""
        images, captions = self.shards.pictures(most)
        tokens = encode_captions(self.tokenizer, [own[0] for own in captions], self.max_caption_tokens)
        examples = targets_for(self.model.text, self.tokenizer).on(tokens)
        totals: Counter[str] = Counter()
        # In a random order, each caption's wrong image is its neighbor's, which has been looked at already.
        order = permute(np.arange(len(images)), len(images), key=0)
        for group in np.array_split(order, math.ceil(len(order) / _BATCH_SIZE)):
            text = TextBatch.of([examples[number] for number in group], Packing.of(self.model.text), self._to_device)
            states = {"no_image": text.predictors(self.model.encode_text(text))}
            if self.model.bridge is not None:
                seen = self._look([images[number] for number in group])
                seats = image_index([len(examples[number].targets) for number in group], self._to_device)
                for name, shown in (("right_image", seen), ("wrong_image", seen.roll(1, 0))):
                    states[name] = self.model.caption_states(states["no_image"], shown, seats)
            totals.update(
                {name: self.model.output_layer.summed_loss(s, text.targets).item() for name, s in states.items()}
            )
        return {name: total / target_count(examples) for name, total in totals.items()}

    @torch.no_grad()
    def features(self, most: int | None, captions_each: int | None) -> tuple[torch.Tensor, torch.Tensor, np.ndarray]:
        """Of the images and of their captions, and each caption's image."""
        images, captions = self.shards.pictures(most)
        owners = np.array([number for number, own in enumerate(captions) for _ in own[:captions_each]])
        image_features = [self.model.image_features(self._look(part)) for part in chunks(images, _BATCH_SIZE)]
        texts = [caption for own in captions for caption in own[:captions_each]]
        batches = map(self._text, chunks(encode_captions(self.tokenizer, texts, self.max_caption_tokens), _BATCH_SIZE))
        return torch.cat(image_features), torch.cat([self.model.text_features(text) for text in batches]), owners

    @torch.no_grad()
    def retrieval(self, most: int | None = None, captions_each: int | None = None) -> dict[str, Any]:
        *features, owners = self.features(most, captions_each)
        images, texts = (self.model.embedding(own, bool(kind)).cpu().numpy() for kind, own in enumerate(features))
        return {**retrieval_recall(images, texts, owners), "images": len(images), "captions": len(texts)}
