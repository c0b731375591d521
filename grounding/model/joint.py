"""The joint model. Images never enter the text tower, so it is the same network in every arm and exports as it is."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding.config.sections.model import ModelConfig
from grounding.model.batch import Batch, TextBatch
from grounding_encoders.head import CaptionHead, ImageIndex
from grounding_encoders.hubness import HubCorrection
from grounding_encoders.layers import hold_frozen_statistics, results_of
from grounding_encoders.output_layer import OutputLayer
from grounding_encoders.projection import ImageProjection, WordMean, WordProjection
from grounding_encoders.text import hidden_states
from grounding_encoders.vision import VisionTower

MAX_LOGIT_SCALE = 100.0


@dataclass
class Outputs:
    text_states: Tensor  # [real tokens, text width]
    tapped: dict[nn.Module, Any]  # what each module that an objective taps returned for the captions
    passage_states: Tensor | None
    image_tokens: Tensor  # [images, 1 + patches, image width]; empty in an arm without images


class Bridge(nn.Module):
    """The caption head and the projections: all that lies between the two towers."""

    text_mean: Tensor
    text_std: Tensor

    def __init__(self, text: Any, image_width: int, config: ModelConfig) -> None:
        super().__init__()
        text_width = text.get_output_embeddings().in_features
        self.head = CaptionHead(text_width, image_width, config.head.width, config.head.heads, config.head.layers)
        table, words, embed_dim = text.get_input_embeddings().weight, config.word_projection, config.embed_dim
        self.text_projection: nn.Module
        if words.direct:
            self.text_projection, embed_dim = WordMean(*table.shape), table.shape[1]
        elif words.hidden:
            self.text_projection = WordProjection(table, embed_dim, words.hidden, words.dropout)
        else:
            self.text_projection = nn.Linear(text_width, embed_dim)
        self.image_projection = ImageProjection(
            image_width, embed_dim, **dict(config.image_projection), colors=config.vision.colors
        )
        scale = torch.tensor(math.log(config.logit_scale or 1 / 0.07))
        self.log_logit_scale = nn.Parameter(scale, requires_grad=config.logit_scale is None)
        self.hubs = HubCorrection(embed_dim, config.hub_correction) if config.hub_correction else None
        self.register_buffer("text_mean", torch.zeros(text_width))
        self.register_buffer("text_std", torch.ones(text_width))

    def calibrate(self, text_states: Tensor) -> None:
        """Fit `standardize`. A few dimensions of a pretrained tower's states are huge, and would drown the rest."""
        self.text_mean.copy_(text_states.mean(0))
        self.text_std.copy_(text_states.std(0, correction=0).clamp(min=0.01 * text_states.std().item()))

    def standardize(self, text_states: Tensor) -> Tensor:
        return (text_states - self.text_mean) / self.text_std


class JointModel(nn.Module):
    """A text tower, a vision tower and the bridge between them.

    `vision` is None where batches hold a frozen tower's cached tokens, and `bridge` too in an arm without images.
    """

    def __init__(
        self, text: Any, vision: VisionTower | None, bridge: Bridge | None, text_is_frozen: bool = False
    ) -> None:
        super().__init__()
        self.text, self.vision = text, vision
        self.text_is_frozen = text_is_frozen  # Only adapters or a change to its embeddings train.
        self.bridge: Any = bridge
        self.output_layer = OutputLayer(text.eval())
        self.text_width: int = self.output_layer.linear.in_features
        self.objectives = nn.ModuleDict()  # in training; here so that their parameters are trained and saved

    def forward(self, batch: Batch, taps: Sequence[nn.Module] = ()) -> Outputs:
        # All text goes first, so that the tower draws the same dropout masks in every arm.
        with ExitStack() as stack:
            results = {module: stack.enter_context(results_of([module])) for module in taps}
            text_states = self.encode_text(batch.text)
        tapped = {module: calls[0] for module, calls in results.items()}
        passage_states = None if batch.passages is None else self.encode_text(batch.passages)
        return Outputs(text_states, tapped, passage_states, self.encode_image(batch.images))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        hold_frozen_statistics(self)
        if self.text_is_frozen:
            self.text.eval()  # Under dropout, it would differ from the untouched LM before any step.
        return self

    def encode_text(self, text: TextBatch) -> Tensor:
        return text.unpacked(hidden_states(self.text, **text.inputs()))

    def encode_image(self, images: Tensor) -> Tensor:
        return images.float() if self.vision is None or not len(images) else self.vision(images)

    def caption_states(self, states: Tensor, image_tokens: Tensor, index: ImageIndex, kv_cache: Any = None) -> Tensor:
        """The text states after cross-attention to their images."""
        return states + self.bridge.head(self.bridge.standardize(states), image_tokens, index, kv_cache)

    def token_loss(self, text: TextBatch, predictors: Tensor) -> Tensor:
        """These texts' share of the mean over all the step's tokens."""
        return self.output_layer.summed_loss(predictors, text.targets) / text.step_targets

    def text_summary(self, text: TextBatch, states: Tensor) -> Tensor:
        # The mean, because GPT-2 reads its end token as the start of a new document and forgets the caption there.
        sums = torch.zeros(len(text.lengths), states.shape[1], device=states.device)
        return self.bridge.standardize(sums.index_add(0, text.owners, states.float()) / text.lengths.unsqueeze(1))

    def text_features(self, text: TextBatch, states: Tensor | None = None) -> Tensor:
        """Embed texts in the joint space. Give their `states` if they are at hand."""
        project = self.bridge.text_projection
        if isinstance(project, WordProjection | WordMean):
            features = project(
                text.words, self.text.get_input_embeddings()(text.words), text.word_of_token, text.lengths
            )
        else:
            features = project(self.text_summary(text, self.encode_text(text) if states is None else states))
        return F.normalize(features.float(), dim=-1)

    def image_features(self, image_tokens: Tensor) -> Tensor:
        return F.normalize(self.bridge.image_projection(image_tokens).float(), dim=-1)

    def embedding(self, features: Tensor, is_text: bool) -> Tensor:
        """What a finished model gives for an image's or a text's features."""
        return features if self.bridge.hubs is None else self.bridge.hubs(features, is_text)

    @property
    def logit_scale(self) -> Tensor:
        return self.bridge.log_logit_scale.exp()

    @torch.no_grad()
    def clamp_logit_scale(self) -> None:
        if self.bridge is not None:
            self.bridge.log_logit_scale.clamp_(0, math.log(MAX_LOGIT_SCALE))
