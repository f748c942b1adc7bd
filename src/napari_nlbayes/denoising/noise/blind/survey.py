"""Fitting the noise model to blocks.

Optics pass little detail at the highest spatial frequencies, so the energy that small blocks
hold there is noise. Blocks are binned by brightness and a line is fitted through the bins.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter, uniform_filter1d
from scipy.special import expit, logit

from napari_nlbayes.core.threads import submit
from napari_nlbayes.denoising.noise.blind.blocks import (
    BLOCK,
    HORIZONTAL,
    MAX_CLIPPING,
    VERTICAL,
    Blocks,
    band_means,
    energies,
    stable_order,
)
from napari_nlbayes.denoising.noise.blind.correlation import expected_energy, fit_spectrum
from napari_nlbayes.denoising.noise.blind.curve import MAX_LEAKAGE, Bins, fit_curve
from napari_nlbayes.denoising.noise.blind.interpolation import fit_interpolation
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.spectrum import Spectrum

_Floats = NDArray[np.float64]

_MIN_BLOCKS_PER_BIN, _BLOCKS_PER_BIN = 12, 48
_BINS_WANTED, _MAX_BINS = 6, 32
# No detector follows the line better than this, however many blocks a bin holds.
_MODEL_ERROR = 0.02
_MAX_SPIKINESS = 12
# Most raw images are near 1. Sharp, bright ones on a clipped background reach 1.6.
_MAX_RAW_STEEPNESS = 1.8
_MAX_CONTRAST, _MAX_BEND = 8.0, 3.0
# By this factor at most do uneven pulses make that slope steeper than the gain.
_PULSE_SKEW = 1.3
_PLAIN_SHARE, _MIN_PLAIN_BLOCKS = 0.15, 120

# Orthonormal polynomials order the frequencies as a DCT does, but their highest orders take
# up far less of a smooth edge, which matters in bright images.
_BASIS = np.linalg.qr(np.vander(np.linspace(-1, 1, BLOCK), increasing=True)).Q
# A band spans every frequency of one axis, so that slight correlation along it averages out.
_NOISE_BANDS = np.stack([VERTICAL >= 6, HORIZONTAL >= 6])
# Coarse, fine and finest detail. A specimen falls from each to the next by about one factor.
_RINGS = np.maximum(VERTICAL, HORIZONTAL) // 2 == np.arange(1, 4)[:, None, None]
_DETAIL_BAND = ~_NOISE_BANDS.any(axis=0) & (VERTICAL + HORIZONTAL >= 3)


@dataclass(frozen=True)
class Survey:
    """A fitted model with the measurements behind it, in the image's units.

    Attributes
    ----------
    level, variance
        Of each bin of brightness.
    is_processed
        Whether plain areas hold far more power at fine than at the finest frequencies, beyond what
        the model's spectrum explains. A lens passes neither, so in raw data both are noise alike.
    shows_noise
        Whether any does beneath the fine detail. If not, the model has next to none.
    is_complete
        Whether it also shows where there is light.
    rests_on_spikes
        Whether all the light lies in lone spikes, which may be photons or defects.
    lacks_gain_map
        Whether the pixels contradict the gain map of their calibration.
    """

    model: NoiseModel
    level: _Floats
    variance: _Floats
    is_processed: bool
    shows_noise: bool
    is_complete: bool
    rests_on_spikes: bool = False
    lacks_gain_map: bool = False


def survey_noise(blocks: Blocks, spectrum: Spectrum | None = None) -> Survey:
    """Fit one noise model to blocks from one detector, and its spectrum unless given."""
    # On another core, while the spectrum is fitted.
    raw_energy = submit(lambda: energies(blocks.detail, _BASIS))
    if spectrum is None:
        unsaturated = blocks.where(blocks.high == 0)
        spectrum = fit_spectrum(unsaturated.where(unsaturated.low <= MAX_CLIPPING))
        along_lines = spectrum if 1 in np.shape(spectrum) else ()
        spectrum = fit_interpolation(unsaturated, along_lines) or spectrum
    expected = expected_energy(spectrum, _BASIS)
    energy = raw_energy.result()
    energy /= expected
    rings = np.column_stack([band_means(energy, ring) for ring in _RINGS])
    bins = _bin_by_brightness(blocks, energy, rings, expected)
    gain, offset, dark_variance = fit_curve(bins)
    # Spikes that are far larger than the photons in the bins are no pulses, but defects.
    if gain < (of_pulses := _gain_of_sparse_light(blocks, energy, expected)) < _MAX_BEND * gain:
        gain = of_pulses
    span, lowest = blocks.span, blocks.lowest
    model = NoiseModel(
        float(gain * span),
        float(offset * span + lowest),
        float(np.sqrt(dark_variance) * span),
        *blocks.clipped,
        spectrum,
    )
    level, variance = bins.level * span + lowest, bins.variance * span**2
    is_processed = _steepness(rings, blocks.low > 0) > _MAX_RAW_STEEPNESS
    shows_noise = bool((bins.leakage < MAX_LEAKAGE).any())
    return Survey(model, level, variance, is_processed, shows_noise, _is_complete(bins, gain))


def _gain_of_sparse_light(blocks: Blocks, energy: _Floats, expected: _Floats) -> float:
    """Return a lower bound on the gain if blocks differ in brightness mostly by chance.

    A photomultiplier's pulses vary in size. Bins then sort blocks by the size of their few pulses
    and lie on a parabola, whose start is all that a robust line would follow.
    """
    level = blocks.level.mean(axis=(1, 2))
    fine = band_means(energy, _NOISE_BANDS.any(axis=0) * expected)
    if (
        len(level) < _MIN_PLAIN_BLOCKS
        or not 0 < level.var() < _MAX_CONTRAST * fine.mean() * expected[0, 0] / BLOCK**2
    ):
        return 0.0
    return float(np.cov(level, fine)[0, 1] / level.var() / _PULSE_SKEW)


def _steepness(rings: _Floats, is_clipped: NDArray[np.bool_]) -> float:
    # A background that was clipped to zero leaves specks, which look like white noise.
    rings = rings[~is_clipped] if np.sum(~is_clipped) >= _MIN_PLAIN_BLOCKS else rings
    coarse, fine, finest = rings.T + 1e-300
    # Choosing by the sum of the two bands favours neither.
    count = max(int(_PLAIN_SHARE * len(rings)), _MIN_PLAIN_BLOCKS // 4)
    return float(np.median((fine / finest)[np.argsort(coarse / (fine + finest))[:count]]))


def _is_complete(bins: Bins, gain: float) -> bool:
    """Say whether the bins that show their noise also tell how it grows up to the brightest."""
    shows = bins.leakage < MAX_LEAKAGE
    if not shows.any():
        return False
    seen, whole = (np.ptp(level) for level in (bins.level[shows], bins.level))
    return bool(seen >= whole / 4 or gain * seen >= bins.variance[shows].min() / 2)


def _bin_by_brightness(blocks: Blocks, energy: _Floats, rings: _Floats, expected: _Floats) -> Bins:
    # Frequencies that interpolation has emptied hold mostly its flaws.
    weights = _NOISE_BANDS * expected
    weights /= weights.sum(axis=(1, 2), keepdims=True)
    # How much each pixel's variance adds to the energy of a band.
    footprints = _BASIS**2 @ weights @ _BASIS.T**2
    band_energy = np.column_stack([band_means(energy, own) for own in weights])
    band_level = np.column_stack([band_means(blocks.level, own) for own in footprints])
    detail = band_means(energy, _DETAIL_BAND)

    brightness = blocks.level.mean(axis=(1, 2))
    groups = _brightness_groups(brightness)
    # One spike outweighs all the noise of its bin.
    spikiness = band_energy.mean(axis=1) + detail
    groups = [
        own[spikiness[own] <= _MAX_SPIKINESS * np.quantile(spikiness[own], 0.15)] for own in groups
    ]
    smooth = [group[_smoothest(detail[group], band_energy[group].mean())] for group in groups]
    count = np.array([len(group) for group in smooth])
    variance = np.array([band_energy[group].mean(axis=0) for group in smooth])
    # Correlation along the scan line hides noise from one band; the other sees all of it.
    band = int(np.average(variance.argmax(axis=1), weights=count) > 0.5)
    variance = np.maximum(variance[:, band], 1e-20)
    # Where even the smoothest blocks are full of detail, some of it passes for noise.
    coarse, fine, finest = np.transpose([rings[group].mean(axis=0) + 1e-20 for group in smooth])
    leakage = (fine - finest).clip(0) ** 2 / np.maximum(coarse, fine) / finest
    # A spot that a block's edge cuts off looks like a photon, except to the finest of both axes.
    in_corner = band_means(energy, weights.prod(axis=0))
    corner = np.array([in_corner[group].mean() for group in smooth]) + 1e-20
    # Bins of few blocks are pooled with their neighbours, as chance would hide it in each.
    excess, pooled = np.log(variance / corner), np.convolve(count, np.ones(5))[2:-2]
    excess = np.where(count < _BLOCKS_PER_BIN, uniform_filter1d(excess, 5), excess)
    pooled = np.where(count < _BLOCKS_PER_BIN, np.minimum(pooled, 5 * count), count)
    leakage = np.maximum(leakage, np.exp(excess) / (1.1 + 3 / np.sqrt(pooled)) - 1)
    # A bin among leaky ones owes a clean look to chance.
    leakage = np.maximum(leakage, median_filter(leakage, 5, mode="mirror"))
    is_bound = leakage >= MAX_LEAKAGE
    variance[is_bound] = np.minimum(variance, corner * np.exp(2.5 / np.sqrt(count)))[is_bound]
    # Where the light lies in a few of a block's pixels, so does the noise.
    spread = np.einsum("nij,nij->n", blocks.level, blocks.level) / BLOCK**2 - brightness**2
    light = spread + (brightness - brightness.min()) ** 2
    unevenness = (np.array([spread[group].mean() for group in smooth]) - variance).clip(0)
    unevenness /= np.array([light[group].mean() for group in smooth]).clip(0) + 1e-20
    return Bins(
        count=count,
        level=np.array([band_level[group, band].mean() for group in smooth]),
        level_error=np.sqrt(variance * expected[0, 0]) / BLOCK,
        variance=variance,
        relative_error=np.sqrt(0.4 / count / (1 - unevenness).clip(0.2) + _MODEL_ERROR**2),
        leakage=leakage + 0.01 * (coarse / finest - 1).clip(0, 30),
        clipped_low=np.array([blocks.low[group].mean() for group in smooth]),
        clipped_high=np.array([blocks.high[group].mean() for group in smooth]),
    )


def _smoothest(detail: _Floats, noise_energy: float) -> NDArray[np.intp]:
    """Choose the blocks whose detail could be noise, or failing that the smoothest tenth."""
    share = np.clip(np.mean(detail < 3 * noise_energy), 0.1, 0.9)
    return stable_order(detail)[: max(math.ceil(share * len(detail)), 4)]


def _brightness_groups(level: _Floats) -> list[NDArray[np.intp]]:
    """Split blocks into bins, with small bins at both ends so that the rare levels count."""
    # A tiny image gets smaller bins, since one bin would tell no gain at all.
    size = min(_BLOCKS_PER_BIN, max(len(level) // _BINS_WANTED, _MIN_BLOCKS_PER_BIN))
    count = min(len(level) // size, _MAX_BINS)
    end = logit(min(max(size / 2 / len(level), 0.005), 0.5))
    cuts = expit(np.linspace(end, -end, max(count - 1, 0))) * len(level)
    return np.split(stable_order(level), np.unique(cuts.astype(int)))
