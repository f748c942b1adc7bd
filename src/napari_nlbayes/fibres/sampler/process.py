"""The background as a Gaussian process.

Its covariance is Wendland's C² function of the distance, plus white noise, around an unknown
level. The distance is shorter along the local edges and fibres than across them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.bundle.graph import CoreGraph, local_mean
from napari_nlbayes.jit import kernel

_Floats = NDArray[np.float64]

# In core spacings.
_RANGE = 7.0
# Keeps the covariance from reaching more than about twice as far one way as the other.
_ISOTROPY = 0.3


class Process(NamedTuple):
    """The covariance around each core.

    Attributes
    ----------
    positions
        (cores, 2), in core spacings.
    metrics
        (cores, 3): the weights of dy², dy dx and dx² in the squared distance.
    noise_ratio
        The noise variance over the texture's.
    """

    positions: _Floats
    metrics: _Floats
    noise_ratio: float

    @classmethod
    def along(cls, graph: CoreGraph, smoothed: _Floats) -> "Process":
        """Take the metrics from the structure tensor of a picture that shows no small objects."""
        tensor = _gradient_products(graph.positions, smoothed, graph.links)
        tensor = local_mean(local_mean(tensor, graph.nearest), graph.nearest[:, :6])
        trace = tensor[:, :1] + tensor[:, 2:]
        metrics = tensor / np.where(trace > 0, trace, 1) + _ISOTROPY * np.array([1, 0, 1])
        metrics /= np.sqrt(metrics[:, :1] * metrics[:, 2:] - metrics[:, 1:2] ** 2 / 4)
        return cls(graph.positions, metrics / _RANGE**2, 1.0)


@kernel
def _gradient_products(positions: _Floats, values: _Floats, links: NDArray[np.int32]) -> _Floats:
    products = np.empty((len(values), 3))
    for core in range(len(values)):
        down = across = 0.0
        for link in range(links.shape[1]):
            other = links[core, link]
            if other >= 0:
                down += (values[other] - values[core]) * (positions[other, 0] - positions[core, 0])
                across += (values[other] - values[core]) * (
                    positions[other, 1] - positions[core, 1]
                )
        products[core, 0], products[core, 1], products[core, 2] = (
            down**2,
            2 * down * across,
            across**2,
        )
    return products
