"""The channels of a frame, and the peaks in each that are worth fitting."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.bundle.graph import CoreGraph, local_mean, local_median
from napari_nlbayes.fibres.images import count_step
from napari_nlbayes.fibres.quantiles import median, quantile
from napari_nlbayes.fibres.sampler.kriging import WINDOW
from napari_nlbayes.jit import kernel

_Floats = NDArray[np.float64]
_Signs = NDArray[np.int8]

# In median absolute residuals: a peak worth fitting, and a core to leave out at first.
_PEAK, _SUSPECT = 2.5, 6.0
# Noise is never taken for less than this, or a single count would be an outlier in the dark.
SDS_PER_COUNT, _SDS_PER_SPAN = 0.6, 4e-4


@dataclass(frozen=True, eq=False)
class Channel:
    """One channel's values, with NaN for missing cores.

    Attributes
    ----------
    smoothed
        The median of each core's neighbours.
    by_level
        The cores in the order of that.
    min_noise
        The smallest believable noise SD.
    windows, signs
        Each peak with its nearest cores, and whether it is bright (1) or dark (−1).
    suspects
        The sign of each core that a median filter takes for an outlier, else 0.
    """

    number: int
    values: _Floats
    smoothed: _Floats
    by_level: NDArray[np.intp]
    min_noise: float
    windows: NDArray[np.intp]
    signs: _Signs
    suspects: _Signs


def channels_of(graph: CoreGraph, values: _Floats, step: float) -> list[Channel]:
    """Return each channel that tells something new, and then their mean if there are several.

    An object in one channel is so found as in that channel alone, and one in all gains by them.
    """
    observed = np.isfinite(values[:, 0])
    centred = values[observed] - values[observed].mean(axis=0)
    # Not by BLAS, whose threads go on spinning and take the cores from the frames.
    products = np.einsum("nc,nk->ck", centred, centred)
    kept: list[int] = []
    for c, own in enumerate(products.diagonal()):
        is_new = all(products[c, k] ** 2 < (1 - 1e-9) * own * products[k, k] for k in kept)
        if is_new and own > 1e-18 * products.max():
            kept.append(c)
    columns = {c: values[:, c].copy() for c in kept}
    steps = {c: max(step, count_step(column)) for c, column in columns.items()}
    if len(kept) > 1:
        columns[values.shape[1]] = values[:, kept].mean(axis=1)
        steps[values.shape[1]] = max(steps.values()) / np.sqrt(len(kept))
    return [_channel(c, graph, column, steps[c]) for c, column in columns.items()]


def _channel(number: int, graph: CoreGraph, values: _Floats, step: float) -> Channel:
    column = values[:, None]
    near, far = local_median(column, graph.nearest[:, :6]), local_median(column, graph.nearest)
    span = np.ptp(quantile(near, [0.001, 0.999])) or np.nanmax(values) - np.nanmin(values)
    min_noise = max(SDS_PER_COUNT * step, _SDS_PER_SPAN * span, 1e-6 * abs(median(near)))
    # The second is a band-pass, which peaks in the middle of a wide object.
    residuals = column - near, near - local_mean(far, graph.nearest), column - far
    narrow, wide, lone = (_standardised(graph, each, min_noise) for each in residuals)
    peaks = []
    for sign in (1, -1):
        is_peak = _is_highest(sign * residuals[0][:, 0], graph.links, sign * narrow > _PEAK)
        is_peak |= _is_highest(sign * residuals[1][:, 0], graph.nearest, sign * wide > _PEAK)
        # Beside a bright object, ordinary cores lie below their prediction without being dark.
        is_peak &= (sign > 0) | (lone < -_PEAK)
        peaks.append(np.flatnonzero(is_peak & np.isfinite(values)))
    return Channel(
        number,
        values,
        near[:, 0],
        np.argsort(near[:, 0]),
        min_noise,
        graph.neighbourhoods.nearest(np.concatenate(peaks), WINDOW, np.isfinite(values)),
        np.repeat(np.array([1, -1], np.int8), list(map(len, peaks))),
        (lone > _SUSPECT).astype(np.int8) - (lone < -_SUSPECT),
    )


def _standardised(graph: CoreGraph, residuals: _Floats, min_noise: float) -> _Floats:
    local = np.maximum(local_median(np.abs(residuals), graph.nearest), min_noise / 2)
    standardised: _Floats = (residuals / np.sqrt(local * median(local)))[:, 0]
    return standardised


@kernel
def _is_highest(
    values: _Floats, others: NDArray[np.integer], among: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    highest = among.copy()
    for core in np.flatnonzero(among):
        for k in range(others.shape[1]):
            highest[core] &= not (others[core, k] >= 0 and values[others[core, k]] > values[core])
    return highest
