"""Reading each core's value from a picture, and finding how far the bundle has shifted."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.calibration.pattern import vertex
from napari_nlbayes.fibres.images import Picture
from napari_nlbayes.jit import kernel, short_loop_kernel

_Floats = NDArray[np.float64]

# The reading's Gaussian, as a share of the spacing: about the size of a core's own spot.
_SPOT = 0.2
_SUBPIXELS = 256
_CORES_TO_ALIGN = 3000
_LEAST_SIGNIFICANCE = 6.0


def read_cores(picture: Picture, centres: _Floats, spacing: float, readout: str) -> _Floats:
    """Return (cores, channels): a weighted mean over each "spot", or its nearest "pixel"."""
    if readout == "spot":
        return _spot_means(np.ascontiguousarray(picture), centres, max(_SPOT * spacing, 0.4))
    rows, columns = np.rint(centres).astype(np.intp).clip(0, np.array(picture.shape[:2]) - 1).T
    return picture[rows, columns].astype(np.float64)


def find_shift(picture: Picture, centres: _Floats, spacing: float) -> _Floats | None:
    """Return the shift, of up to about one spacing, that puts the centres on the bright spots.

    None means that the picture shows no core pattern near these centres.
    """
    reach = math.ceil(1.2 * spacing) + 1
    pixels = np.rint(centres).astype(np.intp)
    inside = ((pixels >= reach) & (pixels < np.array(picture.shape[:2]) - reach)).all(axis=1)
    chosen = np.flatnonzero(inside)[:: max(inside.sum() // _CORES_TO_ALIGN, 1)]
    if len(chosen) < 10:
        return None
    mean, spread = _mean_surroundings(np.ascontiguousarray(picture), pixels[chosen], reach)
    inner = mean[1:-1, 1:-1]
    # A regular lattice fits again one spacing away, so the nearest good fit wins.
    distance = np.hypot(*(np.indices(inner.shape) - (reach - 1)))
    row, column = np.add(divmod(np.argmax(inner * (1 - 0.15 * distance / spacing)), len(inner)), 1)
    if not mean[row, column] > _LEAST_SIGNIFICANCE * spread / math.sqrt(len(chosen)):
        return None
    peak = np.array(
        [
            row + vertex(*mean[row - 1 : row + 2, column]),
            column + vertex(*mean[row, column - 1 : column + 2]),
        ]
    )
    shift: _Floats = peak - reach - (centres - pixels)[chosen].mean(axis=0)
    return shift


def _spot_means(picture: Picture, centres: _Floats, sd: float) -> _Floats:
    radius = max(round(2 * sd), 1)
    fractions = np.linspace(-0.5, 0.5, _SUBPIXELS + 1)[:, None]
    profiles = np.exp(-((np.arange(-radius, radius + 1) - fractions) ** 2) / (2 * sd**2))
    profiles /= profiles.sum(axis=1, keepdims=True)
    return _spot_kernel(radius)(picture, centres, profiles)


@cache
def _spot_kernel(radius: int) -> Callable[[Picture, _Floats, _Floats], _Floats]:
    """Compile the weighted mean with its size as a constant, so that its loops unroll."""

    @short_loop_kernel
    def means(picture: Picture, centres: _Floats, profiles: _Floats) -> _Floats:
        height, width, channels = picture.shape
        values = np.empty((len(centres), channels))
        for c in range(channels):
            for i in range(len(centres)):
                row, column = math.floor(centres[i, 0] + 0.5), math.floor(centres[i, 1] + 0.5)
                down = np.uint64((centres[i, 0] - row + 0.5) * _SUBPIXELS + 0.5)
                across = np.uint64((centres[i, 1] - column + 0.5) * _SUBPIXELS + 0.5)
                total = 0.0
                for k in range(2 * radius + 1):
                    y, line = np.uint64(min(max(row - radius + k, 0), height - 1)), 0.0
                    for m in range(2 * radius + 1):
                        x = np.uint64(min(max(column - radius + m, 0), width - 1))
                        line += profiles[across, m] * picture[y, x, c]
                    total += profiles[down, k] * line
                values[i, c] = total
        return values

    return means


@kernel
def _mean_surroundings(
    picture: Picture, pixels: NDArray[np.intp], reach: int
) -> tuple[_Floats, float]:
    """Return the mean of the centred squares around these pixels, and the squares' spread."""
    side = 2 * reach + 1
    mean, square, variance = np.zeros((side, side)), np.empty((side, side)), 0.0
    for row, column in pixels:
        square[:] = 0
        for k in range(side):
            for m in range(side):
                for c in range(picture.shape[2]):
                    square[k, m] += picture[row - reach + k, column - reach + m, c]
        level = square.mean()
        if np.isfinite(level):
            for k in range(side):
                for m in range(side):
                    mean[k, m] += square[k, m] - level
                    variance += (square[k, m] - level) ** 2
    return mean / len(pixels), math.sqrt(variance / len(pixels)) / side
