"""One channel's background, measured on the cores that no object covers."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from napari_nlbayes.fibres.bundle.graph import CoreGraph, local_mean
from napari_nlbayes.fibres.quantiles import median, quantile
from napari_nlbayes.fibres.sampler.kriging import WINDOW, solve
from napari_nlbayes.fibres.sampler.peaks import Channel
from napari_nlbayes.fibres.sampler.process import Process

_Floats = NDArray[np.float64]

# The values that are tried.
_NOISE_RATIOS = 0.005 * 4.0 ** np.arange(6)
_LOCAL_WEIGHTS = np.linspace(0.25, 1, 16)
# Taken off the fitted weight: a shape's misfit adds to its window's variance, unlike in clean ones.
_MISFIT_ALLOWANCE = 0.08
# Tissue seldom peaks at a brightness where it is smooth, so that brightness counts too.
_PEAK_WEIGHT = 0.2
_WINDOWS_FITTED = 384
_MAX_LEVELS, _MIN_CORES_PER_LEVEL = 16, 200
_RING = 6


@dataclass(frozen=True)
class Background:
    """A Gaussian process, and how its variance changes over the frame.

    Attributes
    ----------
    levels, variances
        The texture variance that is typical of each of a few brightnesses.
    local_weight
        How much a window's own variance counts against that. Several can be tried at once.
    min_variance
        The least that a window's own is taken for.
    """

    process: Process
    levels: _Floats
    variances: _Floats
    local_weight: float | _Floats
    min_variance: float

    @classmethod
    def measure(
        cls, graph: CoreGraph, channel: Channel, covered: NDArray[np.int8], process: Process | None
    ) -> "Background":
        """Fit the process too, unless it is known from an earlier round."""
        clean = np.isfinite(channel.values) & (covered == 0)
        # Black and saturated areas hide their noise, so they take that of the nearest level.
        low, high = quantile(channel.smoothed[clean], [0.001, 0.999])
        margins = np.minimum(channel.smoothed - low, high - channel.smoothed)
        if (unclipped := clean & (margins > channel.min_noise)).sum() >= _MIN_CORES_PER_LEVEL:
            clean = unclipped
        cores = np.flatnonzero(clean)
        chosen = cores[:: -(-len(cores) // _WINDOWS_FITTED)]
        windows = graph.neighbourhoods.nearest(chosen, WINDOW, clean)
        sample = _Sample.of(process or _fitted_process(graph, channel, windows), channel, windows)

        levels, shares = _roughness_by_level(graph, channel, clean)
        variances = np.maximum(median(sample.variances) * shares**2, sample.min_variance)
        floor = max(variances.min() / 2, sample.min_variance)
        tried = cls(sample.process, levels, variances, _LOCAL_WEIGHTS[:, None, None], floor)
        fitted = _LOCAL_WEIGHTS[sample.misfits_under(tried).argmin()]
        return replace(tried, local_weight=fitted - _MISFIT_ALLOWANCE)

    def variance(self, local: _Floats, level: _Floats, height: _Floats | float = 0) -> _Floats:
        """Return a geometric mean of a window's own variance and the one typical of its level.

        A window is too small to be trusted alone, and the frame too varied.
        """
        below, above = (np.interp(y, self.levels, self.variances) for y in (level, level + height))
        typical = below * (above / below) ** _PEAK_WEIGHT
        variance: _Floats = typical * (local.clip(self.min_variance) / typical) ** self.local_weight
        return variance


@dataclass(frozen=True)
class _Sample:
    """Windows from all over the frame under one process, each with its own level and variance.

    Attributes
    ----------
    errors, predictions
        For the middle seven cores of each, given the others. Errors are in texture SDs.
    """

    process: Process
    min_variance: float
    variances: _Floats
    misfit: float
    errors: _Floats
    predictions: _Floats

    @classmethod
    def of(cls, process: Process, channel: Channel, windows: NDArray[np.intp]) -> "_Sample":
        noise_ratio, values = process.noise_ratio, channel.values[windows]
        pulls, diagonals, energies, logs = solve(process, windows, values)
        freedom = max(windows.shape[1] - 1, 1)
        floor, variances = channel.min_noise**2 / noise_ratio, energies / freedom
        misfit = np.sum(freedom * np.log(variances.clip(floor)) + logs)
        middle = np.s_[:, : _RING + 1]
        diagonal = diagonals[middle].clip(1e-6)
        errors, misses = pulls[middle] / np.sqrt(diagonal), pulls[middle] / diagonal
        return cls(process, floor, variances, misfit, errors, values[middle] - misses)

    def misfits_under(self, background: Background) -> _Floats:
        """Score the variances that a background predicts, by a Laplace likelihood of any scale."""
        local = self.variances[:, None] - self.errors**2 / (WINDOW - 1)
        sds = np.sqrt(background.variance(local, self.predictions))
        scales = np.mean(np.abs(self.errors) / sds, axis=(1, 2))
        misfits: _Floats = np.log(scales + 1e-9) + np.log(sds).mean(axis=(1, 2))
        return misfits


def _fitted_process(graph: CoreGraph, channel: Channel, windows: NDArray[np.intp]) -> Process:
    process = Process.along(graph, channel.smoothed)
    tried = (process._replace(noise_ratio=float(ratio)) for ratio in _NOISE_RATIOS)
    misfits = [_Sample.of(own, channel, windows).misfit for own in tried]
    # Between the tried ratios, as a jump from one to the next would make a video's counts jump.
    logs = np.log(np.geomspace(_NOISE_RATIOS[0], _NOISE_RATIOS[-1], 100))
    best = logs[CubicSpline(np.log(_NOISE_RATIOS), misfits)(logs).argmin()]
    return process._replace(noise_ratio=float(np.exp(best)))


def _roughness_by_level(
    graph: CoreGraph, channel: Channel, clean: NDArray[np.bool_]
) -> tuple[_Floats, _Floats]:
    """Return a few brightnesses, and the median residual at each over that of the whole frame."""
    values = np.where(clean, channel.values, np.nan)[:, None]
    order = channel.by_level[clean[channel.by_level]]
    errors = np.abs(values - local_mean(values, graph.nearest[:, :_RING]))[order, 0]
    count = np.clip(len(order) // _MIN_CORES_PER_LEVEL, 1, _MAX_LEVELS)
    medians = np.array([median(own) for own in np.array_split(errors, count)])
    middles = channel.smoothed[[own[len(own) // 2] for own in np.array_split(order, count)]]
    return middles, medians / max(median(errors), channel.min_noise / 2)


def denoised(graph: CoreGraph, values: _Floats) -> tuple[_Floats, _Floats]:
    """Return (cores, channels) after a local Wiener filter, and the mean of each core's ring."""
    around = local_mean(values, graph.nearest[:, :_RING])
    squares = (values - around) ** 2
    variance = 0.9 * local_mean(squares, graph.nearest) + 0.1 * squares
    # The noise comes from the smoothest tenth, leaving out black or saturated areas. For pure
    # noise, that quantile is about 0.6 of the mean.
    varying = [column[column > 1e-12 * column.max()] for column in variance.T]
    noise = np.array([quantile(each, 0.1) / 0.6 if len(each) else 0 for each in varying])
    share = np.minimum(noise / np.where(variance > 0, variance, 1), 1)
    return values - share * _RING / (_RING + 1) * (values - around), around
