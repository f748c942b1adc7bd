"""Moving an estimate towards a second one, except at details that only one of them holds."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

_Floats = NDArray[np.float32]

_SPOT, _SURROUNDINGS = 3, 25
# In multiples of the mean disagreement around. Chance exceeds it at 1% of the pixels.
_MAX_DISAGREEMENT = 3.2


def shared_change(change: _Floats, sd: _Floats) -> _Floats:
    """Fade the change between two estimates out where it is far larger than it is around.

    That is typically a faint spot, which only the convolutional network keeps. `sd` is the noise's.
    """
    disagreement = np.abs(uniform_filter(change / sd, _SPOT))
    limit = _MAX_DISAGREEMENT * np.abs(uniform_filter(disagreement, _SURROUNDINGS)) + 1e-6
    faded: _Floats = change / (1 + np.square(np.square((disagreement / limit).clip(max=1e3))))
    return faded
