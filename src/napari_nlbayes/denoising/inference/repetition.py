"""Telling whether a specimen repeats itself closely enough for the non-local pass to pay."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from napari_nlbayes.denoising.inference.grouping import BLOCK, RADIUS, block_distances
from napari_nlbayes.denoising.noise.model import UnitNoise

_Floats = NDArray[np.float32]

_SAMPLE, _AREA = 64, BLOCK + 2 * RADIUS
# A block is repeated if, in at least this many of the eight directions, there is one that differs
# from it by no more than their errors, and by less than half of their contrast.
_MIN_REPEATS, _MAX_OVER_ERROR, _MAX_OVER_CONTRAST = 4, 2.0, 0.5
# Shares of the error that lie in such blocks. Cells and tissue have up to 0.35.
_ORDINARY, _REPETITIVE = 0.4, 0.7


def repetitiveness(estimate: _Floats, error_variance: _Floats, noise: UnitNoise) -> float:
    """Return from 0 for an ordinary specimen to 1 for a lattice. Blocks count by their error."""
    if min(estimate.shape) < _AREA:
        return 0.0
    # Each block's error is judged by the four pixels in its middle.
    middles = sliding_window_view(error_variance, (_AREA, _AREA))[
        ::BLOCK, ::BLOCK, RADIUS + 3 : RADIUS + 5, RADIUS + 3 : RADIUS + 5
    ]
    errors = np.cumsum(middles.sum(axis=(2, 3)), dtype=np.float64)
    chosen = np.searchsorted(errors, (np.arange(_SAMPLE) + 0.5) / _SAMPLE * errors[-1])
    rows, columns = np.unravel_index(chosen, middles.shape[:2])
    areas, variances = (
        sliding_window_view(plane, (_AREA, _AREA))[BLOCK * rows, BLOCK * columns]
        for plane in (estimate, error_variance)
    )
    even, block = noise.stabilise(areas), np.s_[:, RADIUS:-RADIUS, RADIUS:-RADIUS]
    error = (variances[block] / noise.variance(areas[block])).sum(axis=(1, 2))
    contrast = even[block].var(axis=(1, 2)) * BLOCK**2
    distances = block_distances(torch.from_numpy(even)).numpy()
    # Blocks that overlap share their noise, so the nearest are left out.
    cuts = [0, RADIUS - BLOCK + 1, RADIUS + BLOCK]
    nearest = np.minimum.reduceat(np.minimum.reduceat(distances, cuts, 1), cuts, 2)
    by_direction = np.sort(np.delete(nearest.reshape(-1, 9), 4, axis=1))
    distance = by_direction[:, :_MIN_REPEATS].mean(axis=1)
    is_repeated = distance < np.minimum(_MAX_OVER_ERROR * error, _MAX_OVER_CONTRAST * contrast)
    return float(np.interp(is_repeated.mean(), (_ORDINARY, _REPETITIVE), (0, 1)))
