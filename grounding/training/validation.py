"""Measures a joint model on image-caption pairs that it was not trained on."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from grounding.data.image_cache import ImageCache, Location
from grounding.model.batch import Collator
from grounding.model.joint import JointModel
from grounding.model.targets import targets_for
from grounding_datasets.common.progress import chunks
from grounding_datasets.sampling import permute
from grounding_datasets.shards import Shards
from grounding_eval.retrieval import retrieval_recall

_BATCH_SIZE = 48


@dataclass
class Validator:
    model: JointModel
    collator: Collator
    cache: ImageCache
    shards: Shards

    @torch.no_grad()
    def caption_losses(self, most: int) -> tuple[dict[str, float], dict[str, float]]:
        """Nats per token with no image, the right one and a wrong one; and the right one's gain over a wrong one."""
        model, (images, captions) = self.model, self.shards.pictures(most)
        tokens = self.collator.tokenize([texts[0] for texts in captions])
        examples = targets_for(model.text, self.collator.tokenizer).on(tokens)
        counts = np.array([len(example.targets) for example in examples])
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(images)))
        # In a random order, each caption's wrong image is its neighbor's, which has been encoded already.
        order = permute(np.arange(len(images)), len(images), key=0)
        for group in np.array_split(order, math.ceil(len(order) / _BATCH_SIZE)):
            text = self.collator.batch([examples[number] for number in group])
            states = {"no_image": text.predictors(model.encode_text(text))}
            if model.bridge is not None:
                image_tokens = self._encode([images[number] for number in group])
                index = self.collator.image_index(counts[group].tolist())
                for name, shown in (("right_image", image_tokens), ("wrong_image", image_tokens.roll(1, 0))):
                    states[name] = model.caption_states(states["no_image"], shown, index)
            for name, predictors in states.items():
                losses = model.output_layer.token_losses(predictors, text.targets).cpu().numpy()
                np.add.at(sums[name], np.repeat(group, counts[group]), losses)
        means = {name: float(total.sum() / counts.sum()) for name, total in sums.items()}
        measurable = model.bridge is not None and len(images) > 1
        return means, _image_gain(sums["wrong_image"] - sums["right_image"], counts) if measurable else {}

    @torch.no_grad()
    def features(self, most: int | None, captions_each: int | None) -> tuple[Tensor, Tensor, np.ndarray]:
        """The features of the images and of their captions, and each caption's image."""
        images, captions = self.shards.pictures(most)
        captions = [texts[:captions_each] for texts in captions]
        owners = np.repeat(np.arange(len(captions)), list(map(len, captions)))
        image_features = [self.model.image_features(self._encode(part)) for part in chunks(images, _BATCH_SIZE)]
        batches = map(self.collator.captions, chunks((text for texts in captions for text in texts), _BATCH_SIZE))
        return torch.cat(image_features), torch.cat([self.model.text_features(text) for text in batches]), owners

    @torch.no_grad()
    def retrieval(self, most: int | None = None, captions_each: int | None = None) -> dict[str, Any]:
        image_features, text_features, owners = self.features(most, captions_each)
        images = self.model.embedding(image_features, is_text=False).cpu().numpy()
        texts = self.model.embedding(text_features, is_text=True).cpu().numpy()
        return {**retrieval_recall(images, texts, owners), "images": len(images), "captions": len(texts)}

    def _encode(self, images: list[Location]) -> Tensor:
        return self.model.encode_image(self.collator.to_device(self.cache.get(images)))


def _image_gain(gains: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    """The gain per token, with a ratio estimator's 95% interval over the captions."""
    gain, size = gains.sum() / counts.sum(), len(gains)
    half = stdtrit(size - 1, 0.975) * (gains - gain * counts).std(ddof=1) / counts.mean() / math.sqrt(size)
    return {"image_gain": float(gain), "image_gain_low": float(gain - half), "image_gain_high": float(gain + half)}
