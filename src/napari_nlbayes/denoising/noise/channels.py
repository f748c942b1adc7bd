"""Pairing each plane of a stack with its channel's noise model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.denoising.noise.detector import Detector
from napari_nlbayes.denoising.noise.fit import NoNoiseError, fit_noise
from napari_nlbayes.denoising.noise.gain_ramp import DepthFit, follow_ramp
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress, as_job
from napari_nlbayes.stack import PlaneIndex, Stack

T = TypeVar("T")

KnownNoise = Detector | NoiseModel | Sequence[NoiseModel] | None

NOTABLE_SATURATION = 0.01

_PIXELS_TO_FIT = 2**21
_MIN_PLANES, _MAX_PLANES = 4, 64
_MIN_DEPTHS, _MAX_DEPTHS = 4, 12
_STAGE = "Measuring the noise"


@dataclass(frozen=True)
class ChannelNoise:
    """One model for a whole channel and, if its gain was ramped with depth, one per slice."""

    overall: NoiseModel
    by_slice: tuple[NoiseModel, ...] = ()

    def at(self, stack: Stack, index: PlaneIndex) -> NoiseModel:
        return self.by_slice[stack.position(index, "Z")] if self.by_slice else self.overall


@dataclass(frozen=True, eq=False)
class FittedStack:
    """A stack with the noise of each channel, or None for a channel that has none."""

    stack: Stack
    noise: tuple[ChannelNoise | None, ...]
    is_noise_known: bool

    @property
    def models(self) -> tuple[NoiseModel | None, ...]:
        return tuple(channel.overall if channel else None for channel in self.noise)

    def model(self, index: PlaneIndex) -> NoiseModel | None:
        stack = self.stack
        channel = None if stack.is_alpha(index) else self.noise[stack.channel_of(index)]
        return channel.at(stack, index) if channel else None

    def split_channels(self, channels: Sequence[Stack]) -> list["FittedStack"]:
        """Give each entry along C, which `channels` hold, its own part of the noise."""
        if len(channels) == 1:
            return [self]
        places = [self.stack.position(channel[0], "C") for channel in self.stack.channels()]
        pairs = list(zip(places, self.noise, strict=True))
        return [
            replace(self, stack=stack, noise=tuple(own for place, own in pairs if place == number))
            for number, stack in enumerate(channels)
        ]

    def notes(self) -> list[str]:
        notes, fitted = [], [channel for channel in self.noise if channel]
        if blank := len(self.noise) - len(fitted):
            notes.append(
                f"Channels with no noise to measure were left as they are: {blank} in all."
            )
        saturated = max(channel.overall.clipped_high for channel in fitted)
        if saturated >= NOTABLE_SATURATION:
            notes.append(
                f"{saturated:.0%} of a channel's pixels are saturated; "
                "their true brightness cannot be recovered."
            )
        return notes


class NoisyStack:
    """A stack whose channels are each fitted once, when training or denoising first needs them.

    `fits` holds those so far, and can be handed on to the same stack when it is opened again.
    """

    def __init__(
        self, stack: Stack, known: KnownNoise, fits: dict[int, ChannelNoise] | None = None
    ) -> None:
        self.stack, self.channels = stack, stack.channels()
        self._known, self._fits = known, {} if fits is None else fits

    def channel_job(self, number: int) -> Job[ChannelNoise]:
        if known := self._known_model(number):
            return ChannelNoise(known)
        if number not in self._fits:
            self._fits[number] = yield from _fit_channel(self.stack, self.channels[number])
        return self._fits[number]

    def fit_job(self) -> Job[FittedStack]:
        noise = yield from unless_blank(list(map(self.channel_job, range(len(self.channels)))))
        return FittedStack(self.stack, tuple(noise), self._known is not None)

    def _known_model(self, number: int) -> NoiseModel | None:
        known = self._known
        if isinstance(known, Detector):
            known = known.models if len(known.models) > 1 else known.models[0]
        if known is None or isinstance(known, NoiseModel):
            return known
        if len(known) != len(self.channels):
            raise InputError(
                f"{len(known)} noise models were given for {len(self.channels)} channels."
            )
        return known[number]


def unless_blank(fits: Sequence[Job[T]]) -> Job[list[T | None]]:
    """Run each fit. One that finds no noise gives None, and is an error only if all are so."""
    results: list[T | None] = []
    for fit in fits:
        try:
            results.append((yield from fit))
        except NoNoiseError:
            results.append(None)
            if len(results) == len(fits) and not any(results):
                raise
    return results


def _fit_channel(stack: Stack, channel: list[PlaneIndex]) -> Job[ChannelNoise]:
    """Fit a bounded sample of the channel's planes, which depends on the stack's shape alone."""
    wanted = math.ceil(_PIXELS_TO_FIT / math.prod(stack.plane_shape))
    wanted = min(max(wanted, _MIN_PLANES), _MAX_PLANES)
    planes = yield from _read(stack, evenly_spaced(channel, wanted))
    overall = yield from as_job(lambda: fit_noise(planes), _STAGE)
    slices = stack.length("Z")
    if slices < _MIN_DEPTHS:
        return ChannelNoise(overall)

    fits, depths = [], min(slices, _MAX_DEPTHS)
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


def evenly_spaced(items: Sequence[T], max_count: int) -> list[T]:
    count = min(max_count, len(items))
    return [items[int(i)] for i in (np.arange(count) + 0.5) * len(items) / count]


def _read(stack: Stack, indices: list[PlaneIndex]) -> Job[list[NDArray[Any]]]:
    planes = []
    for index in indices:
        yield Progress(_STAGE)
        planes.append(stack.read_plane(index))
    return planes
