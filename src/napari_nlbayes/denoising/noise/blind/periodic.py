"""Taking regular patterns out of a plane before its noise is fitted.

A block is too small to tell structured illumination or interference from correlated noise. In the
whole plane's spectrum they are peaks, and noise has none.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from napari_nlbayes.denoising.filters import cell_sums

_CELLS, _MIN_CELL_SIDE, _MIN_PEAK = 32, 3, 8.0


def without_periodic(plane: NDArray[Any]) -> NDArray[Any]:
    """Lower the peaks of the spectrum to the level around them. NaN stays."""
    side = max(min(plane.shape) // _CELLS, _MIN_CELL_SIDE)
    if min(plane.shape) < _CELLS // 2 * side:
        return plane
    centred = np.nan_to_num(plane - np.nanmean(plane), copy=False)
    scale = np.abs(centred).max() or 1
    waves = fft.rfft2((centred / scale).astype(np.float32))
    powers = cell_sums(np.square(np.abs(waves)), side)
    around = ndimage.median_filter(powers, 5, mode="reflect")
    is_peak = powers > _MIN_PEAK * around
    # The plane's edges raise both axes, and the specimen raises the low frequencies.
    is_peak[[0, -2, -1]] = is_peak[:, 0] = is_peak[:4, :4] = is_peak[-5:, :4] = False
    if not is_peak.any():
        return plane
    is_near = ndimage.maximum_filter(is_peak, 3) & (powers > around)
    excess = 1 - np.sqrt(np.divide(around, powers, out=np.ones_like(around), where=is_near))
    excess = excess.repeat(side, 0).repeat(side, 1)[: len(waves), : waves.shape[1]]
    plain: NDArray[Any] = plane - scale * fft.irfft2(waves * excess, plane.shape)
    return plain
