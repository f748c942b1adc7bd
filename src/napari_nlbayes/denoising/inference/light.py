"""Limits on what a prior may remove: no light on balance, and no detail that dwarfs the noise."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

from napari_nlbayes.denoising.filters import finest_detail, over_squares

_Floats = NDArray[np.float32]
_Cells = NDArray[np.float64]

# Cells, and a box of them. Two passes have an SD of 11 pixels; with less, noise would come back.
CELL, _BOX = 4, 7
_MAX_DETAIL = 12.0
# The share of the noise's variance that comes back with the light.
RETURNED_NOISE = 0.0004


def removable_share(estimate: _Floats, variance: _Floats) -> _Floats:
    """Return 1, falling to 0 where even the finest detail dwarfs the noise.

    No frequency is then left in which noise could be told from signal, and a prior can only harm.
    """
    excess = over_squares(np.maximum, finest_detail(estimate) ** 2 / variance, 3) / (
        36 * _MAX_DETAIL
    )
    share: _Floats = 1 / (1 + excess.clip(max=1e6) ** 2)
    return share


def lost_light(residual: _Cells, variance: _Cells) -> _Floats:
    """From sums over cells, return the residual's local mean for each unit of variance.

    Shared out so, it leaves dark areas as they are. The blur is symmetric, so the sum is the
    residual's own.
    """
    taken, around = _blur(residual), _blur(variance)
    # Running sums leave a trace where there should be none.
    share = _blur(np.divide(taken, around, out=np.zeros_like(around), where=around > 1e-6))
    return share.astype(np.float32)


def _blur(cells: _Cells) -> _Cells:
    blurred: _Cells = uniform_filter(uniform_filter(cells, _BOX), _BOX)
    return blurred
