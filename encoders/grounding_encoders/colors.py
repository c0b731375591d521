"""A color histogram of an image. Self-supervised towers are taught to ignore color, and this keeps it."""

import torch
from torch import Tensor

_LEVELS, _SPREAD = 4, 0.2  # of each channel; of the weights, as a share of the side
COLOR_BINS = _LEVELS**3


def color_histogram(pixels: Tensor) -> Tensor:
    """[images, COLOR_BINS] from [images, size, size, 3]: the roots of the bins' shares, weighted to the center."""
    red, green, blue = (pixels.long() * _LEVELS // 256).flatten(1, 2).unbind(-1)
    across = torch.linspace(-0.5, 0.5, pixels.shape[1], device=pixels.device)
    weights = (-(across[:, None] ** 2 + across**2) / (2 * _SPREAD**2)).flatten().softmax(0)
    bins = (red * _LEVELS + green) * _LEVELS + blue
    return weights.new_zeros(len(pixels), COLOR_BINS).scatter_add_(1, bins, weights.expand_as(bins)).sqrt()
