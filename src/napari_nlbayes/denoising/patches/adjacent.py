"""Choosing the slices and time points that serve a plane as context, and lining them up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from napari_nlbayes.denoising.filters import shifted_finely
from napari_nlbayes.denoising.patches.planes import (
    SLOPE_NOISE,
    Adjacent,
    Appearance,
    NormalisedPlane,
    Step,
)

_Floats = NDArray[np.float32]

_MIN_SIDE = 8
_GAIN_FOR_A_SHIFT = 0.9
_GAIN_FOR_A_NUDGE, _MIN_NUDGE = 0.97, 0.2
_MAX_SHARED_NOISE = 0.2
_MIN_CORRELATION = 0.4


@dataclass(frozen=True)
class AdjacentPlanes:
    """Planes that are lined up with another and share none of its noise, the most alike first."""

    planes: tuple[_Floats, ...] = ()
    steps: tuple[Step, ...] = ()


def choose_adjacent(plane: NormalisedPlane, adjacent: Adjacent) -> AdjacentPlanes:
    """Undo drift, and leave out copies and interpolations, whose noise would pass for signal."""
    if not adjacent or min(plane.pixels.shape) < _MIN_SIDE:
        return AdjacentPlanes()
    grains, ranked = [plane.appearance.grain], []
    for step, other in adjacent:
        if other.appearance.is_blank:
            continue
        shift, difference, overlap = _drift(plane.appearance, other.appearance)
        if _are_unrelated(plane.appearance, other.appearance, overlap):
            continue
        grain = other.appearance.grain
        moved = _shifted(grain, shift)
        versions = (grain, moved) if any(shift) else (grain,)
        if not any(_shares_noise(seen, new) for seen in grains for new in versions):
            grains.append(moved)
            rest = _subpixel_drift(plane.appearance.shapes, other.appearance.shapes, shift)
            ranked.append((difference, step, shifted_finely(_shifted(other.pixels, shift), rest)))
    # The nearest stay in front unless another is clearly more alike.
    ranked.sort(key=lambda entry: entry[0] * 1.1 ** abs(entry[1][1]))
    return AdjacentPlanes(tuple(entry[2] for entry in ranked), tuple(entry[1] for entry in ranked))


def _are_unrelated(plane: Appearance, beside: Appearance, overlap: float) -> bool:
    """Say whether both hold more structure than noise, and little of it is the same."""
    if min(plane.slopes.relief, beside.slopes.relief) < SLOPE_NOISE * plane.shapes.size:
        return False
    return bool(overlap < _MIN_CORRELATION * (plane.slopes.relief * beside.slopes.relief) ** 0.5)


def _shares_noise(first: _Floats, second: _Floats) -> bool:
    chance = 6 / first.size**0.5
    norms = _dot(first, first) ** 0.5 * _dot(second, second) ** 0.5
    return bool(_dot(first, second) > (_MAX_SHARED_NOISE + chance) * norms)


def _dot(first: _Floats, second: _Floats) -> float:
    return float(np.einsum("ij,ij->i", first, second).sum(dtype=np.float64))


def _drift(plane: Appearance, beside: Appearance) -> tuple[tuple[int, int], float, float]:
    """Return the shift that lines `beside` up, if one clearly helps, and the difference left.

    Last comes the sum of the products of the two planes' slopes, at the best of all shifts.
    """
    own, other = plane.shapes, beside.shapes
    rows, columns = (np.arange(-limit, limit + 1) for limit in plane.max_shifts)
    product = sum(
        a * b.conj() for a, b in zip(plane.slopes.spectra, beside.slopes.spectra, strict=True)
    )
    overlap = fft.irfft(fft.ifft(product, axis=0)[rows], plane.padded_shape[1])[:, columns]
    row, column = np.unravel_index(overlap.argmax(), overlap.shape)
    shift = int(rows[row]), int(columns[column])
    inner = tuple(
        slice(abs(step), size - abs(step)) for step, size in zip(shift, own.shape, strict=True)
    )
    still = float(np.var((own - other)[inner]))
    moved = float(np.var((own - _shifted(other, shift))[inner])) if any(shift) else still
    if moved >= _GAIN_FOR_A_SHIFT * still:
        shift, moved = (0, 0), still
    return shift, moved, float(overlap.max())


def _subpixel_drift(own: _Floats, other: _Floats, shift: tuple[int, int]) -> NDArray[np.float64]:
    """Return the fraction of a pixel that is left after `shift`, or zeros if it is unclear."""
    inner = tuple(slice(abs(step) + 1, -abs(step) - 1) for step in shift)
    own, other = own[inner], _shifted(other, shift)[inner]
    if min(own.shape) < _MIN_SIDE:
        return np.zeros(2)
    # The shapes are smooth, so every second pixel tells as much.
    mean, difference = (own + other) / 4, (other - own)[1:-1:2, 1:-1:2]
    slopes = mean[2::2, 1:-1:2] - mean[:-2:2, 1:-1:2], mean[1:-1:2, 2::2] - mean[1:-1:2, :-2:2]
    normal = [[_dot(first, second) for second in slopes] for first in slopes]
    rest = np.linalg.lstsq(normal, [_dot(slope, difference) for slope in slopes], rcond=None)[
        0
    ].clip(-1, 1)
    left = difference - float(rest[0]) * slopes[0] - float(rest[1]) * slopes[1]
    is_clear = np.var(left) < _GAIN_FOR_A_NUDGE * np.var(difference)
    clear: NDArray[np.float64] = rest * (is_clear and np.hypot(*rest) >= _MIN_NUDGE)
    return clear


def _shifted(plane: _Floats, shift: tuple[int, int]) -> _Floats:
    if shift == (0, 0):
        return plane
    padded = np.pad(plane, [(max(step, 0), max(-step, 0)) for step in shift], "symmetric")
    top, left = (max(-step, 0) for step in shift)
    return padded[top : top + plane.shape[0], left : left + plane.shape[1]]
