"""What a plane's residual says about the result, which takes no ground truth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import correlate1d, gaussian_filter, minimum_filter, uniform_filter

_Floats = NDArray[np.float32]

_WINDOW = 16
# The share of white noise's power that a blur of σ = 1 keeps.
_KEPT_BY_BLUR = 1 / (4 * np.pi)
_TOO_MUCH_POWER = 2.0
_CLASSES, _MIN_WINDOWS = 3, 6


@dataclass(frozen=True)
class Evidence:
    """Two signs that a plane's noise model is wrong.

    Attributes
    ----------
    structure
        The share of the plane in which more coarse detail was removed than its noise holds.
    excess_noise
        The finest detail that was removed over what the model allows, at the worst brightness.
    """

    structure: float = 0.0
    excess_noise: float = 0.0


def weigh_evidence(
    noisy: _Floats, residual: _Floats, variance: _Floats, measured: NDArray[np.bool_]
) -> Evidence:
    """All are planes of white noise in normalised units."""
    inner = minimum_filter(measured, 3)
    if not inner.any():
        return Evidence()
    residual, variance = residual * measured, variance * inner
    # A model that overstates the noise must not excuse what it removed.
    present = _local_mean((noisy - uniform_filter(noisy, 3)) ** 2 * inner) * 9 / 8
    noise = np.minimum(_local_mean(variance), 1.5 * present) + 0.1 * variance.mean()
    coarse = _local_mean(gaussian_filter(residual, 1) ** 2 * inner) / _KEPT_BY_BLUR
    structure = np.mean((coarse > _TOO_MUCH_POWER * noise)[inner])
    return Evidence(float(structure), _excess_noise(finest_detail(residual) ** 2 * inner, variance))


def finest_detail(plane: _Floats) -> _Floats:
    """Return the highest frequencies of both axes, scaled to keep the variance of white noise."""
    detail: _Floats = correlate1d(correlate1d(plane, [1, -2, 1], 0), [1, -2, 1], 1) / 6
    return detail


def _local_mean(plane: _Floats) -> _Floats:
    mean: _Floats = uniform_filter(plane, _WINDOW)
    return mean


def _excess_noise(power: _Floats, variance: _Floats) -> float:
    """Compare windows in classes that each hold as much noise, and allow for chance."""
    rows, columns = (size // _WINDOW for size in power.shape)
    found, allowed = (
        plane[: rows * _WINDOW, : columns * _WINDOW]
        .reshape(rows, _WINDOW, columns, _WINDOW)
        .sum(axis=(1, 3), dtype=np.float64)
        .ravel()
        for plane in (power, variance)
    )
    order = np.argsort(allowed, kind="stable")
    cuts = np.searchsorted(
        np.cumsum(allowed[order]), np.arange(1, _CLASSES) / _CLASSES * allowed.sum()
    )
    worst = 0.0
    for own in (order, *np.split(order, cuts)):
        if len(own) >= _MIN_WINDOWS and (total := allowed[own].sum()):
            ratio = found[own].sum() / total
            error = np.linalg.norm(found[own] - ratio * allowed[own]) / total
            worst = max(worst, float(ratio - 2 * error))
    return worst
