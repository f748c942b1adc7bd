"""Choosing the slices and time points that serve a plane as context, and lining them up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.ndimage import fourier_shift

from napari_nlbayes.denoising.patches.planes import Adjacent, NormalisedPlane

_Floats = NDArray[np.float32]

_MIN_SIDE = 8
_MAX_SHIFT = 24
_GAIN_FOR_A_SHIFT = 0.9
_GAIN_FOR_A_NUDGE, _MIN_NUDGE = 0.97, 0.2
_MAX_SHARED_NOISE = 0.2


@dataclass(frozen=True)
class AdjacentPlanes:
    """Planes that are lined up with another and share none of its noise, the most alike first.

    Attributes
    ----------
    has_both_sides
        Whether the first two lie on opposite sides of it.
    """

    planes: tuple[_Floats, ...] = ()
    has_both_sides: bool = False


def choose_adjacent(plane: NormalisedPlane, adjacent: Adjacent) -> AdjacentPlanes:
    """Undo drift, and leave out copies and interpolations, whose noise would pass for signal."""
    if not adjacent or min(plane.pixels.shape) < _MIN_SIDE:
        return AdjacentPlanes()
    grains, ranked = [plane.appearance.grain], []
    for step, other in adjacent:
        if other.appearance.is_blank:
            continue
        shift, difference = _drift(plane.appearance.shapes, other.appearance.shapes)
        grain = other.appearance.grain
        moved = _shifted(grain, shift)
        if not any(_shares_noise(seen, new) for seen in grains for new in (grain, moved)):
            grains.append(moved)
            rest = _subpixel_drift(plane.appearance.shapes, other.appearance.shapes, shift)
            ranked.append((difference, step, _nudged(_shifted(other.pixels, shift), rest)))
    # The nearest stay in front unless another is clearly more alike.
    ranked.sort(key=lambda entry: entry[0] * 1.1 ** abs(entry[1][1]))
    steps = [step for _, step, _ in ranked[:2]]
    has_both_sides = len(steps) == 2 and steps[0] == (steps[1][0], -steps[1][1])
    return AdjacentPlanes(tuple(pixels for _, _, pixels in ranked), has_both_sides)


def _shares_noise(first: _Floats, second: _Floats) -> bool:
    chance = 6 / first.size**0.5
    norms = np.sqrt(np.square(first).sum()) * np.sqrt(np.square(second).sum())
    return bool((first * second).sum() > (_MAX_SHARED_NOISE + chance) * norms)


def _drift(own: _Floats, other: _Floats) -> tuple[tuple[int, int], float]:
    """Return the shift that lines `other` up, if one clearly helps, and the difference left."""
    reach = [min(_MAX_SHIFT, size // 4) for size in own.shape]
    rows, columns = (np.arange(-limit, limit + 1) for limit in reach)
    shape = [
        fft.next_fast_len(size + limit, True) for size, limit in zip(own.shape, reach, strict=True)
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


def _subpixel_drift(own: _Floats, other: _Floats, shift: tuple[int, int]) -> NDArray[np.float64]:
    """Return the fraction of a pixel that is left after `shift`, or zeros if it is unclear."""
    inner = tuple(slice(abs(step) + 1, -abs(step) - 1) for step in shift)
    own, other = own[inner], _shifted(other, shift)[inner]
    if min(own.shape) < _MIN_SIDE:
        return np.zeros(2)
    slopes = np.reshape(np.gradient((own + other) / 2), (2, -1)).astype(np.float64)
    difference = (other - own).ravel()
    rest = np.linalg.lstsq(slopes @ slopes.T, slopes @ difference, rcond=None)[0].clip(-1, 1)
    is_clear = np.var(difference - rest @ slopes) < _GAIN_FOR_A_NUDGE * np.var(difference)
    clear: NDArray[np.float64] = rest * (is_clear and np.hypot(*rest) >= _MIN_NUDGE)
    return clear


def _nudged(plane: _Floats, shift: NDArray[np.float64]) -> _Floats:
    """Shift through the Fourier transform, which alone leaves white noise white."""
    if not shift.any():
        return plane
    padded = np.pad(
        plane, [(8, fft.next_fast_len(n + 16, True) - n - 8) for n in plane.shape], "symmetric"
    )
    waves = fourier_shift(fft.rfft2(padded), shift, padded.shape[1])
    moved: _Floats = fft.irfft2(waves, padded.shape)[8:, 8:][: plane.shape[0], : plane.shape[1]]
    return moved


def _shifted(plane: _Floats, shift: tuple[int, int]) -> _Floats:
    if shift == (0, 0):
        return plane
    padded = np.pad(plane, [(max(step, 0), max(-step, 0)) for step in shift], "symmetric")
    top, left = (max(-step, 0) for step in shift)
    return padded[top : top + plane.shape[0], left : left + plane.shape[1]]
