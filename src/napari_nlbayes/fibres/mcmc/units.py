"""The units in which the samplers see a frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.graph import CoreGraph, local_median

_Floats = NDArray[np.float64]

_SPAN = 255
# Noise is never taken for less than this, or a single count would be an outlier in the dark.
_SDS_A_COUNT = 0.6
_LEAST_NOISE = 0.01


def count_step(values: NDArray[Any]) -> float:
    """Return the step between the values' levels: 1 for counts, and 0 if they do not recur."""
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    common = levels[counts >= max(values.size / 1000, 2)]
    if len(common) < 2:
        return 0.0
    # Black and saturated areas are common too, but then other values lie between them.
    return float(np.diff(levels[(levels >= common[0]) & (levels <= common[-1])]).min())


@dataclass(frozen=True)
class Units:
    """An affine map that gives the scene a span of 255, and colours independent channels.

    The first channel is the brightness. Left correlated, each colour would count the same
    evidence again. Colours that add nothing, as in a grey RGB frame, are dropped.
    `least_noise` is each channel's smallest believable noise variance.
    """

    origin: _Floats
    forward: _Floats
    backward: _Floats
    least_noise: _Floats

    @classmethod
    def of(cls, graph: CoreGraph, values: _Floats, step: float = 0) -> "Units":
        """`step` is the size of one count, where the values no longer show it."""
        observed = np.isfinite(values[:, 0])
        scene = local_median(values, graph.nearest[:, :6])[observed]
        origin, residuals = np.median(scene, axis=0), values[observed] - scene
        size = np.abs(residuals).sum(axis=1)
        # Outliers must not decide the directions, so large residuals are cut down to size.
        limit = np.quantile(size, 0.8) or size.max() or 1.0
        residuals *= (1 / np.maximum(size, limit))[:, None]

        channels = values.shape[1]
        directions = [np.full(channels, 1 / channels)]
        for direction in np.eye(channels)[1:]:
            found = residuals @ np.transpose(directions)
            weights = np.linalg.lstsq(found, residuals @ direction)[0]
            rest = direction - weights @ directions
            if np.abs(residuals @ rest).max() > 1e-5:
                directions.append(rest)
        forward = np.transpose(directions)
        span = np.ptp(np.quantile(scene @ directions[0], [0.001, 0.999]))
        forward *= _SPAN / (max(span, 10 * limit / channels) or 1.0)
        centred = values[observed] - origin
        step = max(step, count_step(values), 1e-6 * np.abs(origin).max())
        least_noise = np.maximum(
            (_SDS_A_COUNT * step) ** 2 * (forward**2).sum(axis=0), _LEAST_NOISE
        )
        return cls(origin, forward, np.linalg.lstsq(centred @ forward, centred)[0], least_noise)

    def to_sampler(self, values: _Floats) -> _Floats:
        return (values - self.origin) @ self.forward

    def intensities(self, sampled: _Floats) -> _Floats:
        return self.differences(sampled) + self.origin

    def differences(self, sampled: _Floats) -> _Floats:
        return sampled @ self.backward
