"""Taking the brightness of a frame's structures from its own photons.

A weak change that lasts one frame cannot be told from noise, so adjacent frames average it away.
A plane that is denoised alone keeps it wherever there is structure, as a part of that structure.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from napari_nlbayes.denoising.filters import box_mean, cell_sums
from napari_nlbayes.denoising.noise.model import UnitNoise

_Floats = NDArray[np.float32]

# All widths are SDs in cells of 2×2 pixels. Repeating the fit sharpens its window's cut-off.
_WINDOW, _PASSES = 1.5, 3
_BAND = (0.7, 2.0)
# The power in the band at which a pass gives back half, in noise variances. Noise has 0.02.
_HALF_POWER = 0.4
# The fit has as much noise as a mean of this many pixels.
_FITTED_PIXELS = 58


def brief_change(noisy: _Floats, estimate: _Floats, noise: UnitNoise) -> tuple[_Floats, _Floats]:
    """Return the part of the residual that scales the estimate's structures, and its variance."""
    variance = noise.variance(estimate) + noise.slope**2 / 4
    light = estimate.clip(0) + (noise.dark**0.5 + noise.slope / 2)
    weighted = light / variance
    unexplained, information = _by_cell((noisy - estimate) * weighted), _by_cell(light * weighted)
    around = gaussian_filter(information, _WINDOW)

    cells = _by_cell(estimate)
    fine, coarse = (gaussian_filter(cells, sd) for sd in _BAND)
    power = gaussian_filter((fine - coarse) ** 2 / _by_cell(variance), _WINDOW)
    share, factor = power / (power + _HALF_POWER), np.zeros_like(power)
    for _ in range(_PASSES):
        factor += share * gaussian_filter(unexplained - factor * information, _WINDOW) / around
    factor_variance = (1 - (1 - share) ** _PASSES) ** 2 / (around * _FITTED_PIXELS)
    return light * _by_pixel(factor, light), light**2 * _by_pixel(factor_variance, light)


def _by_cell(plane: _Floats) -> _Floats:
    whole = np.pad(plane, [(0, size % 2) for size in plane.shape], "edge")
    return (cell_sums(whole, 2) / 4).astype(np.float32)


def _by_pixel(cells: _Floats, like: _Floats) -> _Floats:
    return box_mean(cells.repeat(2, 0).repeat(2, 1), 3)[: like.shape[0], : like.shape[1]]
