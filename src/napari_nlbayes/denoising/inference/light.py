"""Limits on what a prior may remove: no light on balance, and no detail that dwarfs the noise."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import correlate1d, maximum_filter, uniform_filter

from napari_nlbayes.denoising.patches.cells import cell_sums

_Floats = NDArray[np.float32]

# Cells, and a box of them. Two passes have an SD of 11 pixels; with less, noise would come back.
_CELL, _BOX = 4, 7
_MAX_DETAIL = 12.0


def removable_share(estimate: _Floats, variance: _Floats) -> _Floats:
    """Return 1, falling to 0 where even the finest detail dwarfs the noise.

    No frequency is then left in which noise could be told from signal, and a prior can only harm.
    """
    finest = correlate1d(correlate1d(estimate, [1, -2, 1], 0), [1, -2, 1], 1) / 6
    excess = maximum_filter(finest**2 / variance, 3) / _MAX_DETAIL
    share: _Floats = 1 / (1 + excess.clip(max=1e6) ** 2)
    return share


def lost_light(residual: _Floats, variance: _Floats) -> _Floats:
    """Return the residual's local mean, shared out in proportion to each pixel's variance.

    Dark areas then stay as they are. The blur is symmetric, so the sum is the residual's own.
    """
    taken, around = (_blur(cell_sums(plane, _CELL)) for plane in (residual, variance))
    # Running sums leave a trace where there should be none.
    share = _blur(np.divide(taken, around, out=np.zeros_like(around), where=around > 1e-6))
    per_pixel = share.astype(np.float32).repeat(_CELL, 0).repeat(_CELL, 1)
    lost: _Floats = variance * per_pixel[: variance.shape[0], : variance.shape[1]]
    return lost


def _blur(cells: NDArray[np.float64]) -> NDArray[np.float64]:
    blurred: NDArray[np.float64] = uniform_filter(uniform_filter(cells, _BOX), _BOX)
    return blurred
