"""Drawing a bounded sample of windows from images of any number and size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_nlbayes.denoising.noise.channels import (
    KnownNoise,
    evenly_spaced,
    fit_channel,
    known_models,
)
from napari_nlbayes.denoising.noise.fit import NoNoiseError
from napari_nlbayes.denoising.patches.adjacent import read_with_adjacent
from napari_nlbayes.denoising.patches.compiled_matching import WIDEST_TILE
from napari_nlbayes.denoising.patches.geometry import Geometry
from napari_nlbayes.denoising.patches.noisy_plane import NoisyPlane
from napari_nlbayes.denoising.patches.window import Window
from napari_nlbayes.errors import InputError
from napari_nlbayes.jobs import Job, Progress
from napari_nlbayes.stack import PlaneCache, PlaneIndex, Stack

MOST_WINDOWS = 1024
_FEWEST_PLANES = 32
_RUN = 4


@dataclass(frozen=True)
class Quota:
    """How many pixels to sample at most, and in tiles of what side."""

    pixels: int = 2**21
    tile_side: int = WIDEST_TILE


@dataclass(frozen=True)
class Source:
    """What a prior's provenance records of one training image."""

    name: str
    shape: tuple[int, ...]
    axes: str

    def summary(self) -> dict[str, Any]:
        """Return the fields as plain JSON types."""
        return {"name": self.name, "shape": list(self.shape), "axes": self.axes}


def sample_windows(
    stacks: Iterable[Stack],
    noise: KnownNoise,
    geometry: Geometry,
    rng: np.random.Generator,
    quota: Quota,
    skip_bad: bool = False,
) -> Job[tuple[list[Window], list[Source]]]:
    """Sample the stacks one at a time, so that only one need be in memory.

    Those with no noise are left out, and with `skip_bad` those with any other fault too.
    """
    kept: list[tuple[float, Window]] = []
    sources, refusal = [], InputError("There are no images to train on.")
    for stack in stacks:
        try:
            windows = yield from _sample_stack(stack, noise, geometry, rng, quota)
        except InputError as error:
            if not (skip_bad or isinstance(error, NoNoiseError)):
                raise
            refusal = error
            continue
        sources.append(Source(stack.name, stack.shape, stack.axes))
        kept = sorted([*kept, *((rng.random(), w) for w in windows)], key=lambda entry: entry[0])
        pixels = np.cumsum([math.prod(window.tile_shape) for _, window in kept])
        del kept[min(int(np.searchsorted(pixels, quota.pixels)) + 1, MOST_WINDOWS) :]
    if not kept:
        raise refusal
    return [window for _, window in kept], sources


def _sample_stack(
    stack: Stack, noise: KnownNoise, geometry: Geometry, rng: np.random.Generator, quota: Quota
) -> Job[list[Window]]:
    channels, cache = stack.channels(), PlaneCache(stack)
    wanted = math.ceil(quota.pixels / math.prod(stack.plane_shape))
    planes = min(max(wanted, _FEWEST_PLANES), MOST_WINDOWS)
    chosen = evenly_spaced(
        list(zip(channels, known_models(noise, len(channels)), strict=True)), planes
    )
    windows: list[Window] = []
    for channel, known in chosen:
        try:
            model = known or (yield from fit_channel(stack, channel))
        except NoNoiseError as error:
            refusal = error
            continue
        indices = _in_runs(channel, planes // len(chosen))
        most_tiles = math.ceil(2 * quota.pixels / quota.tile_side**2 / (len(indices) * len(chosen)))
        for index in indices:
            yield Progress("Reading the images")
            pixels, adjacent = read_with_adjacent(cache, index, geometry.adjacent_planes)
            plane = NoisyPlane(pixels, model.at(stack, index), geometry, adjacent)
            tiles = plane.tiles(quota.tile_side)
            picks = rng.permutation(len(tiles))[:most_tiles]
            windows += [plane.window(tiles[pick]) for pick in picks]
    if not windows:
        raise refusal
    return windows


def _in_runs(channel: list[PlaneIndex], most: int) -> list[PlaneIndex]:
    """Spread planes through a channel in short runs, which share their adjacent planes."""
    if most < 2 * _RUN:
        return evenly_spaced(channel, most)
    runs = [channel[start : start + _RUN] for start in range(0, len(channel), _RUN)]
    return [index for run in evenly_spaced(runs, most // _RUN) for index in run]
