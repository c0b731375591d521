"""Projections into the space that images share with captions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grounding_encoders.colors import COLOR_BINS

_COLOR_WEIGHT = 1.5


class ImageProjection(nn.Module):
    """A norm and a linear map. A frozen tower cannot adapt, so it gains from an MLP beside the map.

    Colors get a map and a fixed share of the embedding: the loss would otherwise pass over them for sharper features.
    """

    def __init__(
        self, image_width: int, embed_dim: int, patches: bool, hidden: int, dropout: float, colors: bool = False
    ) -> None:
        super().__init__()
        width = image_width * (1 + patches)
        layers: list[nn.Module] = [nn.LayerNorm(width), nn.Linear(width, embed_dim)]
        if hidden:
            layers.append(
                nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, embed_dim))
            )
        for number, layer in enumerate(layers):  # Stored weights are named by these numbers.
            self.add_module(str(number), layer)
        self.layers = layers
        self.colors = _Centered(COLOR_BINS, embed_dim) if colors else None
        self.embed_dim, self.patches, self.dropout = embed_dim, patches, dropout

    def forward(self, tokens: Tensor) -> Tensor:  # [images, 1 + patches, image width], and then any colors
        norm, *maps = self.layers
        normed = F.dropout(norm(self._pooled(tokens)), self.dropout, self.training)
        features = torch.stack([each(normed) for each in maps]).sum(0)
        if self.colors is None:
            return features
        return F.normalize(features) + _COLOR_WEIGHT * F.normalize(self.colors(tokens[:, -1, :COLOR_BINS]))

    @torch.no_grad()
    def start_blank(self, tokens: Tensor) -> None:
        """Center the inputs on these images, and all but zero the maps. Random ones would push words at random."""
        norm: Any = self.layers[0]
        norm.bias -= norm(self._pooled(tokens)).mean(0)
        if self.colors is not None:
            self.colors.center.copy_(tokens[:, -1, :COLOR_BINS].mean(0))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.weight *= 0.01
                layer.bias.zero_()

    def _pooled(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, 1:] if self.colors is None else tokens[:, 1:-1]
        return torch.cat([tokens[:, 0], patches.mean(1)], 1) if self.patches else tokens[:, 0]


class _Centered(nn.Linear):
    center: Tensor

    def __init__(self, width: int, embed_dim: int) -> None:
        super().__init__(width, embed_dim)
        self.register_buffer("center", torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features - self.center)


class WordProjection(nn.Module):
    """A bag of words. With few captions to learn from, it overfits less than a tower's states and costs far less."""

    mean: Tensor
    std: Tensor

    def __init__(self, table: Tensor, embed_dim: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("mean", table.detach().mean(0))
        self.register_buffer("std", table.detach().std(0))
        self.each_word = nn.Sequential(nn.Dropout(dropout), nn.Linear(table.shape[1], hidden), nn.GELU())
        self.each_text = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, embed_dim))

    def forward(self, words: Tensor, vectors: Tensor, word_of_token: Tensor, lengths: Tensor) -> Tensor:
        """`words` has each distinct token once, and `vectors` their embeddings."""
        features = self.each_word((vectors - self.mean) / self.std).float()
        return self.each_text(F.embedding_bag(word_of_token, features, lengths.cumsum(0) - lengths))


class WordMean(nn.Module):
    """The mean input embedding of a caption's uncommon words, with no map of its own.

    The images must then come to the words. What they change in an embedding lies along directions that the LM reads.
    """

    counted: Tensor
    center: Tensor

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.register_buffer("counted", torch.ones(vocabulary))
        self.register_buffer("center", torch.zeros(width))

    def fit(self, common_tokens: list[int], vectors: Tensor) -> None:
        """`vectors` has the embeddings of the captions' other tokens."""
        self.counted[common_tokens] = 0
        self.center.copy_(vectors.mean(0).nan_to_num())

    def forward(self, words: Tensor, vectors: Tensor, word_of_token: Tensor, lengths: Tensor) -> Tensor:
        # Common words count a little, for a caption that has no others.
        weights = self.counted.index_select(0, words).clamp(min=1e-4).unsqueeze(1)
        return F.embedding_bag(word_of_token, (vectors.float() - self.center) * weights, lengths.cumsum(0) - lengths)
