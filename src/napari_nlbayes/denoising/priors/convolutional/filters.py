"""Fixed filters on batches of planes, shaped (batch, planes, height, width)."""

import torch
from torch import Tensor
from torch.nn import functional


def blur(planes: Tensor) -> Tensor:
    """Filter by (1, 2, 1) / 4 along both axes. Slices are faster than a one-channel convolution."""
    padded = functional.pad(planes, (1, 1, 1, 1), "replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).mul_(1 / 16)


def halve(planes: Tensor) -> Tensor:
    """Return the means of cells of 2×2 pixels."""
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]).mul_(1 / 4)


def enlarge(planes: Tensor, factor: int) -> Tensor:
    enlarged: Tensor = functional.interpolate(planes, scale_factor=factor, mode="bilinear")
    return enlarged


def compress(contrast: Tensor) -> Tensor:
    """Leave a few noise SDs nearly as they are, and bring thousands down to a few tens."""
    return contrast * torch.addcmul(contrast.new_ones(()), contrast, contrast, value=1 / 16).pow(
        -0.4
    )
