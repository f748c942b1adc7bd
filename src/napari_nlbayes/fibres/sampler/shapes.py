"""The shapes that an object can have, and what is known of each once it is fitted to a peak."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

MAX_CORES = 12
# The SDs of the Gaussian spots, in core spacings.
WIDTHS = np.array([0.33, 0.45, 0.6, 0.85])
# Patches of 1 to 12 cores come first, and then the spots.
SHAPES = MAX_CORES + len(WIDTHS)
# An object covers only cores that it raises by this many SDs, so a patch cannot bridge two.
MIN_SIGNIFICANCE = 2.5


class Fits(NamedTuple):
    """Arrays of (peaks, shapes).

    Attributes
    ----------
    cores
        With a further axis of `MAX_CORES`: the peak first, filled up with −1.
    explained
        The fall in the window's weighted sum of squares; 0 where a shape does not fit.
    variance
        The texture variance that is left in the window.
    level, height
        The background under the object's brightest core, and how far that core stands out.
    """

    cores: NDArray[np.int32]
    explained: _Floats
    variance: _Floats
    level: _Floats
    height: _Floats
