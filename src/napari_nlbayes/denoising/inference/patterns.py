"""Giving back the patterns in a residual. If only noise was removed, its spectrum is flat."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage
from scipy.special import gammainccinv

from napari_nlbayes.denoising.filters import box_mean, cell_sums
from napari_nlbayes.denoising.inference.report import STRONG_PATTERN
from napari_nlbayes.denoising.noise.spectrum import Spectrum, colour, mean_power

_Floats = NDArray[np.float32]

# The spectrum is searched in squares of these sides, for a power that chance reaches this rarely.
_SIDES, _CHANCE = (1, 4, 16), 1e-9
# No model of real noise is flatter than this.
_MIN_EXCESS = 3.0
# In cycles per pixel.
_MIN_FREQUENCY = 0.1
_MIN_SIDE, _SPREAD, _SMOOTHING = 16, 9, 1.5
# In noise SDs. Larger residuals are capped, so that one bright pixel is not taken for a pattern.
_MAX_SCORE = 6.0


@dataclass(frozen=True)
class Pattern:
    """The part of a residual that is not noise.

    Attributes
    ----------
    share
        Its power over that of the noise.
    noise_share
        The share of the noise's variance that comes with it.
    """

    scores: _Floats
    share: float
    noise_share: float


def find_pattern(scores: _Floats, spectrum: Spectrum) -> Pattern | None:
    """`scores` is the whitened residual over the noise SD, with 0 where nothing was measured."""
    if min(scores.shape) < _MIN_SIDE:
        return None
    waves = fft.rfft2(scores, norm="ortho")
    powers = np.square(waves.real) + np.square(waves.imag)
    # Offsets of whole rows or columns are noise too. They raise one axis evenly.
    for axis in (powers[0], powers[:, 0]):
        axis /= max(np.median(axis) / np.log(2), 1)
    level = max(float(np.median(powers[1::4, 1::4])) / np.log(2), 1.0)
    # A prior keeps coarse structure by itself, so an excess there is a camera's blotches.
    rows, columns = (round(_MIN_FREQUENCY * size) + 1 for size in scores.shape)
    powers[:rows, :columns] = powers[-rows:, :columns] = level
    is_found = np.zeros(powers.shape, bool)
    for side in _SIDES:
        means = powers if side == 1 else cell_sums(powers, side) / side**2
        least = max(gammainccinv(side**2, _CHANCE) / side**2, _MIN_EXCESS)
        if (is_high := means > least * level).any():
            is_found |= is_high.repeat(side, 0).repeat(side, 1)[: len(powers), : powers.shape[1]]
    if not is_found.any():
        return None
    # A pattern's strength varies over the field, which spreads it around its frequency.
    is_near = ndimage.maximum_filter(is_found, _SPREAD, mode=("wrap", "reflect"))
    smooth = ndimage.gaussian_filter(powers, _SMOOTHING, mode=("wrap", "mirror"))
    wiener = is_near * (1 - level / smooth.clip(level))
    pattern = fft.irfft2(waves * wiener, scores.shape, norm="ortho")
    share = np.square(colour(pattern, spectrum)).mean() / mean_power(spectrum) / level
    if share > STRONG_PATTERN:
        # The prior then errs at other frequencies too. Wherever the rest of the residual has more
        # power than noise has, the share that is not noise is given back as well.
        rest = scores - pattern
        excess = box_mean(np.square(rest).clip(max=_MAX_SCORE**2), _SPREAD)
        pattern += rest * (1 - 1 / excess.clip(1))
    return Pattern(pattern, float(share), float(wiener.mean()))
