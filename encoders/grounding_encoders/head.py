"""The image-conditioned head: the only place where text states meet image tokens."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn


class ImageIndex(NamedTuple):
    """Which image each text state attends to. For attention alone, the states are put in an [images, most] grid."""

    slots: Tensor  # [states]: places in the flattened grid
    most: int

    @property
    def images(self) -> Tensor:
        return self.slots // self.most


class CrossAttentionBlock(nn.Module):
    """Cross-attention to the image, then an MLP. Text states never meet, so none sees the future."""

    def __init__(self, text_width: int, image_width: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Sequential(nn.LayerNorm(text_width), nn.Linear(text_width, width))
        self.key_value = nn.Linear(image_width, 2 * width)
        self.attended = nn.Linear(width, text_width)
        self.expand = nn.Sequential(nn.LayerNorm(text_width), nn.Linear(text_width, 4 * width), nn.GELU())
        self.contract = nn.Linear(4 * width, text_width)
        # A new head changes nothing, so the caption loss starts at the blind loss.
        for parameter in (*self.attended.parameters(), *self.contract.parameters()):
            nn.init.zeros_(parameter)

    def forward(
        self, text: Tensor, image: Tensor, index: ImageIndex, kv_cache: dict[nn.Module, Tensor] | None
    ) -> Tensor:
        keys_and_values = self.key_value(image) if kv_cache is None else kv_cache[self]
        queries = self.query(text)
        grid = queries.new_zeros(len(image) * index.most, queries.shape[1]).index_copy(0, index.slots, queries)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (grid.unflatten(0, (-1, index.most)), *keys_and_values.chunk(2, dim=-1))
        )
        attention = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(grid.shape)
        text = text + self.attended(attention.index_select(0, index.slots))
        return text + self.contract(self.expand(text))


class CaptionHead(nn.Module):
    """Computes what the image adds to each of the tower's hidden states, before the tower's own output layer."""

    def __init__(self, text_width: int, image_width: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.image_norm = nn.LayerNorm(image_width)
        self.blocks = nn.ModuleList(CrossAttentionBlock(text_width, image_width, width, heads) for _ in range(layers))

    def keys_and_values(self, image: Tensor) -> dict[nn.Module, Tensor]:
        """The `kv_cache` for decoding, where every step attends to the same images."""
        image = self.image_norm(image)
        return {block: block.get_submodule("key_value")(image) for block in self.blocks}

    def forward(
        self, text: Tensor, image: Tensor, index: ImageIndex, kv_cache: dict[nn.Module, Tensor] | None = None
    ) -> Tensor:
        """`text` is [states, text width] and `image` is [images, tokens, image width]."""
        states, image = text, self.image_norm(image) if kv_cache is None else image
        for block in self.blocks:
            states = block(states, image, index, kv_cache)
        return states - text
