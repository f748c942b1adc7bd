"""Pairing each channel of a stack with its noise model."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from napari_nlbayes.denoising.noise import NoiseModel
from napari_nlbayes.denoising.noise_fit import fit_noise
from napari_nlbayes.progress import Job, Progress
from napari_nlbayes.stack import PlaneIndex, Stack

T = TypeVar("T")

KnownNoise = NoiseModel | Sequence[NoiseModel] | None

_PIXELS_TO_FIT = 2**21
_FEWEST_PLANES, _MOST_PLANES = 4, 64


def known_models(noise: KnownNoise, channels: int) -> list[NoiseModel | None]:
    """Return the user's model for each channel, or None where it must be fitted."""
    if noise is None or isinstance(noise, NoiseModel):
        return [noise] * channels
    if len(noise) != channels:
        raise ValueError(f"{len(noise)} noise models were given for {channels} channels.")
    return list(noise)


def fit_channel(stack: Stack, channel: list[PlaneIndex]) -> Job[NoiseModel]:
    """Fit one model to a bounded sample of the channel's planes."""
    wanted = math.ceil(_PIXELS_TO_FIT / math.prod(stack.plane_shape))
    planes = []
    for index in evenly_spaced(channel, min(max(wanted, _FEWEST_PLANES), _MOST_PLANES)):
        yield Progress("Measuring the noise")
        planes.append(stack.read_plane(index))
    return fit_noise(planes)


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[int(i)] for i in (np.arange(count) + 0.5) * len(items) / count]
