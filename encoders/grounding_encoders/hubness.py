"""Corrects retrieval for hubness: some images are near every caption, and some captions near every image."""

import torch
from torch import Tensor, nn

BANK_SIZE = 4096
_SHARPNESS = 15.0
_RADIUS = 0.4


class HubCorrection(nn.Module):
    """Each embedding loses part of its soft maximum similarity to a bank of training embeddings of the other kind.

    The loss is written into four more dimensions, so that the result is still a unit vector, and a plain cosine between
    an image and a text is their corrected similarity over `stretch`.
    """

    banks: Tensor  # [2, BANK_SIZE, width]: images, then texts
    usual: Tensor  # [2]: the mean crowding of each kind
    stretch = 1 + 2 * _RADIUS**2

    def __init__(self, width: int, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.register_buffer("banks", torch.zeros(2, BANK_SIZE, width))
        self.register_buffer("usual", torch.zeros(2))

    def fill(self, images: Tensor, texts: Tensor) -> None:
        for bank, features in zip(self.banks, (images, texts), strict=True):
            bank.copy_(features[torch.arange(BANK_SIZE) * len(features) // BANK_SIZE])
        self.usual.copy_(torch.stack([self._crowding(bank, kind).mean() for kind, bank in enumerate(self.banks)]))

    def forward(self, features: Tensor, is_text: bool) -> Tensor:
        kind = int(is_text)
        loss = self.strength * (self._crowding(features, kind) - self.usual[kind])
        extra = features.new_zeros(len(features), 4)
        extra[:, kind] = (-loss / _RADIUS).clamp(-_RADIUS, _RADIUS)
        extra[:, 1 - kind] = _RADIUS  # meets the other kind's loss
        extra[:, 2 + kind] = (_RADIUS**2 - extra[:, kind] ** 2).clamp(min=0).sqrt()  # meets nothing
        return torch.cat([features, extra], 1) / self.stretch**0.5

    def _crowding(self, features: Tensor, kind: int) -> Tensor:
        return (_SHARPNESS * features @ self.banks[1 - kind].T).float().logsumexp(1) / _SHARPNESS
