"""What a plane says about its own result, which takes no ground truth.

All planes here have white noise and normalised units.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

from napari_nlbayes.denoising.filters import binomial_blur, box_mean, cell_sums, over_squares
from napari_nlbayes.denoising.inference.light import CELL
from napari_nlbayes.denoising.inference.report import (
    EXCESS_MODEL,
    EXCESS_NOISE,
    STRUCTURE,
    UNREMOVED,
    Sign,
)

_Floats = NDArray[np.float32]
_Cells = NDArray[np.float64]
_Mask = NDArray[np.bool_]

MAX_EXCESS_NOISE, MAX_EXCESS_MODEL = 1.2, 2.0

_MAX_STRUCTURE, _MAX_UNREMOVED = 0.01, 0.7
_WINDOW, _SAMPLED_PIXELS = 16, 512
# The shares of white noise's power that `binomial_blur` keeps, and that each band holds.
_KEPT_BY_BLUR, _FINE_POWER, _MIDDLE_POWER = (70 / 256) ** 2, 8 / 9, 1 / 9 - 1 / 25
_TOO_MUCH_POWER, _MAX_MIDDLE = 3.0, 2.0
_MAX_BLOTCHES = 1.5
_MAX_KURTOSIS, _LEAKAGE = 30.0, 0.25
# No detector follows a line more closely at every brightness.
_BEND = 1.15
_CLASSES, _MIN_WINDOWS = 3, 6
# In the dark, a model's variance is a floor that says little.
_NEGLIGIBLE_VARIANCE = 0.02


def power_maps(
    noisy: _Floats, residual: _Floats, variance: _Floats, measured: _Mask
) -> list[_Floats]:
    """Return the planes whose sums over cells make `Powers`. They reach 4 pixels."""
    inner = over_squares(np.logical_and, measured, 3).astype(np.float32)
    smooth = box_mean(noisy, 3)
    fine = (noisy - smooth).clip(-1e6, 1e6) ** 2 * inner / _FINE_POWER
    middle = (smooth - box_mean(noisy, 5)) ** 2 * inner / _MIDDLE_POWER
    removed = binomial_blur(residual * measured) ** 2 * inner
    return [
        inner,
        fine,
        fine**2,
        middle,
        removed,
        residual.clip(-1e6, 1e6) ** 2 * inner,
        variance * inner,
    ]


class Powers(NamedTuple):
    """Sums over each cell of `CELL` pixels a side, of those pixels that no gap touches.

    Attributes
    ----------
    fine, middle
        The noisy plane's power in two bands, scaled so that white noise has its variance in each.
    removed, all_removed, variance
        The power of the residual's coarse detail and of all of it, and the model's noise.
    """

    pixels: _Cells
    fine: _Cells
    fine_squared: _Cells
    middle: _Cells
    removed: _Cells
    all_removed: _Cells
    variance: _Cells


class _PlainWindows:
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


def weigh_evidence(powers: Powers) -> list[Sign]:
    """Return the signs that the noise model is wrong. Chance is allowed for."""
    if not powers.pixels.any():
        return []
    plain = _PlainWindows(powers)
    found, due = (
        own + _NEGLIGIBLE_VARIANCE for own in (plain.variance, plain.means(powers.variance))
    )
    order = np.argsort(due, kind="stable")
    # Each class of brightness holds as much of the noise.
    cuts = np.searchsorted(np.cumsum(due[order]), np.arange(1, _CLASSES) / _CLASSES * due.sum())
    in_classes = max(_least_ratio(found[own], due[own]) for own in np.split(order, cuts))
    excess = max(_least_ratio(found, due), in_classes / _BEND)
    left = plain.variance - plain.means(powers.all_removed)
    signs = (
        (_structure(powers, max(excess, 1)), _MAX_STRUCTURE),
        (Sign(EXCESS_NOISE, excess), MAX_EXCESS_NOISE),
        (Sign(EXCESS_MODEL, _least_ratio(due, found)), MAX_EXCESS_MODEL),
        (Sign(UNREMOVED, _least_ratio(left, np.abs(plain.variance) + 1e-9)), _MAX_UNREMOVED),
    )
    return [sign for sign, allowed in signs if sign.size > allowed]


def sample_of(scores: _Floats) -> list[int]:
    """Return the residual over the noise SD at some fixed pixels, in eighths."""
    # Multiples of the golden ratio fall on no row or column more than on another.
    places = (np.arange(_SAMPLED_PIXELS) * 0.6180339887 % 1 * scores.size).astype(int)
    eighths: list[int] = np.rint(8 * scores.ravel()[places].clip(-3, 3)).astype(int).tolist()
    return eighths


def _structure(powers: Powers, excess_noise: float) -> Sign:
    allowed, present, coarse = (
        uniform_filter(own, _WINDOW // CELL) / CELL**2
        for own in (powers.variance * excess_noise, powers.fine, powers.removed)
    )
    pixels = powers.pixels.sum()
    # A model that overstates the noise must not excuse what it removed.
    noise = np.minimum(allowed, 1.5 * present) + 0.1 * powers.variance.sum() / pixels
    excess = coarse / (_TOO_MUCH_POWER * _KEPT_BY_BLUR * noise)
    # A camera's blotches raise the coarse noise everywhere.
    excess /= np.clip(_TOO_MUCH_POWER * np.median(excess[powers.pixels > 0]), 1, _MAX_BLOTCHES)
    place = tuple(int(cell) * CELL for cell in np.unravel_index(excess.argmax(), excess.shape))
    # One window may be flagged by chance, and is a large share of a small plane.
    return Sign(STRUCTURE, float((powers.pixels[excess > 1].sum() - _WINDOW**2) / pixels), place)


def _least_ratio(above: _Cells, below: _Cells) -> float:
    if len(above) < _MIN_WINDOWS:
        return 0.0
    ratio = above.sum() / below.sum()
    error = np.linalg.norm(above - ratio * below) / below.sum()
    # A few windows may agree by chance, and a stack has many planes in which to do so.
    return float(ratio - (2.5 + 12 / len(above)) * error)


def _window_sums(cells: _Cells) -> _Cells:
    return cell_sums(cells, _WINDOW // CELL).ravel()
