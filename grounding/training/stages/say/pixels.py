"""Which pixels go with which words, learned from captions. Pretrained towers are often taught to ignore color."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from grounding.data.vocabulary import PIXEL_TEACHER_SIZE as IMAGE_SIZE

_LEVELS, _BLUR = 10, 0.07  # of each channel
_BORDER, _CENTER_SPREAD = 3, 0.5
_UNDESCRIBED_SHARE, _ROUNDS = 0.85, 100


@cache
def _blur() -> Tensor:
    colors = (torch.cartesian_prod(*[torch.arange(_LEVELS)] * 3) + 0.5) / _LEVELS
    return F.normalize(torch.exp(-((torch.cdist(colors, colors) / _BLUR) ** 2) / 2), p=1)


def subject_histograms(pixels: Tensor) -> Tensor:
    """[images, colors]. The subject is taken to be near the center, in colors that the border lacks."""
    bins = ((pixels.long() * _LEVELS // 256) * torch.tensor([_LEVELS**2, _LEVELS, 1])).sum(-1).flatten(1)

    def histograms(weights: Tensor) -> Tensor:
        return F.normalize(torch.zeros(len(bins), _LEVELS**3).scatter_add_(1, bins, weights.expand_as(bins)), p=1)

    across = torch.linspace(-1, 1, IMAGE_SIZE)
    center = torch.exp(-(across[:, None] ** 2 + across**2) / (2 * _CENTER_SPREAD**2)).flatten()
    border = F.pad(torch.zeros([IMAGE_SIZE - 2 * _BORDER] * 2), [_BORDER] * 4, value=1).flatten()
    inside, outside = histograms(center) @ _blur(), histograms(border) @ _blur()
    return histograms(center * (inside / (inside + outside + 1e-9)).gather(1, bins) ** 3)


def fit_color_names(histograms: Tensor, counts: Tensor) -> Tensor:
    """[colors, words]: each color's chance of each word.

    An image is modeled as a mix of its captions' words and a background common to all, fitted by EM.
    """
    histograms, shares = histograms[counts.any(1)], F.normalize(counts[counts.any(1)], p=1)
    background = _UNDESCRIBED_SHARE * histograms.mean(0) + 1e-9
    words = F.normalize(shares.T @ histograms @ _blur(), p=1)
    for _ in range(_ROUNDS):
        words = words * (shares.T @ (histograms / ((1 - _UNDESCRIBED_SHARE) * shares @ words + background)))
        words = F.normalize(0.8 * words + 0.2 * words @ _blur(), p=1)
    return F.normalize(words.T + 1e-9, p=1)
