"""Fitting Gaussian spots to a batch of peaks, by generalised least squares."""

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.sampler.kriging import Batch
from napari_nlbayes.fibres.sampler.shapes import MAX_CORES, MIN_SIGNIFICANCE, WIDTHS, Fits
from napari_nlbayes.jit import kernel
from napari_nlbayes.lanes import LaneArray, Lanes, by_lane, sqrt, where, zero_lanes, zero_like

# A spot's middle is tried at these places around its brightest core.
_PLACES = np.array(
    [
        (radius * np.sin(angle), radius * np.cos(angle))
        for radius, count in ((0, 1), (0.25, 5), (0.5, 10))
        for angle in np.arange(count) * 2 * np.pi / count
    ]
)
_SPOT_CORES = 19
# A spot does not cover the cores that get less than this share of its height.
_MIN_SHARE = 0.05


@kernel
def fit_spots(batch: Batch, freedom: NDArray[np.float64], fits: Fits, start: int) -> None:
    """Fit each width's best placed spot. The batch's first window is row `start` of the fits."""
    count = min(_SPOT_CORES, len(batch.visible))
    profile, best = zero_lanes((count,), np.float32), zero_lanes((2,), np.float64)
    for number, width in enumerate(WIDTHS):
        _best_spot(batch, width, by_lane(profile), by_lane(best))
        for lane in range(min(len(freedom), len(fits.cores) - start)):
            score, scale = best[0, lane], best[1, lane]
            if not (0 < score < np.inf and freedom[lane] > 1):
                continue
            n, shape, covers = start + lane, MAX_CORES + number, 0
            variance = max(batch.totals[0, lane] - score**2, 0) / (freedom[lane] - 1)
            for a in range(count):
                gain = (scale * profile[a, lane]) ** 2 * batch.precision[a, a, lane]
                is_lit = (gain > MIN_SIGNIFICANCE**2 * variance) & (profile[a, lane] > _MIN_SHARE)
                if a == 0 or (covers < MAX_CORES and is_lit):
                    fits.cores[n, shape, covers] = batch.cores[lane, a]
                    covers += 1
            fits.explained[n, shape], fits.variance[n, shape] = score**2, variance
            fits.height[n, shape] = scale * profile[0, lane]


@kernel
def _best_spot(batch: Batch, width: float, profile: LaneArray, best: LaneArray) -> None:
    """Give the best spot's profile, and in `best` its score and its amplitude."""
    offsets, visible = by_lane(batch.offsets), by_lane(batch.visible)
    precision = by_lane(batch.precision)
    tried, pulls = by_lane(zero_lanes((2, len(profile)), np.float32))
    for a in range(len(profile)):
        pulls[a] = by_lane(batch.pulls)[a]
    best[0] = 0
    for place in range(len(_PLACES)):
        norm = match = brightest = zero_like(pulls[0])
        for a in range(len(profile)):
            down, across = offsets[0, a] - _PLACES[place, 0], offsets[1, a] - _PLACES[place, 1]
            tried[a] = light = _gaussian(down * down + across * across, width)
            weighted = 0.5 * precision[a, a] * light
            for b in range(a):
                weighted += precision[a, b] * tried[b]
            norm, match = norm + weighted * light, match + pulls[a] * light
            brightest = where(visible[a] * light > brightest, light, brightest)
        score = match / sqrt(2 * norm)
        # A spot that is far brighter elsewhere belongs to another peak.
        is_better = (score > best[0]) & (brightest < 1.5 * tried[0])
        best[0], best[1] = (
            where(is_better, score, best[0]),
            where(is_better, match / (2 * norm), best[1]),
        )
        for a in range(len(profile)):
            profile[a] = where(is_better, tried[a], profile[a])


@kernel
def _gaussian(squares: Lanes, width: float) -> Lanes:
    # The 16th power is close to the exponential, and far quicker.
    light = 1 - squares * (1 / (32 * width**2))
    light = where(light > 0.3, light * light, 0)
    light *= light
    light *= light
    return light * light
