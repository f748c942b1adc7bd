"""What a plane says about its own result, which takes no ground truth.

All planes here have white noise and normalised units.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

from napari_nlbayes.denoising.filters import binomial_blur, box_mean, cell_sums, over_squares
from napari_nlbayes.denoising.inference.light import CELL

_Floats = NDArray[np.float32]
_Cells = NDArray[np.float64]
_Mask = NDArray[np.bool_]

_WINDOW = 16
# The shares of white noise's power that `binomial_blur` keeps, and that each band holds.
_KEPT_BY_BLUR, _FINE_POWER, _MIDDLE_POWER = (70 / 256) ** 2, 8 / 9, 1 / 9 - 1 / 25
_TOO_MUCH_POWER, _MAX_MIDDLE = 2.0, 2.0
_MAX_KURTOSIS, _LEAKAGE = 30.0, 0.25
# No detector follows a line more closely at every brightness.
_BEND = 1.15
_CLASSES, _MIN_WINDOWS = 3, 6
# In the dark, a model's variance is a floor that says little.
_NEGLIGIBLE_VARIANCE = 0.02


@dataclass(frozen=True)
class Evidence:
    """Signs that a plane's noise model is wrong. Chance is allowed for.

    Attributes
    ----------
    structure
        The share of the plane in which more coarse detail was removed than its noise holds.
    excess_noise
        The noise in plain areas over the model's, at the brightness where that is largest.
    excess_model
        The model's noise over that in all plain areas.
    """

    structure: float = 0.0
    excess_noise: float = 0.0
    excess_model: float = 0.0


def power_maps(
    noisy: _Floats, residual: _Floats, variance: _Floats, measured: _Mask
) -> list[_Floats]:
    """Return the planes whose sums over cells make `Powers`. They reach 4 pixels."""
    inner = over_squares(np.logical_and, measured, 3).astype(np.float32)
    smooth = box_mean(noisy, 3)
    fine = (noisy - smooth).clip(-1e6, 1e6) ** 2 * inner / _FINE_POWER
    middle = (smooth - box_mean(noisy, 5)) ** 2 * inner / _MIDDLE_POWER
    removed = binomial_blur(residual * measured) ** 2 * inner
    return [inner, fine, fine**2, middle, removed, variance * inner]


class Powers(NamedTuple):
    """Sums over each cell of `CELL` pixels a side, of those pixels that no gap touches.

    Attributes
    ----------
    fine, middle
        The noisy plane's power in two bands, scaled so that white noise has its variance in each.
    removed, variance
        The power of the residual's coarse detail, and the model's noise.
    """

    pixels: _Cells
    fine: _Cells
    fine_squared: _Cells
    middle: _Cells
    removed: _Cells
    variance: _Cells


class PlainWindows:
    """The windows of a noisy plane whose detail looks like noise alone, and that noise."""

    def __init__(self, powers: Powers) -> None:
        counts, fine, fine_squared, middle, *_ = map(_window_sums, powers)
        self._chosen = (middle <= _MAX_MIDDLE * fine) & (counts >= _WINDOW**2 / 2)
        # One spike that was not found outweighs all the noise, unless photons make such spikes.
        is_spiky = fine_squared * counts > _MAX_KURTOSIS * fine**2
        if np.sum(is_spiky & self._chosen) < np.sum(self._chosen) / 3:
            self._chosen &= ~is_spiky
        self._counts = counts[self._chosen]
        # What the middle band holds over the fine one is specimen, of which some reaches both.
        self.variance = self.means(powers.fine - _LEAKAGE * (powers.middle - powers.fine))

    def means(self, cells: _Cells) -> _Cells:
        return _window_sums(cells)[self._chosen] / self._counts


def weigh_evidence(powers: Powers) -> Evidence:
    if not powers.pixels.any():
        return Evidence()
    plain = PlainWindows(powers)
    found, due = (
        own + _NEGLIGIBLE_VARIANCE for own in (plain.variance, plain.means(powers.variance))
    )
    order = np.argsort(due, kind="stable")
    # Each class of brightness holds as much of the noise.
    cuts = np.searchsorted(np.cumsum(due[order]), np.arange(1, _CLASSES) / _CLASSES * due.sum())
    in_classes = max(_least_ratio(found[own], due[own]) for own in np.split(order, cuts))
    excess = max(_least_ratio(found, due), in_classes / _BEND)
    return Evidence(_structure(powers, max(excess, 1)), excess, _least_ratio(due, found))


def _structure(powers: Powers, excess_noise: float) -> float:
    allowed, present, coarse = (
        uniform_filter(own, _WINDOW // CELL) / CELL**2
        for own in (powers.variance * excess_noise, powers.fine, powers.removed)
    )
    pixels = powers.pixels.sum()
    # A model that overstates the noise must not excuse what it removed.
    noise = np.minimum(allowed, 1.5 * present) + 0.1 * powers.variance.sum() / pixels
    flagged = powers.pixels[coarse > _TOO_MUCH_POWER * _KEPT_BY_BLUR * noise].sum()
    # One window may be flagged by chance, and is a large share of a small plane.
    return float(max(flagged - _WINDOW**2, 0) / pixels)


def _least_ratio(above: _Cells, below: _Cells) -> float:
    if len(above) < _MIN_WINDOWS:
        return 0.0
    ratio = above.sum() / below.sum()
    error = np.linalg.norm(above - ratio * below) / below.sum()
    # A few windows may agree by chance, and a stack has many planes in which to do so.
    return float(ratio - (2.5 + 12 / len(above)) * error)


def _window_sums(cells: _Cells) -> _Cells:
    return cell_sums(cells, _WINDOW // CELL).ravel()
