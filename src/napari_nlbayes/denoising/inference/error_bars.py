"""The variance of a pixel's error, from the posteriors of the patches that hold it."""

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

# Fitted for 95% coverage of simulated specimens and of the FMD training fields, edges and spots
# included. Averaging the patches cancels part of their error, but less where little was smoothed.
_SHARED, _SHARED_WHERE_UNSMOOTHED, _DISAGREEMENT = 0.45, 1.25, 3.0


def error_variance(means: _Floats, noise: _Floats) -> _Floats:
    """Combine the patches' mean terms, as `average_patches` gives them."""
    residual, squared, posterior = means[0], means[1], means[2].clip(0)
    share = _SHARED + _SHARED_WHERE_UNSMOOTHED * (posterior / noise).clip(max=1)
    variance: _Floats = share * posterior + _DISAGREEMENT * (squared - residual**2).clip(0)
    # Where next to nothing was removed, the error is the raw noise.
    np.minimum(variance, 2 * noise - np.minimum(posterior, noise), out=variance)
    return variance
