"""Finding correlated noise in the flattest blocks of an image, without taking texture for it.

Optics pass next to nothing at the highest frequencies of one axis, so those show the noise's
spectrum along the other. Only if both axes are correlated, as after a camera's smoothing, are
the middle frequencies trusted too.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from napari_nlbayes.denoising.noise.blind.blocks import (
    BLOCK,
    COARSE,
    COSINES,
    HORIZONTAL,
    VERTICAL,
    Blocks,
    band_means,
    energies,
    stable_order,
)
from napari_nlbayes.denoising.noise.spectrum import Spectrum, frequencies, lag_one, power

_Floats = NDArray[np.float64]
_Mask = NDArray[np.bool_]

# Offsets of whole rows or columns fall on the two axes alone.
_OFF_AXIS = (VERTICAL > 0) & (HORIZONTAL > 0)
_FINE = _OFF_AXIS & (np.maximum(VERTICAL, HORIZONTAL) >= 6)
_MIDDLE = _OFF_AXIS & ~_FINE & ~COARSE

_MIN_BLOCKS = 100
_GROUPS = 4
_FLAT_SHARE = 0.5
_MIN_CORRELATION, _MIN_SIGNIFICANCE = 0.025, 4.0
# Sharp detail that leaks into the fine band looks like this much correlation along both axes.
_MIN_ALONG_BOTH = 0.15
_MIN_EDGE = 1.5
_MAX_STEEPNESS = 60.0
# The largest share of an image's variance that may be called such noise.
_MAX_SHARE, _MAX_SHARE_IF_UNEVEN = 0.6, 0.15
_MAX_UNEVENNESS = 1.15
_ORDERS_ALONG_ONE, _ORDERS_ALONG_BOTH = 4, 5


def block_response(basis: _Floats) -> _Floats:
    """Return the share that each of `frequencies` has in each coefficient of a block's side."""
    omega = frequencies()
    response: _Floats = np.abs(np.exp(1j * np.outer(omega, np.arange(BLOCK))) @ basis) ** 2
    return response / len(omega)


def expected_energy(spectrum: Spectrum | list[list[float]], basis: _Floats) -> _Floats:
    """Return the variance of each coefficient of a block, for noise of unit variance."""
    response, shares = block_response(basis), power(spectrum, frequencies(), frequencies())
    energy: _Floats = response.T @ (shares / shares.mean()) @ response
    return energy


def fit_spectrum(unclipped: Blocks) -> Spectrum:
    """Fit the noise's spectrum to unclipped blocks. It is empty unless clearly not white."""
    if len(blocks := unclipped.detail) < _MIN_BLOCKS:
        return ()
    energy, count, by_roughness, by_brightness = _noise_energy(blocks)
    terms = _fit(energy, _FINE, np.array([[0, 1, 1], [1, 0, 0], [1, 0, 0]], bool), count)
    along_y, along_x = lag_one(terms.tolist())
    # Overlapping blocks hold about 20 independent fine coefficients each, of which half count.
    min_correlation = max(_MIN_CORRELATION, _MIN_SIGNIFICANCE / np.sqrt(5 * count))
    # A sharp low-pass filter leaves a floor in the fine band, with a slope only at its edge.
    edge = min(energy[6, 1:3].mean(), energy[1:3, 6].mean()) / np.median(energy[_FINE])
    if (
        min(along_y, along_x) > max(min_correlation, _MIN_ALONG_BOTH)
        or edge > _MIN_EDGE + 4 * min_correlation
    ):
        if by_roughness > _MAX_UNEVENNESS:
            return ()
        spectrum = _along_both(energy, count)
        share = _MAX_SHARE if by_brightness <= _MAX_UNEVENNESS else _MAX_SHARE_IF_UNEVEN
        return spectrum if _is_plausible(spectrum, unclipped, share) else ()
    weaker, stronger = sorted((abs(along_y), abs(along_x)))
    if stronger - weaker < min_correlation or weaker > min_correlation + stronger / 4:
        return ()
    is_along_x = abs(along_x) > abs(along_y)
    free = np.arange(_ORDERS_ALONG_ONE)[None] > 0
    band = _OFF_AXIS & (VERTICAL >= 5)
    terms = _fit(energy, band, free, count) if is_along_x else _fit(energy, band.T, free.T, count)
    return _as_spectrum(terms) if max(map(abs, lag_one(terms.tolist()))) >= min_correlation else ()


def _noise_energy(blocks: _Floats) -> tuple[_Floats, int, float, float]:
    """Return the mean energy of the blocks most like pure noise, and how many there are.

    Then come the factors by which their middle frequencies grow with their coarse ones, and
    with brightness. Those of noise do not, and those of a specimen's texture do.
    """
    energy = energies(blocks, COSINES)
    coarse, middle, fine = (band_means(energy, band) for band in (COARSE, _MIDDLE, _FINE))
    groups, scales = [], np.zeros(len(blocks))
    for group in np.array_split(stable_order(blocks.mean(axis=(1, 2))), _GROUPS):
        flat = group[stable_order(np.sqrt(coarse[group]))][: int(_FLAT_SHARE * len(group))]
        scales[flat] = 1 / (fine[flat].mean() or 1)
        groups.append(flat)
    middle, fine = middle * scales, fine * scales
    detail = np.array([middle[group].mean() for group in groups])
    tolerance = 1.03 + 2 / np.sqrt(len(groups[0]))
    kept = [
        group for group, own in zip(groups, detail, strict=True) if own <= tolerance * detail.min()
    ]
    flatter, rougher = (
        np.concatenate([np.array_split(group, 2)[half] for group in kept]) for half in (0, 1)
    )
    ratios = [middle[half].mean() / (fine[half].mean() or 1) for half in (flatter, rougher)]
    pooled = np.concatenate([flatter, rougher])
    growths = ratios[1] / (ratios[0] or 1), np.median(detail) / (detail.min() or 1)
    return (
        np.einsum("n,nij->ij", scales[pooled], energy[pooled]) / len(pooled) + 1e-9,
        len(pooled),
        *growths,
    )


def _is_plausible(spectrum: Spectrum, blocks: Blocks, share: float) -> bool:
    """Tell smoothed noise from a bright, even texture, which it would be worse to erase.

    Optics blur more steeply than a camera's processing, and an image holds more than its noise.
    """
    expected = expected_energy(spectrum, COSINES)
    fine = band_means(energies(blocks.detail, COSINES), _FINE).mean()
    variance = fine / expected[_FINE].mean()
    is_gentle = expected[COARSE].mean() < _MAX_STEEPNESS * np.quantile(expected[_FINE], 0.25)
    return bool(is_gentle and variance < share * blocks.pixel_variance())


def _along_both(energy: _Floats, count: int) -> Spectrum:
    # The coarse coefficients chose the blocks, so they are taken to continue their neighbours.
    energy = np.where(VERTICAL + HORIZONTAL <= 2, energy[VERTICAL + HORIZONTAL == 3].mean(), energy)
    free = np.indices((_ORDERS_ALONG_BOTH,) * 2).sum(axis=0) > 0
    return _as_spectrum(_fit(energy, np.ones_like(_FINE), free, count))


def _fit(energy: _Floats, band: _Mask, free: _Mask, count: int) -> _Floats:
    """Fit the free terms of a spectrum, with a prior under which high orders are small."""
    orders = np.indices(free.shape).sum(axis=0)[free]
    error = np.hypot(2 / np.sqrt(count), 0.01)

    response, omega = block_response(COSINES), frequencies()
    # What each free term adds to the logarithm of the power.
    waves = np.array([np.outer(np.cos(m * omega), np.cos(n * omega)) for m, n in np.argwhere(free)])

    def residuals(values: _Floats) -> _Floats:
        shares = np.exp(np.einsum("t,tij->ij", values, waves))
        misfit = np.log(response.T @ shares @ response / energy)[band]
        return np.concatenate([(misfit - misfit.mean()) / error, values * orders**2 / 2])

    def slopes(values: _Floats) -> _Floats:
        shares = np.exp(np.einsum("t,tij->ij", values, waves))
        rises = (response.T @ (waves * shares) @ response / (response.T @ shares @ response))[
            :, band
        ].T
        return np.vstack([(rises - rises.mean(axis=0)) / error, np.diag(orders**2 / 2)])

    terms = np.zeros(free.shape)
    terms[free] = least_squares(
        residuals, np.zeros(len(orders)), slopes, bounds=(-4, 4), ftol=1e-6
    ).x
    return terms


def _as_spectrum(terms: _Floats) -> Spectrum:
    return tuple(map(tuple, terms.round(3).tolist()))
