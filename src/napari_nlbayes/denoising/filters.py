"""Small filters on whole planes. Sums of slices are several times as fast as SciPy's loops."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

_Plane = NDArray[Any]


def over_squares(combine: Callable[[Any, Any], Any], plane: _Plane, side: int) -> _Plane:
    """Combine the square around each pixel by `np.add`, `np.maximum` or the like; `side` is odd."""
    height, width = plane.shape
    padded = np.pad(plane, side // 2, "symmetric")
    rows = reduce(combine, (padded[n : n + height] for n in range(side)))
    combined: _Plane = reduce(combine, (rows[:, n : n + width] for n in range(side)))
    return combined


def highest_neighbour(plane: _Plane) -> _Plane:
    padded = np.pad(plane, 1, "reflect")
    beside = np.fmax(padded[:, :-2], padded[:, 2:])
    rows = np.fmax(beside, padded[:, 1:-1])
    highest: _Plane = np.fmax(beside[1:-1], np.fmax(rows[:-2], rows[2:]))
    return highest


def box_mean(plane: _Plane, side: int) -> _Plane:
    means: _Plane = over_squares(np.add, plane, side) / side**2
    return means


def binomial_blur(plane: _Plane) -> _Plane:
    """Filter by (1, 4, 6, 4, 1) / 16 along both axes, which is nearly a Gaussian of σ = 1."""
    sums = np.pad(plane / 256, 2, "symmetric")
    for _ in range(4):
        rows = sums[1:] + sums[:-1]
        sums = rows[:, 1:] + rows[:, :-1]
    return sums


def finest_detail(plane: _Plane) -> _Plane:
    """Filter by (1, −2, 1) along both axes, which multiplies white noise's SD by 6."""
    return np.diff(np.diff(np.pad(plane, 1, "symmetric"), 2, axis=0), 2, axis=1)


def cell_sums(plane: _Plane, side: int) -> NDArray[np.float64]:
    """Sum over square cells. The last ones may overhang the plane, and hold what there is."""
    if any(size % side for size in plane.shape):
        plane = np.pad(plane, [(0, -size % side) for size in plane.shape])
    rows = plane.reshape(-1, side, plane.shape[1]).sum(axis=1).astype(np.float64)
    sums: NDArray[np.float64] = reduce(np.add, (rows[:, n::side] for n in range(side)))
    return sums


def shifted_finely(plane: _Plane, shift: NDArray[np.float64]) -> _Plane:
    """Shift by up to a pixel through the Fourier transform, which leaves white noise white."""
    if not shift.any():
        return plane
    margins = [(8, fft.next_fast_len(n + 16, True) - n - 8) for n in plane.shape]
    padded = np.pad(plane, margins, "symmetric")
    waves = fft.rfft2(padded)
    frequencies = fft.fftfreq(padded.shape[0])[:, None], fft.rfftfreq(padded.shape[1])
    for along, distance in zip(frequencies, shift, strict=True):
        waves *= np.exp(-2j * np.pi * distance * along).astype(waves.dtype)
    moved: _Plane = fft.irfft2(waves, padded.shape)[8:, 8:][: plane.shape[0], : plane.shape[1]]
    return moved
