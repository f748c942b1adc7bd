"""The variance of a sum over a region, before and after denoising.

Neighbouring pixels' errors are correlated after denoising, which trades a pixel's own noise for
that of the area around it. What it cannot remove is the noise in the total light of a large area.
The errors' covariance at a distance r is therefore ``σ² (G(r; s) + G(r; √6 s)) / 2``. Here σ² is
the raw noise's power at zero frequency, G is a 2-D Gaussian density, and its SD s is such that the
covariance at r = 0 is the posterior variance.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from napari_nlbayes.denoising.noise.plane_noise import PlaneNoise
from napari_nlbayes.denoising.noise.spectrum import colour
from napari_nlbayes.denoising.regions.marks import Region

# The broad Gaussian's weight, and its variance over the narrow one's.
_BROAD_SHARE, _BROAD_AREA = 0.5, 6.0
_MAX_KERNEL_SD = 12.0
_SHARED_WITH_A_SLICE, _SLICES_SHARING = 0.65, 3
_FILTER_REACH = 8


def raw_variance(region: Region, mean: float, noise: PlaneNoise, unevenness: float) -> float:
    """The sum is one over independent pixels of the detector, with weights that follow here."""
    of_maps = 0.0
    if noise.maps:
        maps = noise.maps.cropped((region.box[0], region.box[1]))
        of_maps = maps.excess_variance(noise.model)[region.mask].sum()
    weights, white = region.mask.astype(np.float64), noise.model.whitened()
    if noise.zoom:
        rows, columns = noise.zoom.cropped((region.box[0], region.box[1]))[0].matrices
        weights = rows.T @ (columns.T @ weights.T).T
    of_stripes = sum(
        variance * np.square(weights.sum(axis=1 - axis)).sum()
        for axis, variance in enumerate(noise.stripes)
    )
    if noise.model.spectrum:
        weights = colour(np.pad(weights, _FILTER_REACH), noise.model.spectrum)
    # With one photon more than was counted, as a count of none does not prove darkness.
    photon = (white.gain * weights.max()) ** 2
    # A blind fit puts the offset at its darkest blocks, and some regions are darker still.
    variance = max(
        white.gain * (mean - white.offset) + white.read_noise**2, white.read_noise**2 / 4
    )
    of_pixels = unevenness * variance * np.square(weights).sum()
    return float(of_pixels + photon + of_maps + of_stripes)


def denoised_variance(mask: NDArray[np.bool_], posterior: float, noise: float) -> float:
    """`posterior` is a pixel's variance, and `noise` the raw noise's power at zero frequency."""
    height = 1 - _BROAD_SHARE + _BROAD_SHARE / _BROAD_AREA
    width = min(math.sqrt(height * noise / (posterior or noise) / (2 * math.pi)), _MAX_KERNEL_SD)
    narrow, broad = (
        gaussian_filter(mask.astype(np.float32), sd, mode="constant")[mask].sum(dtype=np.float64)
        for sd in (width, width * _BROAD_AREA**0.5)
    )
    return float(noise * ((1 - _BROAD_SHARE) * narrow + _BROAD_SHARE * broad))


def combined_variance(variance: float, unsmoothed: float, shift: float, slices: int) -> float:
    """Complete the sum of some slices' `denoised_variance`.

    `unsmoothed` is what it would be if no noise had been averaged away, and `shift` is the
    denoised total minus the raw one.
    """
    left = variance / unsmoothed if unsmoothed else 0.0
    # Adjacent slices share the error of what was smoothed.
    variance *= 1 + _SHARED_WITH_A_SLICE * (1 - left) * min(slices - 1, _SLICES_SHARING)
    variance = min(variance, unsmoothed)
    # Where little noise was averaged away, a change from the raw total is mostly lost light.
    unexplained = max(np.nan_to_num(shift) ** 2 - (1 - left) ** 2 * unsmoothed, 0)
    return float(variance + min(3 * left**2, 1) * unexplained)
