"""What a plane says about its own result, which takes no ground truth.

All planes here have white noise and normalised units.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter, minimum_filter, uniform_filter

from napari_nlbayes.denoising.patches.cells import cell_sums

_Floats = NDArray[np.float32]
_Mask = NDArray[np.bool_]

_WINDOW = 16
# The shares of white noise's power that a blur of σ = 1 keeps, and that each band holds.
_KEPT_BY_BLUR, _FINE_POWER, _MIDDLE_POWER = 1 / (4 * np.pi), 8 / 9, 1 / 9 - 1 / 25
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


class PlainWindows:
    """The windows of a noisy plane whose detail looks like noise alone, and that noise."""

    def __init__(self, noisy: _Floats, measured: _Mask) -> None:
        self.inner: _Mask = minimum_filter(measured, 3)
        smooth = uniform_filter(noisy, 3)
        self.power: _Floats = (noisy - smooth).clip(-1e6, 1e6) ** 2 * self.inner / _FINE_POWER
        middle = (smooth - uniform_filter(noisy, 5)) ** 2 * self.inner / _MIDDLE_POWER
        counts = _window_sums(self.inner)
        is_plain = _window_sums(middle) <= _MAX_MIDDLE * _window_sums(self.power)
        self._chosen = is_plain & (counts >= _WINDOW**2 / 2)
        # One spike that was not found outweighs all the noise, unless photons make such spikes.
        is_spiky = (
            _window_sums(self.power**2) * counts > _MAX_KURTOSIS * _window_sums(self.power) ** 2
        )
        if np.sum(is_spiky & self._chosen) < np.sum(self._chosen) / 3:
            self._chosen &= ~is_spiky
        self._counts = counts[self._chosen]
        fine = self.means(self.power)
        # What the middle band holds over the fine one is specimen, of which some reaches both.
        self.variance = fine - _LEAKAGE * (self.means(middle) - fine)

    def means(self, plane: _Floats) -> NDArray[np.float64]:
        return _window_sums(plane * self.inner)[self._chosen] / self._counts


def weigh_evidence(
    noisy: _Floats, residual: _Floats, variance: _Floats, measured: _Mask
) -> Evidence:
    plain = PlainWindows(noisy, measured)
    if not (inner := plain.inner).any():
        return Evidence()
    # A model that overstates the noise must not excuse what it removed.
    allowed, present = (uniform_filter(own * inner, _WINDOW) for own in (variance, plain.power))
    noise = np.minimum(allowed, 1.5 * present) + 0.1 * variance[inner].mean()
    coarse = uniform_filter(gaussian_filter(residual * measured, 1) ** 2 * inner, _WINDOW)
    structure = float(np.mean((coarse > _TOO_MUCH_POWER * _KEPT_BY_BLUR * noise)[inner]))

    found, due = (own + _NEGLIGIBLE_VARIANCE for own in (plain.variance, plain.means(variance)))
    order = np.argsort(due, kind="stable")
    # Each class of brightness holds as much of the noise.
    cuts = np.searchsorted(np.cumsum(due[order]), np.arange(1, _CLASSES) / _CLASSES * due.sum())
    in_classes = max(_least_ratio(found[own], due[own]) for own in np.split(order, cuts))
    excess = max(_least_ratio(found, due), in_classes / _BEND)
    return Evidence(structure, excess, _least_ratio(due, found))


def _least_ratio(above: NDArray[np.float64], below: NDArray[np.float64]) -> float:
    if len(above) < _MIN_WINDOWS:
        return 0.0
    ratio = above.sum() / below.sum()
    error = np.linalg.norm(above - ratio * below) / below.sum()
    # A few windows may agree by chance, and a stack has many planes in which to do so.
    return float(ratio - (2.5 + 12 / len(above)) * error)


def _window_sums(plane: _Floats | _Mask) -> NDArray[np.float64]:
    return cell_sums(plane, _WINDOW).ravel()
