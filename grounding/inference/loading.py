"""`load`: one of our runs, an open_clip model, or transformers' CLIP or SigLIP, ready for images and texts."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from grounding.config.schema import Config
from grounding.data.image_cache import square_pixels
from grounding.inference.decoding import IMAGES_AT_ONCE, Decoding, write_captions
from grounding.model.batch import Collator, Packing, TextBatch
from grounding.model.joint import JointModel
from grounding.model.stored import load_model, model_digest
from grounding.model.targets import targets_for
from grounding.run_folder import is_ours
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import StrPath, as_strings
from grounding_datasets.common.logs import log
from grounding_datasets.common.progress import bar, chunks
from grounding_datasets.images import Encoded
from grounding_datasets.photos import Photo, Unreadable, photo_of, read_in_batches
from grounding_encoders import embedders
from grounding_encoders.hardware import (
    autocast,
    choose_device,
    choose_dtype,
    forked_generators,
    remove_fused_kernels,
    tune_for_inference,
)
from grounding_encoders.hub import weights_digest
from grounding_encoders.tokenization import first_words_whole
from grounding_eval.retrieval import unit_length

ImageLike = StrPath | Image.Image
Images = Sequence[ImageLike] | ImageLike
_TEXTS_AT_ONCE = 512
_CAPTIONS_AT_ONCE = 96


class Model:
    """A model that sees. Each method takes one input or a list, and gives a row or an entry for each."""

    def __init__(self, model: StrPath, device: str = "auto", precision: str = "auto") -> None:
        if precision not in ("auto", "fp32", "bf16"):
            raise UsageError(f"There is no precision '{precision}'. Choose from: auto, fp32, bf16.")
        self.name = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
        self.device, self._run = choose_device(device), load_model(Path(model)) if is_ours(Path(model)) else None
        if self._run:
            self._network: nn.Module = self._run[0]
        else:
            load_embedder = (
                embedders.open_clip_embedder if embedders.is_open_clip(self.name) else embedders.transformers_embedder
            )
            self._embedder = load_embedder(self.name)
            self._network = self._embedder.network
        self._network.to(self.device)
        self._digest: str | None = None
        self._handed_out = False
        width = int(np.median([min(weight.shape) for weight in self._network.parameters() if weight.ndim == 2]))
        self._dtype = choose_dtype(precision, self.device, width)
        image_network = self._run[0].vision if self._run else self._network
        if self._dtype == torch.float32 and image_network is not None:
            tune_for_inference(image_network)

    @property
    def module(self) -> nn.Module:
        """The torch module, with torch's own layers, to train or to change. The other methods see any change."""
        remove_fused_kernels(self._network)
        self._handed_out = True
        return self._network

    @property
    def tokenizer(self) -> Any:
        """A run's tokenizer."""
        return self._require_run()[1]

    def tokenize(self, captions: Sequence[str] | str, seed: int = 0) -> TextBatch:
        """Make a batch for a run's `module`, with the targets of its LM loss. `seed` draws a masked LM's masks."""
        model, tokenizer, config = self._require_run()
        collator, targets = self._collator(), targets_for(model.text, tokenizer, config.model.text.mask_share)
        return collator.batch(targets.on(collator.tokenize(as_strings(captions)), seed))

    @property
    def preprocess(self) -> Callable[[Image.Image], Tensor]:
        """The function that makes `module`'s input from an image."""
        return self._embedder.preprocess

    def encode_image(self, images: Images) -> np.ndarray:
        """[images, width], of unit length."""
        return _stacked([embeddings for _, embeddings in self.embedded(_photos(images))])

    def encode_text(self, texts: Sequence[str] | str) -> np.ndarray:
        """[texts, width], of unit length. A text longer than the model reads is cut."""
        texts = as_strings(texts)
        rows = {text: row for row, text in enumerate(sorted(set(texts), key=lambda text: (len(text), text)))}
        parts = bar("Embedding texts", list(chunks(rows, _TEXTS_AT_ONCE)))
        return _stacked([self._unit(self._embedder.embed_texts, part) for part in parts])[[rows[t] for t in texts]]

    def score(self, images: Images, texts: Sequence[str] | str) -> np.ndarray:
        """[images, texts] cosine similarities."""
        return self.encode_image(images) @ self.encode_text(texts).T

    def caption(
        self,
        images: Images,
        *,
        beams: int = 1,
        temperature: float = 0.0,
        top_p: float = 1.0,
        max_tokens: int | None = None,
        seed: int = 0,
    ) -> list[str]:
        """Greedy by default. With `beams`, beam search; with a `temperature`, sampled."""
        decoding = Decoding(beams, temperature, top_p, max_tokens, seed)
        return [caption for _, captions in self.captioned(_photos(images), decoding) for caption in captions]

    @property
    def logit_scale(self) -> float:
        return self._embedder.logit_scale

    @property
    def precision(self) -> str:
        return "bf16" if self._dtype == torch.bfloat16 else "fp32"

    @property
    def digest(self) -> str:
        if self._digest is None or self._handed_out:
            self._digest = model_digest(self._run[0], Path(self.name)) if self._run else weights_digest(self._network)
        return self._digest

    def embedded(
        self, photos: Iterable[Photo], skipped: list[Unreadable] | None = None
    ) -> Iterator[tuple[list[Photo], np.ndarray]]:
        """Embed photos batch by batch. Unreadable ones are added to `skipped` if it is given, and else are an error."""
        for read, pixels in self._pixels(photos, skipped, IMAGES_AT_ONCE[self.device.type]):
            yield read, self._unit(self._embedder.embed_images, pixels)

    def captioned(
        self, photos: Iterable[Photo], decoding: Decoding, skipped: list[Unreadable] | None = None
    ) -> Iterator[tuple[list[Photo], list[str]]]:
        if not self._run or "caption" not in self._run[2].loss_weights(self._run[2].arm):
            raise GroundingError(
                f"{self.name} cannot write captions. Use a run that was trained with the caption loss."
            )
        model, tokenizer, config = self._run
        if not Packing.of(model.text).causal:
            raise GroundingError(f"{self.name} has a masked text tower, which cannot write. Use a causal run.")
        # Each token reads all the tower's weights, which takes longer than the arithmetic unless many rows share it.
        size = max(IMAGES_AT_ONCE[self.device.type], _CAPTIONS_AT_ONCE // decoding.beams)
        for number, (read, pixels) in enumerate(self._pixels(photos, skipped, size)):
            with autocast(self.device, self._dtype):
                captions = write_captions(model, tokenizer, pixels, decoding, config.data.max_caption_tokens, number)
            yield read, captions

    def _pixels(
        self, photos: Iterable[Photo], skipped: list[Unreadable] | None, size: int
    ) -> Iterator[tuple[list[Photo], Tensor]]:
        for read, pixels in read_in_batches(photos, self._embedder.preprocess, size, skipped):
            yield read, torch.stack(pixels).to(self.device)

    @torch.inference_mode()
    def _unit(self, embed: Callable[[Any], Tensor], inputs: Any) -> np.ndarray:
        with autocast(self.device, self._dtype):
            return unit_length(embed(inputs).float().cpu().numpy())

    def _require_run(self) -> tuple[JointModel, Any, Config]:
        if not self._run:
            raise UsageError(f"{self.name} is not a run, so tokenize its texts with its own library.")
        return self._run

    def _collator(self) -> Collator:
        model, tokenizer, config = self._require_run()
        return Collator(model.text, tokenizer, config.data.max_caption_tokens)

    @cached_property
    def _embedder(self) -> embedders.Embedder:
        """A run's. Other models set theirs as they load."""
        assert self._run
        model, tokenizer, config = self._run
        if model.vision is None:
            raise GroundingError(f"{self.name} was trained without images, so it cannot see any. Use a grounded run.")
        if not config.loss_weights(config.arm).keys() & {"contrastive", "siglip"}:
            log.warning("%s was trained with no contrastive loss, so its embeddings mean nothing.", self.name)

        def embed_texts(texts: list[str]) -> Tensor:
            texts = first_words_whole(tokenizer, texts) if config.model.word_projection.is_used else texts
            batches = map(self._collator().captions, chunks(texts, 128))
            return model.embedding(torch.cat([model.text_features(text) for text in batches]), is_text=True)

        return embedders.Embedder(
            model,
            partial(_square_tensor, size=model.vision.image_size),
            lambda pixels: model.embedding(model.image_features(model.encode_image(pixels)), is_text=False),
            embed_texts,
            model.logit_scale.item() * (model.bridge.hubs.stretch if model.bridge.hubs else 1),
        )


def _square_tensor(image: Encoded, size: int) -> Tensor:
    return torch.from_numpy(square_pixels(image, size))


ModelLike = Model | StrPath


def load(model: ModelLike, *, device: str = "auto", precision: str = "auto") -> Model:
    """Load a run, an open_clip model (`hf-hub:ID` or a folder), or transformers' CLIP or SigLIP (an id or a folder)."""
    if isinstance(model, Model):
        return model
    with forked_generators(torch.device("cpu")):  # Building a model draws weights before it loads any.
        return Model(model, device, precision)


def _photos(images: Images) -> Iterator[Photo]:
    return map(photo_of, [images] if isinstance(images, str | os.PathLike | Image.Image) else images)


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    if not parts:
        raise UsageError("There is nothing to embed. Give at least one image or text.")
    return np.concatenate(parts)
