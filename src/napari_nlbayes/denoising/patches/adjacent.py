"""Choosing the slices and time points that lend context to a plane, and lining them up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.ndimage import correlate1d, gaussian_filter

from napari_nlbayes.denoising.noise.model import UnitNoise
from napari_nlbayes.stack import PlaneCache, PlaneIndex, middle_of

_Floats = NDArray[np.float32]
# An axis, and how many planes along it.
Step = tuple[str, int]

_COMPARED_SIDE = 512
_SMALLEST_SIDE = 8
_LARGEST_SHIFT = 24
_GAIN_FOR_A_SHIFT = 0.9
_MOST_SHARED_NOISE = 0.2


@dataclass(frozen=True)
class Lenders:
    """Planes that are lined up with another and share none of its noise, the most alike first.

    Attributes
    ----------
    encloses
        Whether the first two lie on opposite sides of it.
    """

    planes: tuple[_Floats, ...] = ()
    encloses: bool = False


def read_with_adjacent(
    cache: PlaneCache, index: PlaneIndex, reach: int
) -> tuple[NDArray[Any], tuple[tuple[Step, NDArray[Any]], ...]]:
    """Read a plane and the ``2 × reach`` nearest along T and Z. An end plane looks farther in."""
    stack = cache.stack
    steps = [(axis, sign * n) for n in range(1, 2 * reach + 1) for axis in "TZ" for sign in (-1, 1)]
    found = {}
    for axis, step in steps:
        if 0 <= (place := stack.position(index, axis) + step) < stack.length(axis):
            number = stack.axes.index(axis)
            found[axis, step] = (*index[:number], place, *index[number + 1 :])
    nearest = list(found.items())[: 2 * reach]
    return cache.read(index), tuple((step, cache.read(other)) for step, other in nearest)


def choose_lenders(
    pixels: _Floats, adjacent: Sequence[tuple[Step, _Floats]], noise: UnitNoise
) -> Lenders:
    """Undo drift, and leave out copies and interpolations, whose noise would pass for signal."""
    if not adjacent or min(pixels.shape) < _SMALLEST_SIDE:
        return Lenders()
    own = _stabilised(pixels, noise)
    own_shapes, grains, ranked = _shapes(own), [_grain(own)], []
    for step, plane in adjacent:
        other = _stabilised(plane, noise)
        if not np.ptp(other):
            continue
        shift, difference = _drift(own_shapes, _shapes(other))
        grain = _grain(other)
        moved = _shifted(grain, shift)
        if not any(_shares_noise(seen, new) for seen in grains for new in (grain, moved)):
            grains.append(moved)
            ranked.append((difference, step, _shifted(plane, shift)))
    # The nearest stay in front unless another is clearly more alike.
    ranked.sort(key=lambda entry: entry[0] * 1.1 ** abs(entry[1][1]))
    steps = [step for _, step, _ in ranked[:2]]
    encloses = len(steps) == 2 and steps[0] == (steps[1][0], -steps[1][1])
    return Lenders(tuple(plane for _, _, plane in ranked), encloses)


def _stabilised(plane: _Floats, noise: UnitNoise) -> _Floats:
    """Return the middle of a plane, scaled to noise of about unit variance."""
    return noise.stabilise(middle_of(plane, _COMPARED_SIDE))


def _shapes(plane: _Floats) -> _Floats:
    """Keep the structures: neither the noise nor the overall brightness."""
    smooth: _Floats = gaussian_filter(plane, 1.5, truncate=2)
    smooth -= smooth.mean()
    return smooth


def _grain(plane: _Floats) -> _Floats:
    """Keep the finest detail, which is almost all noise, with bright outliers cut back."""
    for axis in (0, 1):
        plane = correlate1d(plane, [1, -2, 1], axis)
    limit = 3 * plane.std()
    grain: _Floats = plane.clip(-limit, limit)
    return grain


def _shares_noise(first: _Floats, second: _Floats) -> bool:
    chance = 6 / first.size**0.5
    norms = np.sqrt(np.square(first).sum() * np.square(second).sum())
    return bool((first * second).sum() > (_MOST_SHARED_NOISE + chance) * norms)


def _drift(own: _Floats, other: _Floats) -> tuple[tuple[int, int], float]:
    """Return the shift that lines `other` up, if one clearly helps, and the difference left."""
    reach = [min(_LARGEST_SHIFT, size // 4) for size in own.shape]
    rows, columns = (np.arange(-most, most + 1) for most in reach)
    shape = [
        fft.next_fast_len(size + most, True) for size, most in zip(own.shape, reach, strict=True)
    ]
    # Slopes, since the correlation of a broad background would peak at no shift.
    slopes = [[np.gradient(plane, axis=axis) for plane in (own, other)] for axis in (0, 1)]
    product = sum(fft.rfft2(a, shape) * fft.rfft2(b, shape).conj() for a, b in slopes)
    overlap = fft.irfft2(product, shape)[np.ix_(rows, columns)]
    row, column = np.unravel_index(overlap.argmax(), overlap.shape)
    shift = int(rows[row]), int(columns[column])
    inner = tuple(
        slice(abs(step), size - abs(step)) for step, size in zip(shift, own.shape, strict=True)
    )
    still, moved = (float(np.var((own - b)[inner])) for b in (other, _shifted(other, shift)))
    return (shift, moved) if moved < _GAIN_FOR_A_SHIFT * still else ((0, 0), still)


def _shifted(plane: _Floats, shift: tuple[int, int]) -> _Floats:
    if shift == (0, 0):
        return plane
    padded = np.pad(plane, [(max(step, 0), max(-step, 0)) for step in shift], "symmetric")
    top, left = (max(-step, 0) for step in shift)
    return padded[top : top + plane.shape[0], left : left + plane.shape[1]]
