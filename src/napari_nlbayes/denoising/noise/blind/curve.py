"""Fitting the curve of noise variance against brightness, allowing for clipped pixels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from napari_nlbayes.denoising.noise.blind.blocks import MAX_CLIPPING

_Floats = NDArray[np.float64]

_DEFICIT_WEIGHT = 3.0
_DARK_SPREAD = 5.0
# A bin with more is only an upper bound.
MAX_LEAKAGE, _MAX_LEAKAGE_BELOW = 0.7, 0.2
_PULL = 0.05
_ORIGIN_ERROR, _ORIGIN_WEIGHT = 0.03, 3.0
_BORDER_VARIANCE = 4
# The gains and dark variances that are tried first, as multiples of those that the bins suggest.
_GRID = np.geomspace(1e-6, 10, 72)


@dataclass(frozen=True)
class Bins:
    """Blocks of pixels grouped by brightness, darkest first. The lowest pixel value is zero.

    `level_error` is the noise in one block's mean.
    `leakage` is the share of a bin's variance that may be the specimen's own fine detail.
    """

    count: _Floats
    level: _Floats
    level_error: _Floats
    variance: _Floats
    relative_error: _Floats
    leakage: _Floats
    clipped_low: _Floats
    clipped_high: _Floats

    def where(self, chosen: NDArray[np.bool_]) -> "Bins":
        return Bins(**{name: values[chosen] for name, values in vars(self).items()})


def fit_curve(bins: Bins) -> tuple[float, float, float]:
    """Return the gain, the offset and the variance at the offset."""
    if (bins.leakage >= MAX_LEAKAGE).all():
        # No noise shows beneath the detail, so next to none can be removed.
        return 0.0, float(bins.level[0]), max(float(bins.variance.min()) * 1e-3, 1e-12)
    # Bins that are darker than the quietest yet far noisier hold the edge of a mask or a border.
    first = np.argmax(bins.variance <= _BORDER_VARIANCE * bins.variance.min())
    bins = bins.where(np.arange(len(bins.level)) >= first)
    bins = _unclip(bins, bins.clipped_high, side=1)
    gain, intercept, cost = _fit_line(bins)
    if bins.clipped_low.any() and np.median(bins.clipped_low) <= MAX_CLIPPING:
        # A photon counter's zeros are no clipping, and its bins lie on a line as they are.
        *line, unclipped_cost = _fit_line(_unclip(bins, bins.clipped_low, side=-1))
        if unclipped_cost < cost:
            gain, intercept = line
    dark = bins.where(_is_dark(bins))
    dark_level = np.average(dark.level, weights=dark.count)
    if gain == 0:
        return 0.0, dark_level, intercept
    measured = np.average(dark.variance, weights=dark.count)
    dark_variance = max(gain * dark_level + intercept, measured / 2)
    return gain, (dark_variance - intercept) / gain, dark_variance


def _is_dark(bins: Bins) -> NDArray[np.bool_]:
    is_dark: NDArray[np.bool_] = bins.level <= bins.level[0] + _DARK_SPREAD * bins.level_error[0]
    return is_dark


def _least_gain(dark: Bins) -> float:
    """Blocks that chance made brighter are noisier too, by the gain times the photons' share."""
    weights = (dark.relative_error * np.average(dark.variance, weights=dark.count)) ** -2
    spread = dark.level - np.average(dark.level, weights=weights)
    if len(spread) < 3 or not (information := np.sum(weights * spread**2)):
        return 0.0
    return max(float(np.sum(weights * spread * dark.variance) / information - information**-0.5), 0)


def _unclip(bins: Bins, share: _Floats, side: int) -> Bins:
    """Restore the mean and variance that Gaussian noise had before one side was clipped."""
    share = share.clip(1e-12, 0.99)
    limit = ndtri(share)
    density = np.exp(-(limit**2) / 2) / np.sqrt(2 * np.pi)
    shift = density + limit * share
    kept = 1 - share + limit * shift - shift**2
    variance = bins.variance / kept
    return replace(
        bins,
        level=bins.level + side * shift * np.sqrt(variance),
        variance=variance,
        relative_error=np.hypot(bins.relative_error, (1 - kept) / 4 + (share > MAX_CLIPPING) / 2),
    )


def _fit_line(bins: Bins) -> tuple[float, float, float]:
    """Fit a rising line robustly; return its slope, its intercept and its cost.

    Detail can only add to a bin, so the line may pass below one that holds much, but not above.
    """
    # Noise alone spreads the levels of a dark background, which would flatten the line.
    is_dark = _is_dark(bins)
    level, variance = (
        np.where(is_dark, np.average(own[is_dark], weights=bins.count[is_dark]), own)
        for own in (bins.level, bins.variance)
    )
    light, least_gain = level - level.min(), _least_gain(bins.where(is_dark))
    # The darkest bins have almost no variance, and must not outweigh all the others.
    floor = 0.02 * np.median(variance)
    steepest = np.max(variance) / np.ptp(light) if light.any() else 0.0
    # If most pixels caught nothing, the line passes through the origin, as a photon counter's does.
    is_sparse = np.median(bins.clipped_low) > 0.5
    if is_sparse:
        steepest = np.max(variance / level.clip(1e-12))
    scales = np.array([max(steepest, least_gain), np.median(variance)])

    def costs_of(gain: _Floats, dark: _Floats) -> _Floats:
        line = gain * scales[0] * light + dark * scales[1]
        excess = np.log((variance + floor) / (line + floor))
        leakage = np.where(excess > 0, bins.leakage, bins.leakage.clip(max=_MAX_LEAKAGE_BELOW))
        scores = excess / np.hypot(bins.relative_error, leakage)
        weights = np.where(
            excess > 0, bins.leakage < MAX_LEAKAGE, 1 + _DEFICIT_WEIGHT * np.tanh(excess**2)
        )
        # Where the bins allow any gain, a low one is safe: it leaves bright detail as it is.
        pull = np.log((gain * scales[0] + 1e-12) / (least_gain + 1e-12))
        prior = np.where(pull > 0, _PULL * pull, pull**2) / len(light)
        if is_sparse:
            at_origin = dark - gain * scales[0] * level.min() / scales[1]
            prior = prior + np.log1p((at_origin / _ORIGIN_ERROR) ** 2) * _ORIGIN_WEIGHT / len(light)
        costs: _Floats = np.log1p(scores**2 / 3) * weights + prior
        return costs

    costs = costs_of(_GRID[:, None, None], _GRID[:, None]).sum(axis=2)
    best = _GRID[list(np.unravel_index(costs.argmin(), costs.shape))]
    for width in 0.5 * 0.4 ** np.arange(9):
        gains, darks = best[:, None] * np.exp(width * np.linspace(-1, 1, 11))
        costs = costs_of(gains[:, None, None], darks[:, None]).sum(axis=2)
        row, column = np.unravel_index(costs.argmin(), costs.shape)
        best = np.array([gains[row], darks[column]])
    gain, dark = best * scales
    # A slope that the bins cannot tell from none would put the offset anywhere.
    if gain * max(np.ptp(light), gain) < 0.01 * dark:
        return 0.0, float(dark + gain * light.mean()), float(costs.min())
    return float(gain), float(dark - gain * level.min()), float(costs.min())
