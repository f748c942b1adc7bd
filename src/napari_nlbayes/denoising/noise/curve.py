"""Fitting the curve of noise variance against brightness, allowing for clipped pixels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

_Floats = NDArray[np.float64]

BLOCK = 8
# With a larger share of clipped pixels, the correction rests too much on Gaussian tails.
MAX_CLIPPING = 0.3
_MIN_BINS = 3
_BORDER_VARIANCE = 4


@dataclass(frozen=True)
class Bins:
    """Blocks of pixels grouped by brightness, darkest first. The lowest pixel value is zero."""

    count: _Floats
    level: _Floats
    variance: _Floats
    relative_error: _Floats
    clipped_low: _Floats
    clipped_high: _Floats

    def where(self, chosen: NDArray[np.bool_]) -> "Bins":
        return Bins(**{name: values[chosen] for name, values in vars(self).items()})


def stable_order(values: _Floats) -> NDArray[np.intp]:
    """Sort so that rounding, which depends on the image's units, does not break ties."""
    return np.argsort(np.round(values / (values.max() or 1) * 999_983), kind="stable")


def fit_curve(bins: Bins) -> tuple[float, float, float]:
    """Return the gain, the offset and the variance at the offset."""
    # Bins that are darker than the quietest yet far noisier hold the edge of a mask or a border.
    first = np.argmax(bins.variance <= _BORDER_VARIANCE * bins.variance.min())
    bins = bins.where(np.arange(len(bins.level)) >= first)
    bins = _unclip(bins, bins.clipped_high, side=1)
    gain, intercept = _fit_line(bins)
    mild = bins.where(bins.clipped_low <= MAX_CLIPPING)
    if bins.clipped_low.any() and len(mild.level) >= _MIN_BINS:
        # A photon counter's zeros are no clipping: there the variance itself falls to zero.
        mild_gain, variance_at_zero = _fit_line(mild)
        if variance_at_zero > mild_gain**2 / 8:
            gain, intercept = _fit_line(_unclip(mild, mild.clipped_low, side=-1))
    # Noise alone spreads the block means of a dark background over this many bins.
    dark = bins.where(bins.level <= bins.level[0] + 4 * np.sqrt(bins.variance[0]) / BLOCK)
    dark_level = np.average(dark.level, weights=dark.count)
    if gain == 0:
        return 0.0, dark_level, intercept
    measured = np.average(dark.variance, weights=dark.count)
    dark_variance = max(gain * dark_level + intercept, measured / 2)
    return gain, (dark_variance - intercept) / gain, dark_variance


def _unclip(bins: Bins, share: _Floats, side: int) -> Bins:
    """Restore the mean and variance that Gaussian noise had before one side was clipped."""
    share = share.clip(1e-12)
    limit = ndtri(share)
    density = np.exp(-(limit**2) / 2) / np.sqrt(2 * np.pi)
    shift = density + limit * share
    kept = 1 - share + limit * shift - shift**2
    variance = bins.variance / kept
    return replace(
        bins,
        level=bins.level + side * shift * np.sqrt(variance),
        variance=variance,
        relative_error=np.hypot(bins.relative_error, (1 - kept) / 4),
    )


def _fit_line(bins: Bins) -> tuple[float, float]:
    """Fit a rising line robustly; return its slope and its intercept."""
    level, variance = bins.level, bins.variance
    expected, inlier_probability = variance, np.ones(len(level))
    for _ in range(10):
        # The darkest bins have almost no variance, and must not outweigh all the others.
        error = bins.relative_error * (expected + 0.1 * np.median(variance))
        weight = inlier_probability / error**2
        mean_level = np.average(level, weights=weight)
        mean_variance = np.average(variance, weights=weight)
        covariance = np.average((level - mean_level) * (variance - mean_variance), weights=weight)
        level_variance = np.average((level - mean_level) ** 2, weights=weight)
        slope = max(covariance, 0) / max(level_variance, 1e-20)
        intercept = mean_variance - slope * mean_level
        line = slope * level + intercept
        expected = np.maximum(line, variance.min())
        inlier_probability = 1 / (1 + ((variance - line) / (2.4 * error)) ** 2)
    return slope, intercept
