"""The units in which the published model sees a frame."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.graph import CoreGraph, local_median

_Floats = NDArray[np.float64]

_SPAN = 255


@dataclass(frozen=True)
class Units:
    """An affine map that gives the scene a span of 255, and colours independent channels.

    The first channel is the brightness. Left correlated, each colour would count the same
    evidence again. Colours that add nothing, as in a grey RGB frame, are dropped.
    """

    origin: _Floats
    forward: _Floats
    backward: _Floats

    @classmethod
    def of(cls, graph: CoreGraph, values: _Floats) -> "Units":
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
        return cls(origin, forward, np.linalg.lstsq(centred @ forward, centred)[0])

    def to_sampler(self, values: _Floats) -> _Floats:
        return (values - self.origin) @ self.forward

    def intensities(self, sampled: _Floats) -> _Floats:
        return self.differences(sampled) + self.origin

    def differences(self, sampled: _Floats) -> _Floats:
        return sampled @ self.backward
