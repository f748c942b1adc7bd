"""The spectrum of noise that was interpolated, as by registration or rotation.

Interpolation takes power from the high frequencies and leaves the low ones. With s = sin²(ω / 2)
on each axis, what is left is ``(1 − a_y s_yⁿ) (1 − a_x s_xⁿ) (1 − b s_y s_x)``. A bilinear shift
by t has n = 1 and a = 4 t (1 − t), sharper kernels have a larger n, and a rotation empties the
corners. It is fitted beside a scan line's own correlation and what remains of the specimen.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from napari_nlbayes.denoising.noise.blind.blocks import (
    COARSE,
    COSINES,
    HORIZONTAL,
    VERTICAL,
    Blocks,
    band_means,
    energies,
    stable_order,
)
from napari_nlbayes.denoising.noise.blind.correlation import block_response
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.spectrum import Spectrum, frequencies, power, spectrum_of

_Floats = NDArray[np.float64]

# Offsets of whole rows or columns fall on the two axes alone.
_FITTED = (VERTICAL > 0) & (HORIZONTAL > 0) & ~COARSE
_MIDDLE = _FITTED & (VERTICAL + HORIZONTAL <= 5)
_OMEGA, _RESPONSE = frequencies(), block_response(COSINES)
_S = np.sin(_OMEGA / 2) ** 2
_RADII = np.hypot(_OMEGA[:, None], _OMEGA)
_CORNERS = np.outer(_S, _S)

_MIN_BLOCKS, _MAX_BLOCKS, _GROUPS = 24, 6000, 4
_MODEL_ERROR, _LEVEL_ERROR = 0.04, 0.05
# In squared standard errors: the mean over the frequencies, and the total that must be gained.
_MAX_MISFIT, _MIN_GAIN = 3.0, 40.0
# The specimen's share of the middle frequencies, above which the noise is guesswork.
_MAX_SPECIMEN, _MAX_SPECIMEN_IF_EVEN, _EVEN_SHARE = 0.6, 0.12, 0.75
_MAX_COARSE = 1.5
_MIN_LENS_SD = 0.9
_SPECIMEN_RANGE = np.array([(-5, 20), np.log([_MIN_LENS_SD, 6])])
# Too much noise costs less than too little, so what both could explain goes to the noise.
_SPECIMEN_PENALTY = 15.0
# A spectrum is stored as its logarithm, which a true zero would not fit.
_MIN_POWER = 0.01
# For a_y, a_x, log n, b and the scan line's term: the start, the bounds, and the prior's SD.
_START, _LOWEST, _HIGHEST, _SPREAD = np.array(
    [(0.5, -1, 1, 1), (0.5, -1, 1, 1), (0.3, 0, 2, 1), (0.1, 0, 1, 0.5), (0, -0.5, 1.5, 0.2)]
).T


@dataclass(frozen=True)
class _Energy:
    """The mean energy of plain blocks at the fitted frequencies, over their noise's variance."""

    mean: _Floats
    relative_error: _Floats
    white_floor: float


@dataclass(frozen=True)
class _Fit:
    power: _Floats
    log_level: float
    misfit: float
    specimen: float


def fit_interpolation(blocks: Blocks, known: Spectrum) -> Spectrum | None:
    """Return an interpolation's spectrum, if that explains the blocks and `known` does not."""
    if len(blocks.low) < _MIN_BLOCKS:
        return None
    blocks = blocks.where(np.arange(0, len(blocks.low), len(blocks.low) // _MAX_BLOCKS + 1))
    energy = energies(blocks.detail, COSINES)
    # An even texture as fine as the pixels looks much like interpolated noise.
    is_even = np.median(blocks.detail.var(axis=(1, 2))) > _EVEN_SHARE * blocks.detail.var()
    max_specimen = _MAX_SPECIMEN_IF_EVEN if is_even else _MAX_SPECIMEN
    return _better_than(known, _plain_energy(blocks, energy, None), np.inf, max_specimen)


def refit_interpolation(blocks: Blocks, noise: NoiseModel) -> Spectrum | None:
    """The same for one plane of a channel, whose power at low frequencies is already known."""
    energy = energies(blocks.detail, COSINES)
    levels = blocks.level * blocks.span + blocks.lowest
    variance = noise.whitened().variance(levels).mean(axis=(1, 2)) / blocks.span**2
    return _better_than(
        noise.spectrum, _plain_energy(blocks, energy, variance), _LEVEL_ERROR, _MAX_SPECIMEN
    )


def _plain_energy(blocks: Blocks, energy: _Floats, variance: _Floats | None) -> _Energy | None:
    """Pool the flatter half of the blocks, at the levels of brightness with the least texture."""
    if len(energy) < _MIN_BLOCKS:
        return None
    by_brightness = stable_order(blocks.level.mean(axis=(1, 2)))
    coarse, middle, fitted = (band_means(energy, band) for band in (COARSE, _MIDDLE, _FITTED))
    groups, scales = [], []
    for group in np.array_split(by_brightness, min(_GROUPS, len(energy) // _MIN_BLOCKS)):
        flat = group[stable_order(np.sqrt(coarse[group]))]
        # Among lone photons, choosing at all would choose by their place in the block.
        if coarse[group].mean() > _MAX_COARSE * middle[group].mean():
            flat = flat[: len(group) * 2 // 3]
        scale = (fitted if variance is None else variance)[flat].mean()
        scales.append(scale or 1.0)
        groups.append(flat)
    texture = np.array([middle[own].mean() / (fitted[own].mean() or 1) for own in groups])
    is_plain = texture <= (1.05 + 2 / np.sqrt(len(groups[0]))) * texture.min()
    pooled = np.concatenate(
        [energy[groups[n]][:, _FITTED] / scales[n] for n in np.flatnonzero(is_plain)]
    )
    mean = pooled.mean(axis=0) + 1e-9
    # Overlapping blocks count for about half.
    scatter = np.median(pooled.std(axis=0) / mean) / np.sqrt(len(pooled) / 2)
    error = np.full(len(mean), np.hypot(scatter, _MODEL_ERROR))
    return _Energy(mean, error, float(np.mean(blocks.white_floor / np.array(scales)[is_plain])))


def _better_than(
    known: Spectrum, energy: _Energy | None, level_error: float, max_specimen: float
) -> Spectrum | None:
    if energy is None:
        return None
    # A plane that is merely noisier or quieter than its channel has not been interpolated.
    before = _misfit(energy, power(known, _OMEGA, _OMEGA))
    if before < _MIN_GAIN + len(energy.mean) / 2:
        return None
    after = _fit(energy, level_error)
    is_better = after.misfit < min(before - _MIN_GAIN, before / 2)
    is_good = (
        after.misfit < max(_MAX_MISFIT * len(energy.mean), before / 10)
        and after.specimen < max_specimen
    )
    if not (is_better and is_good and abs(after.log_level) < 4 * level_error):
        return None
    return spectrum_of(np.hypot(after.power, _MIN_POWER))


def _interpolated(values: _Floats) -> _Floats:
    along_y, along_x, log_order, corners, along_lines = values
    falling = _S ** np.exp(log_order)
    shares = np.outer(
        1 - along_y * falling, (1 - along_x * falling) * np.exp(-2 * along_lines * _S)
    )
    relative: _Floats = shares * (1 - corners * _CORNERS)
    return relative


def _misfit(energy: _Energy, shape: _Floats) -> float:
    """Return how badly a known spectrum fits, at the best level of noise and with any specimen."""
    noise = _RESPONSE.T @ shape @ _RESPONSE
    # The logarithms of the specimen's level, and of the SD of its lens.
    best, reach = _SPECIMEN_RANGE.mean(axis=1), np.ptp(_SPECIMEN_RANGE, axis=1) / 2
    for _ in range(4):
        levels, lenses = np.linspace(best - reach, best + reach, 13).clip(*_SPECIMEN_RANGE.T).T
        blurs = np.exp(-((np.exp(lenses)[:, None, None] * _OMEGA) ** 2))
        blurred = (_RESPONSE.T * blurs) @ shape @ (_RESPONSE.T * blurs).swapaxes(1, 2)
        signal = np.exp(levels)[:, None, None] * blurred[:, _FITTED]
        total = noise[_FITTED] + signal
        share, excess = signal / total, np.log(total / energy.mean)
        weights = _relative_error(energy, share) ** -2
        excess -= np.average(excess, 2, weights, keepdims=True)
        misfits = (weights * excess**2).sum(axis=2) + share[..., _MIDDLE[_FITTED]].mean(axis=2) ** 2
        row, column = np.unravel_index(misfits.argmin(), misfits.shape)
        best, reach = np.array([levels[row], lenses[column]]), reach / 3
    return float(misfits.min())


def _relative_error(energy: _Energy, specimen_share: _Floats) -> _Floats:
    """A Gaussian is a rough model of a specimen."""
    error: _Floats = np.sqrt(energy.relative_error**2 + (0.15 * specimen_share) ** 2)
    return error


def _fit(energy: _Energy, level_error: float) -> _Fit:
    """Fit the noise's level, the specimen's level and sharpness, and the spectrum."""

    def parts(values: _Floats) -> tuple[_Floats, _Floats, _Floats]:
        level, specimen, lens, floor_share = *np.exp(values[:2]), *values[2:4]
        shape = _interpolated(values[4:])
        floor = floor_share * min(energy.white_floor / level, 0.5)
        noise = shape * (1 - floor) + floor
        signal = specimen * shape * np.exp(-((lens * _RADII) ** 2))
        in_noise, in_signal = (level * (_RESPONSE.T @ own @ _RESPONSE) for own in (noise, signal))
        return noise, in_noise, in_signal

    def residuals(values: _Floats) -> _Floats:
        _, noise, signal = parts(values)
        share = signal / (noise + signal)
        error = _relative_error(energy, share[_FITTED])
        misfit = np.log((noise + signal)[_FITTED] / energy.mean) / error
        penalty = [values[0] / level_error, _SPECIMEN_PENALTY * share[_MIDDLE].mean()]
        return np.concatenate([misfit, penalty, values[4:] / _SPREAD])

    start = [np.log(np.quantile(energy.mean, 0.7)).clip(-19, 19), 1.0, 1.5, 0.3, *_START]
    # Only shrinking an image adds to the high frequencies, and never to one plane's alone.
    least = _LOWEST if np.isinf(level_error) else np.maximum(_LOWEST, -0.05)
    bounds = [-20, -5, _MIN_LENS_SD, 0, *least], [20, 20, 6, 1, *_HIGHEST]
    found = least_squares(residuals, start, bounds=bounds, ftol=1e-3, max_nfev=30)
    shape, noise, signal = parts(found.x)
    return _Fit(
        shape, found.x[0], 2 * found.cost, float(np.mean((signal / (noise + signal))[_MIDDLE]))
    )
