"""Pairing each plane of a stack with its channel's noise model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.noise.fit import NoNoiseError, fit_noise
from napari_nlbayes.denoising.noise.gain_ramp import DepthFit, follow_ramp
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress, as_job
from napari_nlbayes.stack import PlaneIndex, Stack

T = TypeVar("T")

KnownNoise = NoiseModel | Sequence[NoiseModel] | None

_PIXELS_TO_FIT = 2**21
_FEWEST_PLANES, _MOST_PLANES = 4, 64
_FEWEST_DEPTHS, _MOST_DEPTHS = 4, 12
_STAGE = "Measuring the noise"


@dataclass(frozen=True)
class ChannelNoise:
    """One model for a whole channel and, if its gain was ramped with depth, one a slice."""

    overall: NoiseModel
    by_slice: tuple[NoiseModel, ...] = ()

    def at(self, stack: Stack, index: PlaneIndex) -> NoiseModel:
        return self.by_slice[stack.position(index, "Z")] if self.by_slice else self.overall


def known_models(noise: KnownNoise, channels: int) -> list[ChannelNoise | None]:
    """Return the user's model for each channel, or None where it must be fitted."""
    if noise is None or isinstance(noise, NoiseModel):
        return [ChannelNoise(noise) if noise else None] * channels
    if len(noise) != channels:
        raise InputError(f"{len(noise)} noise models were given for {channels} channels.")
    return [ChannelNoise(model) if model else None for model in noise]


def fit_channel(stack: Stack, channel: list[PlaneIndex]) -> Job[ChannelNoise]:
    """Fit a bounded sample of the channel's planes, which depends on the stack's shape alone."""
    wanted = math.ceil(_PIXELS_TO_FIT / math.prod(stack.plane_shape))
    wanted = min(max(wanted, _FEWEST_PLANES), _MOST_PLANES)
    planes = yield from _read(stack, evenly_spaced(channel, wanted))
    overall = yield from as_job(lambda: fit_noise(planes), _STAGE)
    slices = stack.length("Z")
    if slices < _FEWEST_DEPTHS:
        return ChannelNoise(overall)

    fits, depths = [], min(slices, _MOST_DEPTHS)
    layers: list[list[PlaneIndex]] = [[] for _ in range(depths)]
    for index in channel:
        layers[stack.position(index, "Z") * depths // slices].append(index)
    for layer in layers:
        chosen = evenly_spaced(layer, math.ceil(wanted / depths))
        planes = yield from _read(stack, chosen)
        depth = float(np.mean([stack.position(index, "Z") for index in chosen]))
        try:
            fits.append(DepthFit.of(planes, depth, overall.spectrum))
        except NoNoiseError:
            continue
    return ChannelNoise(overall, follow_ramp(fits, slices))


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[int(i)] for i in (np.arange(count) + 0.5) * len(items) / count]


def _read(stack: Stack, indices: list[PlaneIndex]) -> Job[list[NDArray[Any]]]:
    planes = []
    for index in indices:
        yield Progress(_STAGE)
        planes.append(stack.read_plane(index))
    return planes
