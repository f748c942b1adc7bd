"""A bounded sample of noisy patches, split into a part to learn from and a part to validate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter, minimum_filter, uniform_filter

from napari_nlbayes.denoising.channels import KnownNoise, evenly_spaced, fit_channel, known_models
from napari_nlbayes.denoising.compiled.context import Gatherer, Patches
from napari_nlbayes.denoising.compiled.matching import WIDEST_TILE, find_neighbours
from napari_nlbayes.denoising.geometry import Geometry
from napari_nlbayes.denoising.noise_fit import NoNoiseError
from napari_nlbayes.denoising.window import NoisyPlane, Window
from napari_nlbayes.progress import Job, Progress, as_job
from napari_nlbayes.stack import Stack

_MOST_PIXELS = 2**21
_MOST_WINDOWS = 1024
_FEWEST_PLANES = 32
_FEWEST_PATCHES = 200


class TrainingSet:
    """Windows stacked into one tall image, with the neighbours of every usable patch."""

    def __init__(
        self, windows: list[Window], steps: list[NDArray[np.int32]], geometry: Geometry
    ) -> None:
        width = max(window.pixels.shape[1] for window in windows)
        pixels = sum(math.prod(window.tile_shape) for window in windows)
        # A small set gives up a larger share, or its validation loss would be mostly chance.
        held_share = float(np.clip(30_000 / pixels, 0.04, 0.12))
        parts, images, top = [], [], 0
        for number, (window, own_steps) in enumerate(zip(windows, steps, strict=True)):
            own_width = window.pixels.shape[1]
            images.append(np.pad(window.pixels, ((0, 0), (0, width - own_width))))
            rows, columns = np.divmod(window.centres(), own_width)
            step_rows = np.rint(own_steps / own_width).astype(np.int32)
            parts.append(
                (
                    (top + rows) * width + columns,
                    own_steps + step_rows * np.int32(width - own_width),
                    window.noise.repeated(len(rows)),
                    *_split(draw_weights(window, geometry), geometry.patch, held_share, number),
                )
            )
            top += len(window.pixels)
        self._centres, self._steps, self._noise, learn, validate = map(
            np.concatenate, zip(*parts, strict=True)
        )
        self.size = int(np.count_nonzero(learn))
        if self.size < _FEWEST_PATCHES or not validate.any():
            raise ValueError(
                "There are too few pixels to train on; use a larger image (24×24 at the least), "
                "more images, or a prior trained on other data."
            )
        self._gatherer = Gatherer(np.concatenate(images), geometry)
        self._learn, self._validate = np.cumsum(learn), np.cumsum(validate)

    def draw(self, count: int, rng: np.random.Generator) -> Patches:
        """Return patches to learn from, flipped and rotated at random."""
        return self._draw(self._learn, count, rng)

    def draw_validation(self, count: int, rng: np.random.Generator) -> Patches:
        """Return patches that share no pixel with any from `draw`."""
        return self._draw(self._validate, count, rng)

    def _draw(
        self, cumulative: NDArray[np.float64], count: int, rng: np.random.Generator
    ) -> Patches:
        chosen = np.searchsorted(cumulative, np.sort(rng.random(count)) * cumulative[-1], "right")
        orientations = rng.integers(8, size=count)
        return self._gatherer.gather(
            self._centres[chosen], self._steps[chosen], self._noise[chosen], orientations
        )


@dataclass(frozen=True)
class Source:
    """What a prior's provenance records of one training image."""

    name: str
    shape: tuple[int, ...]
    axes: str


def sample_patches(
    stacks: Iterable[Stack],
    noise: KnownNoise,
    geometry: Geometry,
    rng: np.random.Generator,
    skip_bad: bool = False,
) -> Job[tuple[TrainingSet, list[Source]]]:
    """Sample the stacks one at a time, so that only one need be in memory.

    Those with no noise are left out, and with `skip_bad` those with any other fault too.
    """
    kept: list[tuple[float, Window]] = []
    sources, refusal = [], ValueError("There are no images to train on.")
    for stack in stacks:
        try:
            windows = yield from _sample_stack(stack, noise, geometry, rng)
        except ValueError as error:
            if not (skip_bad or isinstance(error, NoNoiseError)):
                raise
            refusal = error
            continue
        sources.append(Source(stack.name, stack.shape, stack.axes))
        kept = sorted([*kept, *((rng.random(), w) for w in windows)], key=lambda entry: entry[0])
        pixels = np.cumsum([math.prod(window.tile_shape) for _, window in kept])
        del kept[min(int(np.searchsorted(pixels, _MOST_PIXELS)) + 1, _MOST_WINDOWS) :]
    if not kept:
        raise refusal

    windows, stage = [window for _, window in kept], "Finding similar patches"
    steps = []
    for window in windows:
        steps.append((yield from as_job(partial(find_neighbours, window, geometry), stage)))
        yield Progress(stage, len(steps) / len(windows))
    patches = yield from as_job(lambda: TrainingSet(windows, steps, geometry), stage)
    return patches, sources


def _sample_stack(
    stack: Stack, noise: KnownNoise, geometry: Geometry, rng: np.random.Generator
) -> Job[list[Window]]:
    channels = stack.channels()
    wanted = math.ceil(_MOST_PIXELS / math.prod(stack.plane_shape))
    planes = min(max(wanted, _FEWEST_PLANES), _MOST_WINDOWS)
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
        indices = evenly_spaced(channel, planes // len(chosen))
        most_tiles = math.ceil(2 * _MOST_PIXELS / WIDEST_TILE**2 / (len(indices) * len(chosen)))
        for index in indices:
            yield Progress("Reading the images")
            plane = NoisyPlane(stack.read_plane(index), model.at(stack, index))
            tiles = plane.tiles(WIDEST_TILE)
            picks = rng.permutation(len(tiles))[:most_tiles]
            windows += [plane.window(tiles[pick], geometry) for pick in picks]
    if not windows:
        raise refusal
    return windows


def usable_centres(window: Window, geometry: Geometry) -> NDArray[np.bool_]:
    """Mark the patches whose context holds no copy of their own pixels.

    A ring that overhangs the plane by more than half its width mirrors the patch. Missing
    pixels are filled from the nearest measured one, which that same clearance keeps out of
    the patch.
    """
    clearance = geometry.hole + math.ceil(geometry.ring / 2)
    return window.crop(minimum_filter(window.measured, 2 * clearance + 1))


def draw_weights(window: Window, geometry: Geometry) -> NDArray[np.float64]:
    """Return each patch's relative chance of being drawn.

    Bright areas hold most of the error, so they are drawn in proportion to their noise SD.
    The ring gives the brightness: the patch's own pixels would bias the draw towards its noise.
    """
    outer, inner = 2 * geometry.extent + 1, 2 * geometry.hole + 1
    pixels = window.pixels.astype(np.float64)
    ring = uniform_filter(pixels, outer) * outer**2 - uniform_filter(pixels, inner) * inner**2
    level = window.crop(ring).clip(0) / (outer**2 - inner**2)
    sd: NDArray[np.float64] = np.sqrt(window.noise.slope * level + window.noise.dark)
    return sd * usable_centres(window, geometry)


def _split(
    weights: NDArray[np.float64], patch: int, held_share: float, number: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Hold out one block of a tile; return the weights for learning and for validation."""
    spans = []
    for size, stride in zip(weights.shape, (0.618, 0.414), strict=True):
        side = math.ceil(size * held_share**0.5)
        # The block keeps clear of the tile's edge, where the next tile's patches overlap.
        room = max(size - side - 2 * (patch - 1), 0)
        start = (size - side - room) // 2 + round((0.5 + number * stride) % 1 * room)
        spans.append(slice(start, start + side))
    held = np.zeros(weights.shape, bool)
    held[tuple(spans)] = True
    overlapping = maximum_filter(held, 2 * patch - 1)
    return (weights * ~overlapping).ravel(), (weights * held).ravel()
