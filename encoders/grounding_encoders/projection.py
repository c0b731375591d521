"""Into the space that images share with captions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ImageProjection(nn.Sequential):
    """A norm and a linear map. A frozen tower cannot adapt, so it gains from an MLP beside the map."""

    def __init__(self, image_width: int, embed_dim: int, patches: bool, hidden: int, dropout: float) -> None:
        width = image_width * (1 + patches)
        super().__init__(nn.LayerNorm(width), nn.Linear(width, embed_dim))
        if hidden:
            self.append(
                nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, embed_dim))
            )
        self.patches, self.dropout = patches, dropout

    def forward(self, tokens: Tensor) -> Tensor:  # [images, 1 + patches, image width]
        norm, *maps = self
        pooled = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if self.patches else tokens[:, 0]
        normed = F.dropout(norm(pooled), self.dropout, self.training)
        return torch.stack([each(normed) for each in maps]).sum(0)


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

    def forward(self, words: Tensor, word_of_token: Tensor, lengths: Tensor) -> Tensor:
        """`words` has the embedding of each distinct token once."""
        words = self.each_word((words - self.mean) / self.std).float()
        return self.each_text(F.embedding_bag(word_of_token, words, lengths.cumsum(0) - lengths))
