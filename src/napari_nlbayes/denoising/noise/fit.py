"""Blind estimation of the noise model from the pixels alone.

Optics pass little detail at the highest spatial frequencies, so the energy that small blocks
hold there is noise. Blocks are binned by brightness and a line is fitted through the bins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, logit

from napari_nlbayes.denoising.noise.curve import BLOCK, MAX_CLIPPING, Bins, fit_curve, stable_order
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.spectrum import Spectrum
from napari_nlbayes.denoising.noise.spectrum_fit import expected_energy, fit_spectrum
from napari_nlbayes.errors import InputError
from napari_nlbayes.stack import Stack

_Floats = NDArray[np.float64]

_MAX_BLOCKS = 40_000
_MIN_BLOCKS_PER_BIN, _BLOCKS_PER_BIN = 12, 48
_BINS_WANTED, _MAX_BINS = 6, 32
# No detector follows the line better than this, however many blocks a bin holds.
_MODEL_ERROR = 0.02

# Orthonormal polynomials order the frequencies as a DCT does, but their highest orders take
# up far less of a smooth edge, which matters in bright images.
_BASIS = np.linalg.qr(np.vander(np.linspace(-1, 1, BLOCK), increasing=True)).Q
_VERTICAL, _HORIZONTAL = np.indices((BLOCK, BLOCK))
# A band spans every frequency of one axis, so that slight correlation along it averages out.
_NOISE_BANDS = np.stack([_VERTICAL >= 6, _HORIZONTAL >= 6])
_DETAIL_BAND = ~_NOISE_BANDS.any(axis=0) & (_VERTICAL + _HORIZONTAL >= 3)
# How much each pixel's variance adds to the energy of a band.
_FOOTPRINTS = _BASIS**2 @ _NOISE_BANDS @ _BASIS.T**2 / _NOISE_BANDS[0].sum()


class NoNoiseError(InputError):
    """The pixels hold no noise that can be measured."""


@dataclass(frozen=True)
class Survey:
    """A fitted model with the measurements behind it, in the image's units.

    Attributes
    ----------
    level, variance
        Of each bin of brightness.
    energy
        (blocks, 8, 8) by rising frequency. Noise of the model's spectrum gives its variance in all.
    is_clipped
        Whether each block has pixels that are piled up at the lowest value.
    """

    model: NoiseModel
    level: _Floats
    variance: _Floats
    energy: _Floats
    is_clipped: NDArray[np.bool_]


def estimate_noise(plane: ArrayLike) -> NoiseModel:
    """Fit Poisson-Gaussian noise to a 2-D image, with no calibration data.

    Correlation between nearby pixels is fitted too, where it is clear. The offset is the
    darkest level in the image, and the read noise is all the noise at that level.

    Raises
    ------
    InputError
        If the image is constant, or holds too few finite pixels.
    """
    return fit_noise([np.asarray(Stack.of(plane, "YX").data)])


def fit_noise(
    planes: Sequence[NDArray[Any]],
    max_blocks: int = _MAX_BLOCKS,
    spectrum: Spectrum | None = None,
) -> NoiseModel:
    """Fit one noise model to several planes from one detector, and its spectrum unless given."""
    return survey_noise(planes, max_blocks, spectrum).model


def survey_noise(
    planes: Sequence[NDArray[Any]],
    max_blocks: int = _MAX_BLOCKS,
    spectrum: Spectrum | None = None,
) -> Survey:
    blocks = np.concatenate([_blocks(plane, max_blocks // len(planes)) for plane in planes])
    blocks = blocks[np.isfinite(blocks).all(axis=(1, 2))]
    if len(blocks) == 0:
        raise NoNoiseError("There are too few finite pixels (not NaN) to measure the noise.")
    lowest, highest = blocks.min(), blocks.max()
    if lowest == highest:
        raise NoNoiseError("The image is constant, so there is no noise to remove.")
    is_low, is_high = _piled_up(blocks, lowest), _piled_up(-blocks, -highest)
    # A range of 0 to 1 keeps the sums accurate whatever the units are.
    span = highest - lowest
    low_share, high_share = is_low.mean(axis=(1, 2)), is_high.mean(axis=(1, 2))
    # Constant blocks are padding or masks, and say nothing about the detector.
    usable = (np.ptp(blocks, axis=(1, 2)) > 0) & (high_share <= MAX_CLIPPING)
    if not usable.any():
        raise NoNoiseError("The image is made of constant areas, so there is no noise to remove.")
    blocks, low_share, high_share = (
        (blocks[usable] - lowest) / span,
        low_share[usable],
        high_share[usable],
    )
    if spectrum is None:
        spectrum = fit_spectrum(blocks[(high_share == 0) & (low_share <= MAX_CLIPPING)])
    energy = (_BASIS.T @ blocks @ _BASIS) ** 2 / expected_energy(spectrum, _BASIS)
    bins = _bin_by_brightness(blocks, energy, low_share, high_share)
    gain, offset, dark_variance = fit_curve(bins)
    model = NoiseModel(
        gain=float(gain * span),
        offset=float(offset * span + lowest),
        read_noise=float(np.sqrt(dark_variance) * span),
        clipped_low=float(is_low.mean()),
        clipped_high=float(is_high.mean()),
        spectrum=spectrum,
    )
    level, variance = bins.level * span + lowest, bins.variance * span**2
    return Survey(model, level, variance, energy * span**2, low_share > 0)


def _blocks(plane: NDArray[Any], max_blocks: int) -> _Floats:
    if min(plane.shape) < BLOCK:
        raise InputError(
            f"Planes of {plane.shape[0]}×{plane.shape[1]} pixels are too small to measure the "
            f"noise, which takes {BLOCK}×{BLOCK}; check the axes, or enter the noise yourself."
        )
    stride = max(BLOCK // 2, int(np.ceil(np.sqrt(plane.size / max_blocks))))
    windows = sliding_window_view(plane, (BLOCK, BLOCK))[::stride, ::stride]
    return windows.astype(np.float64).reshape(-1, BLOCK, BLOCK)


def _piled_up(blocks: _Floats, lowest: float) -> NDArray[np.bool_]:
    """Mark the pixels at the lowest value, if they are too many to be the tail of the noise."""
    is_lowest: NDArray[np.bool_] = blocks == lowest
    next_lowest = blocks.min(where=~is_lowest, initial=np.inf)
    # Blocks overlap, so one pixel is counted up to four times.
    return is_lowest & bool(is_lowest.sum() > max((blocks == next_lowest).sum(), 16))


def _bin_by_brightness(
    blocks: _Floats, energy: _Floats, low_share: _Floats, high_share: _Floats
) -> Bins:
    band_energy = np.tensordot(energy, _NOISE_BANDS / _NOISE_BANDS[0].sum(), ((1, 2), (1, 2)))
    band_level = np.tensordot(blocks, _FOOTPRINTS, ((1, 2), (1, 2)))
    detail = energy[:, _DETAIL_BAND].mean(axis=1)

    groups = _brightness_groups(blocks.mean(axis=(1, 2)))
    smooth = [group[_smoothest(detail[group], band_energy[group].mean())] for group in groups]
    count = np.array([len(group) for group in smooth])
    variance = np.array([band_energy[group].mean(axis=0) for group in smooth])
    # Correlation along the scan line hides noise from one band; the other sees all of it.
    band = int(np.average(variance.argmax(axis=1), weights=count) > 0.5)
    variance = np.maximum(variance[:, band], 1e-20)
    # Where even the smoothest blocks are full of detail, some of it passes for noise.
    leakage = 0.02 * np.array([detail[group].mean() for group in smooth]) / variance
    return Bins(
        count=count,
        level=np.array([band_level[group, band].mean() for group in smooth]),
        variance=variance,
        relative_error=np.sqrt(0.4 / count + _MODEL_ERROR**2 + leakage**2),
        clipped_low=np.array([low_share[group].mean() for group in smooth]),
        clipped_high=np.array([high_share[group].mean() for group in smooth]),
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
