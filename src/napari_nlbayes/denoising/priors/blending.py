"""Moving an estimate towards a second one, except at details that only one of them holds."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

from napari_nlbayes.denoising.filters import box_mean

_Floats = NDArray[np.float32]

_SPOT, _SURROUNDINGS = 3, 25
# A change counts for half at this many noise SDs or, if more, this many times its usual size.
_MAX_CHANGE, _MAX_OVER_USUAL = 0.17, 3.0


def shared_change(change: _Floats, sd: _Floats) -> _Floats:
    """Fade the change between two estimates out where it is far larger than it is around.

    That is typically a spot, which only the convolutional network keeps. `sd` is the noise's.
    """
    size = np.abs(box_mean(change, _SPOT)) / uniform_filter(sd, _SURROUNDINGS)
    # A geometric mean, which the spot itself hardly raises.
    usual = np.exp(uniform_filter(np.log(size + 1e-3), _SURROUNDINGS))
    excess = size / np.maximum(_MAX_CHANGE, _MAX_OVER_USUAL * usual)
    faded: _Floats = change / (1 + np.square(np.square(excess.clip(max=1e3))))
    return faded
