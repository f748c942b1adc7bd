"""A quick, robust first look at a frame, which sets the adaptive model's fixed parts.

Each core is predicted from the others alone, so that an outlier cannot vouch for itself.
Cores that fit badly lose their say over their neighbours, and the estimate is repeated.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.graph import CoreGraph, local_median
from napari_nlbayes.jit import kernel

_Floats = NDArray[np.float64]
_Nearest = NDArray[np.uint32]

# More rounds let outliers regain trust, by widening the spread around them.
_ROUNDS = 3
_FIRST_RING = 8
# The floors that are compared, and what each is raised to.
_FITTED_FLOORS, _RAISED_FLOORS = np.array([0.001, 0.02, 0.05]), (0.004, 0.05, 0.1)
# The prior probability of detail in the roughest areas, and the part of it in heavy tails.
_MOST_DETAIL = 0.2
_TAIL_SHARE = 0.3
# Detail rarely stands out by more than the scene's whole span.
_LARGEST_DETAIL = 255
# Without outliers of any size, a value far from all the others would pass for detail.
_STRAY_SHARE = 0.05
# The share of the local spread by which a core may differ from the one that it resembles.
_BANDWIDTH = 0.12
# At first, a core is trusted within this many robust SDs of its neighbours' median.
_TRUSTED_SDS = 3.0


@dataclass(frozen=True)
class Pilot:
    """What each core's surroundings say about it. Arrays are (cores, channels) or (cores,).

    Attributes
    ----------
    prediction, spread
        The value expected from the neighbours, and the variance of such predictions nearby.
    noise
        Each channel's noise variance, taken from the smoothest areas.
    detail_share, detail_density
        The prior probability that a core shows an edge or fine detail, and the density of its
        observed value if it does.
    stray_density
        The density of its value as an outlier unlike the others, times their share.
    trust
        A rough probability that the core is no outlier; zero for a missing core.
    amplitude_variance
        Each channel's scale for outliers.
    """

    prediction: _Floats
    spread: _Floats
    noise: _Floats
    detail_share: _Floats
    detail_density: _Floats
    stray_density: _Floats
    trust: _Floats
    amplitude_variance: _Floats


def run_pilot(graph: CoreGraph, values: _Floats, least_noise: _Floats, clustered: bool) -> Pilot:
    """`values` is (cores, channels), with NaN rows for missing cores."""
    observed = np.isfinite(values[:, 0])
    # A cluster would outvote one ring.
    median = local_median(values, graph.nearest[:, : None if clustered else _FIRST_RING])
    deviation = np.abs(values - median)
    typical = local_median(deviation, graph.nearest)
    typical = np.maximum(typical, np.maximum(np.median(typical, axis=0) / 2, least_noise**0.5))
    trust = np.where((deviation < _TRUSTED_SDS * 1.48 * typical).all(axis=1), 1.0, 0.0)
    values = np.where(observed[:, None], values, median)
    for _ in range(_ROUNDS):
        prediction, spread = _predict(values, median, trust, graph.centres, graph.nearest)
        noise = np.maximum(_noise_variance(spread[observed]), least_noise)
        spread = np.maximum(spread, noise)
        roughness = 1 - np.minimum(2 * noise / spread, 1).min(axis=1)
        residual = values - prediction

        alike = _likeness(values, 2 * noise + _BANDWIDTH * spread, trust, graph.nearest)
        within_scene = np.exp(-((residual[:, 0] / _LARGEST_DETAIL) ** 2))
        tail = _student(residual**2, spread, degrees=3) * within_scene
        detail = (1 - _TAIL_SHARE) * alike + _TAIL_SHARE * tail
        smooth = _gaussian(residual**2, spread)

        scale = np.maximum(median.var(axis=0), 50 * np.median(spread, axis=0))
        rate = np.clip(1 - trust[observed].mean(), 0.002, 0.3)
        doubt = (1 - trust) * observed
        squares = doubt @ np.minimum(residual**2, 25 * scale)
        wide = spread + (squares + 20 * scale) / (doubt.sum() + 20)
        outlier = rate * _gaussian(residual**2, wide)
        stray = _STRAY_SHARE * _student(residual**2, scale + spread, degrees=1)
        outlier = (outlier + rate * stray) / (1 - rate) + 1e-300

        share = _detail_share(roughness, smooth, detail, outlier, observed)
        inlier = (1 - share) * smooth + share * detail
        trust = observed * inlier / (inlier + outlier)
    return Pilot(prediction, spread, noise, share, detail, stray, trust, scale)


def _detail_share(
    roughness: _Floats,
    smooth: _Floats,
    detail: _Floats,
    outlier: _Floats,
    observed: NDArray[np.bool_],
) -> _Floats:
    """Return each core's prior probability of detail, which grows with the roughness around it.

    In a scene that is textured all over, what passes for noise has heavy tails, which must not
    count as outliers. So the floor is fitted. The outliers would claim part of those tails,
    which is why they count half in the fit and the floor is then raised.
    """
    some = np.flatnonzero(observed)[:: 1 + observed.sum() // 8000]
    shares = _FITTED_FLOORS[:, None] * (1 - roughness[some]) + _MOST_DETAIL * roughness[some]
    densities = smooth[some] + shares * (detail - smooth)[some] + outlier[some] / 2
    floor = _RAISED_FLOORS[int(np.log(densities).sum(axis=1).argmax())]
    return floor * (1 - roughness) + _MOST_DETAIL * roughness


def _noise_variance(spread: _Floats) -> _Floats:
    """Take the noise from the smoothest tenth, leaving out black or saturated areas."""
    quiet = [
        np.quantile(varying, 0.1) if len(varying := channel[channel > 1e-6]) else 0
        for channel in spread.T
    ]
    # For pure noise, that quantile of the spread is about 0.7 of the variance.
    return np.array(quiet, np.float64) / 0.7


@kernel
def _predict(
    values: _Floats, median: _Floats, trust: _Floats, centres: _Floats, nearest: _Nearest
) -> tuple[_Floats, _Floats]:
    """Return each core's mean of trusted neighbours, and the mean squared error around it."""
    prediction, spread = np.empty_like(values), np.empty_like(values)
    for c in range(values.shape[1]):
        for i in range(len(values)):
            total = weights = full = 0.0
            for j in nearest[i, :_FIRST_RING]:
                weight = 1 / (
                    (centres[i, 0] - centres[j, 0]) ** 2 + (centres[i, 1] - centres[j, 1]) ** 2
                )
                total += weight * trust[j] * values[j, c]
                weights += weight * trust[j]
                full += weight
            prediction[i, c] = (total + 1e-3 * full * median[i, c]) / (weights + 1e-3 * full)
        for i in range(len(values)):
            total, weights = 0.0, 1e-12
            for rank in range(nearest.shape[1]):
                j = nearest[i, rank]
                weight = trust[j] / (rank + 4)
                total += weight * (values[j, c] - prediction[j, c]) ** 2
                weights += weight
            spread[i, c] = total / weights
    return prediction, spread


@kernel
def _likeness(values: _Floats, variance: _Floats, trust: _Floats, nearest: _Nearest) -> _Floats:
    """Return each value's density among the trusted values nearby, as suits a core on an edge."""
    cores, channels = values.shape
    density, precision = np.empty(cores), np.empty(channels)
    for i in range(cores):
        height = 1.0
        for c in range(channels):
            precision[c] = 1 / variance[i, c]
            height *= precision[c] / (2 * np.pi)
        alike, weights = 0.0, 1e-12
        for rank in range(nearest.shape[1]):
            j, distance = nearest[i, rank], 0.0
            for c in range(channels):
                distance += (values[i, c] - values[j, c]) ** 2 * precision[c]
            weight = trust[j] / (rank + 4)
            alike += weight * np.exp(-distance / 2)
            weights += weight
        density[i] = alike / weights * np.sqrt(height)
    return density


def _gaussian(squares: _Floats, variance: _Floats) -> _Floats:
    density: _Floats = np.exp(-(squares / variance + np.log(2 * np.pi * variance)).sum(axis=1) / 2)
    return density


def _student(squares: _Floats, variance: _Floats, degrees: int) -> _Floats:
    power = (degrees + squares.shape[1]) / 2
    volume = np.sqrt((degrees * np.pi * variance).prod(axis=1)) * math.gamma(degrees / 2)
    density: _Floats = (1 + (squares / variance).sum(axis=1) / degrees) ** -power
    density *= math.gamma(power) / volume
    return density
