"""The blind fit: white noise, unless the blocks are clearly likelier under something richer."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.core.threads import blas_on_one_thread
from napari_nlbayes.denoising.noise.blind.blocks import BLOCK, Blocks
from napari_nlbayes.denoising.noise.blind.likelihood import (
    IS_FINE,
    ORDERS,
    PENALTIES,
    RESPONSE,
    Fit,
    Likelihood,
    Parameters,
)
from napari_nlbayes.denoising.noise.model import NoiseModel
from napari_nlbayes.denoising.noise.spectrum import (
    Spectrum,
    frequencies,
    lag_one,
    power,
    spectrum_of,
)

_Floats = NDArray[np.float64]

# The log-likelihood that a richer model must gain: for each block, and once more for chance.
_FOR_ONE_AXIS, _FOR_BOTH_AXES, _FOR_UNEVENNESS, _FOR_CHANCE = 0.02, 0.1, 0.05, 10.0
# And for each factor of e by which it raises the noise at low frequencies, where specimens are.
_FOR_COARSE_NOISE = 0.1
# Noise whose neighbours are more alike than this cannot be told from a specimen.
_MAX_CORRELATION = 0.66
# An amplifier may overshoot along a scan line. Only smoothing correlates both axes.
_MIN_ALONG_ONE, _MIN_ALONG_BOTH = -0.3, 0.02
# Noise shows in a block if it makes up this share of the finest detail.
_MIN_SHOWN = 0.6
_PLAIN_SHARE, _MIN_PLAIN, _MAX_STEEPNESS, _MAX_SCATTER = 0.15, 30, 1.8, 2.05
_MANY_PHOTONS, _SMOOTH, _MAX_SCATTER_OF_A_REMNANT = 2000, 0.2, 1.45
# In squared grey levels. Rounding alone adds 1/12.
_MAX_ROUNDING = 0.2
_FIELD_ORDERS, _FIELD_SD = 6, 0.15
_PLOTTED_LEVELS, _BLOCKS_PER_LEVEL = 32, 24

_OMEGA = frequencies()
_IS_COARSE, _IS_FINEST = ORDERS.sum(axis=0) <= 3, ORDERS.min(axis=0) >= 6
# It is flat around zero, as is the logarithm of any short filter's power.
_ROLL_OFF = np.add.outer(*[np.sin(_OMEGA / 2) ** 2] * 2).ravel() ** 2


@dataclass(frozen=True)
class Survey:
    """A fitted model with the measurements behind it, in the image's units.

    Attributes
    ----------
    level, variance
        Of each bin of brightness.
    is_processed
        Whether the finest detail is not a detector's noise.
    shows_noise
        Whether any noise shows beneath the detail. If not, the model has next to none.
    is_complete
        Whether it also shows in the bright parts. If not, the gain is set low.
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


@blas_on_one_thread()
def survey_noise(blocks: Blocks, spectrum: Spectrum | None = None, *, even: bool = True) -> Survey:
    """Fit one noise model to blocks from one detector, and its spectrum unless that is given."""
    likelihood, unevenness = Likelihood(blocks), np.empty((0, 0))
    given = power(spectrum, _OMEGA, _OMEGA).ravel()
    given /= (given @ RESPONSE)[IS_FINE].mean()
    fit, _ = likelihood.maximum(replace(likelihood.guess, power=given))
    if spectrum is None:
        fit = _with_spectrum(likelihood, fit)
        spectrum = _spectrum(fit)
    if not even:
        fit, unevenness = _with_unevenness(likelihood, fit)
    found = fit.parameters
    # A uniform background cannot be told from an offset, so the darkest blocks stand for both.
    is_dark = blocks.level <= blocks.level[0] + 5 * (found.dark * found.power.mean()) ** 0.5 / BLOCK
    offset = max(blocks.level[is_dark].mean(), found.offset)
    gain, dark = found.gain, found.dark + found.gain * (offset - found.offset)
    # Detail that is taken for noise would be removed, so where no noise shows, little is assumed.
    shown = fit.noise_shares[:, _IS_FINEST].mean(axis=1) @ fit.chances
    shown_in_light = np.average(shown, weights=found.variance(blocks.level)) / _MIN_SHOWN
    shows_noise = bool(np.quantile(shown, 0.85) > _MIN_SHOWN)
    share = found.power.mean() * (1 if shows_noise else 1e-3)
    model = NoiseModel(
        gain=float(gain * share * min(shown_in_light, 1) ** 2 * blocks.span),
        offset=float(offset * blocks.span + blocks.lowest),
        read_noise=float((dark * share) ** 0.5 * blocks.span),
        spectrum=spectrum,
        unevenness=tuple(map(tuple, unevenness.round(3).tolist())),
    )
    level, variance = _measured_curve(blocks, fit)
    return Survey(
        model,
        level * blocks.span + blocks.lowest,
        variance * blocks.span**2,
        _is_processed(blocks, found, spectrum),
        shows_noise,
        shows_noise and bool(shown_in_light >= 1),
    )


@blas_on_one_thread()
def own_spectrum(blocks: Blocks, channel: NoiseModel) -> Spectrum:
    """Return the spectrum of one plane of a channel, which may have been shifted on its own.

    Interpolation leaves the noise at low frequencies as it was, so the channel's line holds there.
    """
    likelihood, white = Likelihood(blocks), channel.whitened()
    start = Parameters(
        gain=white.gain / blocks.span,
        dark=white.normalised().dark * (white.unit / blocks.span) ** 2,
        offset=(white.offset - blocks.lowest) / blocks.span,
        power=power(channel.spectrum, _OMEGA, _OMEGA).ravel(),
    )
    # A plane that is merely noisier or quieter than its channel has not been interpolated.
    usual, _ = likelihood.maximum(start)
    start = replace(start, power=np.ones(len(RESPONSE)))
    own, _ = likelihood.maximum(start, _along_both_axes(), keep_line=True)
    is_better = _gain(likelihood, usual, own) > _FOR_BOTH_AXES
    return _spectrum(own) if is_better else channel.spectrum


def _with_spectrum(likelihood: Likelihood, white: Fit) -> Fit:
    """Try noise that is correlated along a scan line, and along both axes."""

    def coarse_noise(fit: Fit) -> float:
        noise = fit.parameters.power @ RESPONSE
        return float(np.log(noise[_IS_COARSE].mean() / noise[IS_FINE].mean()))

    best = white
    terms = max(_along_one_axis(), key=lambda own: _promise(white, own @ RESPONSE))
    if _promise(white, terms @ RESPONSE) > _FOR_ONE_AXIS / 2:
        along_one, _ = likelihood.maximum(white.parameters, terms)
        needed = _FOR_ONE_AXIS + _FOR_COARSE_NOISE * coarse_noise(along_one) / 4
        is_short = _MIN_ALONG_ONE < sum(lag_one(_spectrum(along_one))) < _MAX_CORRELATION
        best = along_one if is_short and _gain(likelihood, white, along_one) > needed else white
    # Smoothed noise passes for a faint, sharp specimen, or else for one that is everywhere.
    kinds = best.chances @ likelihood.weights
    if kinds @ PENALTIES < _FOR_BOTH_AXES and kinds @ best.noise_shares[:, 0] > 0.5:
        return best
    along_both, _ = likelihood.maximum(likelihood.guess, _along_both_axes())
    needed = _FOR_BOTH_AXES + _FOR_COARSE_NOISE * coarse_noise(along_both)
    is_smoothed = all(
        _MIN_ALONG_BOTH < own < _MAX_CORRELATION for own in lag_one(_spectrum(along_both))
    )
    return along_both if is_smoothed and _gain(likelihood, best, along_both) > needed else best


def _with_unevenness(likelihood: Likelihood, even: Fit) -> tuple[Fit, _Floats]:
    """Try a variance that changes smoothly over the field; return the terms of its logarithm."""
    orders = np.arange(_FIELD_ORDERS)
    spread = _FIELD_SD / (1 + np.add.outer(orders, orders) / 4)
    spread[0, 0] = 0
    rows, columns = (np.cos(np.pi * np.outer(orders, own)) for own in likelihood.blocks.places)
    terms = (spread[..., None] * rows[:, None] * columns).reshape(spread.size, -1)
    weights = likelihood.weights
    slopes, information = terms @ (even.block_slopes * weights), even.information() * weights
    curvature = (terms * information) @ terms.T + np.eye(len(terms)) / 100
    # Every term gains a little by chance.
    needed = _FOR_UNEVENNESS + len(terms) / likelihood.count
    if slopes @ np.linalg.solve(curvature, slopes) / 2 > needed / 2:
        uneven, amounts = likelihood.maximum(even.parameters, field_terms=terms)
        if _gain(likelihood, even, uneven) > needed:
            return uneven, spread * amounts.reshape(spread.shape)
    return even, np.empty((0, 0))


def _gain(likelihood: Likelihood, simple: Fit, rich: Fit) -> float:
    return float(rich.log_likelihood - simple.log_likelihood - _FOR_CHANCE / likelihood.count)


def _promise(fit: Fit, terms: _Floats) -> float:
    """Return about what these terms in the coefficients' log power would add to the fit."""
    terms = terms - terms.mean(axis=1, keepdims=True)
    information = np.square(fit.noise_shares).T @ fit.chances.mean(axis=1) / 2
    return float(np.sum((terms @ fit.frequency_slopes) ** 2 / (terms**2 @ information + 1e-3)) / 2)


def _spectrum(fit: Fit) -> Spectrum:
    return spectrum_of(fit.parameters.power.reshape(len(_OMEGA), -1))


def _wave(along_y: int, along_x: int) -> _Floats:
    return np.outer(np.cos(along_y * _OMEGA), np.cos(along_x * _OMEGA)).ravel()


@cache
def _along_one_axis() -> list[_Floats]:
    return [np.array([2 * _wave(y * n, x * n) / n**2 for n in (1, 2, 3)]) for y, x in np.eye(2)]


@cache
def _along_both_axes() -> _Floats:
    """Return terms that vanish at low frequencies, rotated so that they are independent."""
    terms = np.array([2 * _ROLL_OFF * _wave(y, x) / (1 + y + x) for y, x in np.ndindex(5, 5)])
    in_blocks = terms @ RESPONSE
    rotated: _Floats = np.linalg.svd(in_blocks - in_blocks.mean(axis=1, keepdims=True))[0].T @ terms
    return rotated


def _is_processed(blocks: Blocks, found: Parameters, spectrum: Spectrum) -> bool:
    """Raw data has areas of noise alone, or else noise as a regular floor under all its detail."""
    variance, share = found.variance(blocks.level), found.power.mean()
    in_light = np.average(variance, weights=variance)
    if max(in_light / blocks.step, found.gain) * share < _MAX_ROUNDING * blocks.step:
        return True
    scores = blocks.energy / (found.power @ RESPONSE) / variance[:, None] + 1e-9
    # A background that was clipped to zero leaves specks, which look like white noise.
    if np.count_nonzero(is_whole := blocks.at_lowest < 0.02) > 3 * _MIN_PLAIN:
        scores = scores[is_whole]
    coarse, fine, finest = (scores[:, ORDERS.max(axis=0) // 2 == n].mean(axis=1) for n in (1, 2, 3))
    # Choosing by the sum of the two bands favours neither.
    plainest = np.argsort(coarse / (fine + finest))[
        : max(int(_PLAIN_SHARE * len(fine)), _MIN_PLAIN)
    ]
    # For noise, the logarithm of the mean of four squares has a mean of −0.27 and an SD of 0.8.
    scatter = np.mean(((np.log(scores[:, _IS_FINEST].mean(axis=1)) + 0.27) / 0.8) ** 2)
    is_steep = np.median((fine / finest)[plainest]) > _MAX_STEEPNESS
    # What another denoiser leaves is smooth, and far fainter than the noise of any usual exposure.
    is_remnant = (
        np.median(variance) > _MANY_PHOTONS * found.gain**2 * share
        and max(lag_one(spectrum)) > _SMOOTH
    )
    return bool(
        scatter > _MAX_SCATTER_OF_A_REMNANT if is_remnant else is_steep and scatter > _MAX_SCATTER
    )


def _measured_curve(blocks: Blocks, fit: Fit) -> tuple[_Floats, _Floats]:
    """Return the level of each bin of brightness, and the variance that its blocks alone tell."""
    count = np.clip(len(blocks.level) // _BLOCKS_PER_LEVEL, 1, _PLOTTED_LEVELS)
    starts = np.arange(count) * len(blocks.level) // count
    sizes = np.diff(starts, append=len(blocks.level))
    level, slopes, information = (
        np.add.reduceat(own, starts) / sizes
        for own in (blocks.level, fit.block_slopes, fit.information())
    )
    line = replace(fit.parameters, unevenness=1.0).variance(level) * fit.parameters.power.mean()
    return level, line * np.exp(slopes / (information + 1))
