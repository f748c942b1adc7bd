"""Following a fitted noise curve down to the darkest pixels, which only a movie can tell apart.

A fit to blocks of pixels is flat below its darkest block. Between dense structures, single pixels
are darker than that, and have less noise. The mean of many frames says which they are, and the
differences between frames measure their noise.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_nlbayes.denoising.filters import box_mean
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.sampling import Run

_MIN_PAIRS, _MIN_DIFFERENCES, _DARKEST_SHARE = 4, 1000, 0.02
# The curve's floor is lowered by no more than this factor.
_LOWEST = 0.2


def extended_into_the_dark(model: NoiseModel, runs: Sequence[Run]) -> NoiseModel:
    """Lower the offset and the read noise along the same line, if the darkest pixels say so."""
    pairs = np.array([run for run in runs if len(run) == 2])
    if len(pairs) < _MIN_PAIRS or not model.gain or model.clipped_low > _DARKEST_SHARE:
        return model
    squares = np.square(pairs[:, 0] - pairs[:, 1]) / 2
    is_measured = np.isfinite(squares)
    counts = is_measured.sum(axis=0)
    light = np.where(is_measured, pairs.mean(axis=1), 0).sum(axis=0, dtype=np.float64)
    # A pixel is chosen by its neighbours, so that the choice does not favour its own quiet frames.
    around, weight = (9 * box_mean(plane, 3) - plane for plane in (light, counts))
    is_known = (counts > 0) & (weight > 4 * len(pairs))
    levels = around[is_known] / weight[is_known]
    wanted = max(round(_DARKEST_SHARE * len(levels)), _MIN_DIFFERENCES // len(pairs))
    if wanted > len(levels) / 4:
        return model
    darkest = squares[:, is_known][:, np.argpartition(levels, wanted)[:wanted]]
    darkest = darkest[np.isfinite(darkest)]
    upper_bound = float(darkest.mean() + 2 * darkest.std() / darkest.size**0.5)
    floor = max(upper_bound, _LOWEST * model.read_noise**2)
    if (drop := model.read_noise**2 - floor) <= 0:
        return model
    return replace(model, offset=model.offset - drop / model.gain, read_noise=floor**0.5)
