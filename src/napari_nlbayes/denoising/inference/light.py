"""Giving back the light that a biased prior took, near the place from which it was taken."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter, uniform_filter

from napari_nlbayes.denoising.inference.evidence import finest_detail

_Floats = NDArray[np.float32]

# Two passes of this box have an SD of 7 pixels. Any narrower, and noise would come back too.
_BOX = 17
_MAX_DETAIL = 25.0


def removable_share(estimate: _Floats, variance: _Floats) -> _Floats:
    """Return 1, falling to 0 where even the finest detail dwarfs the noise.

    No frequency is then left in which noise could be told from signal, and a prior can only harm.
    """
    excess = maximum_filter(finest_detail(estimate) ** 2 / variance, 3) / _MAX_DETAIL
    share: _Floats = 1 / (1 + excess.clip(max=1e6) ** 2)
    return share


def lost_light(residual: _Floats, variance: _Floats) -> _Floats:
    """Return the residual's local mean, shared out in proportion to each pixel's variance.

    Dark areas then stay as they are. The blur is symmetric, so the sum is the residual's own.
    """
    around = _blur(variance)
    # Running sums leave a trace where there should be none.
    is_measured = around > 1e-7
    share = np.divide(_blur(residual), around, out=np.zeros_like(around), where=is_measured)
    return (variance * _blur(share)).astype(np.float32)


def _blur(plane: NDArray[np.floating]) -> NDArray[np.float64]:
    blurred: NDArray[np.float64] = uniform_filter(uniform_filter(plane, _BOX, np.float64), _BOX)
    return blurred
