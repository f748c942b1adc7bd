"""The background as a Gaussian process, solved exactly in a small window of cores.

Its covariance is Wendland's C² function of the distance, plus white noise, around an unknown
level. The distance is shorter along the local edges and fibres than across them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.graph import CoreGraph, local_mean
from napari_nlbayes.jit import kernel

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

# In core spacings.
_RANGE = 7.0
# Keeps the covariance from reaching more than about twice as far one way as the other.
_ISOTROPY = 0.3
# A core and three rings around it.
WINDOW = 37
_PREDICTORS = 12
# Predictions go wrong at edges, where noise matters little even in a noisy frame.
_MAX_PREDICTING_RATIO = 0.1
# This many windows are solved side by side, which vectorises where one small matrix does not.
BATCH = 64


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


def predict(
    graph: CoreGraph, process: Process, values: _Floats, usable: NDArray[np.bool_]
) -> _Floats:
    """Return (cores, channels), with the cores that are not usable predicted from the others."""
    process = process._replace(noise_ratio=min(process.noise_ratio, _MAX_PREDICTING_RATIO))
    targets, filled = np.flatnonzero(~usable), values.copy()
    nearest = graph.neighbourhoods.nearest(targets, _PREDICTORS, usable)
    windows = np.column_stack([targets, nearest])
    for start in range(0, len(windows), 64 * BATCH):
        part = windows[start:][: 64 * BATCH]
        weights = precisions(process, part, np.ones(part.shape, bool))[0][:, 0, 1:].astype(float)
        weights /= weights.sum(axis=1, keepdims=True)
        filled[part[:, 0]] = np.einsum("nk,nkc->nc", weights, values[part[:, 1:]])
    return filled


@kernel
def precisions(
    process: Process, windows: _Indices, visible: NDArray[np.bool_]
) -> tuple[NDArray[np.float32], _Floats]:
    """Return each window's precision matrix and log determinant, with its level integrated out.

    Rows and columns are 0 for the cores that are not visible.
    """
    count, cores = windows.shape
    result, logs = np.empty((count, cores, cores), np.float32), np.empty(count)
    matrix = np.empty((cores + 1, cores + 1, BATCH), np.float32)
    for start in range(0, count, BATCH):
        own = np.minimum(np.arange(start, start + BATCH), count - 1)
        _fill_covariances(process, windows[own], visible[own], matrix)
        determinants = _invert(matrix)
        for n in range(start, min(start + BATCH, count)):
            logs[n] = math.log(abs(determinants[n - start]))
            for a in range(cores):
                for b in range(a + 1):
                    result[n, a, b] = result[n, b, a] = -matrix[a, b, n - start]
                result[n, a, a] *= visible[n, a]
    return result, logs


@kernel
def _fill_covariances(
    process: Process, windows: _Indices, visible: NDArray[np.bool_], matrix: NDArray[np.float32]
) -> None:
    """Fill the lower triangles. The last row constrains the level, as in ordinary kriging."""
    cores, one = windows.shape[1], np.float32(1)
    rows, columns = np.empty((cores, BATCH), np.float32), np.empty((cores, BATCH), np.float32)
    seen = np.empty((cores, BATCH), np.float32)
    for n in range(BATCH):
        down, mixed, across = process.metrics[windows[n, 0]]
        shear, squeeze = mixed / 2 / math.sqrt(down), math.sqrt(across - mixed**2 / 4 / down)
        for a in range(cores):
            dy = process.positions[windows[n, a], 0] - process.positions[windows[n, 0], 0]
            dx = process.positions[windows[n, a], 1] - process.positions[windows[n, 0], 1]
            rows[a, n], columns[a, n] = math.sqrt(down) * dy + shear * dx, squeeze * dx
            seen[a, n] = visible[n, a]
    for a in range(cores):
        for b in range(a):
            for n in range(BATCH):
                down, across = rows[a, n] - rows[b, n], columns[a, n] - columns[b, n]
                distance = min(np.sqrt(down * down + across * across), one)
                squared = (one - distance) * (one - distance) * seen[a, n] * seen[b, n]
                matrix[a, b, n] = squared * squared * (np.float32(4) * distance + one)
        for n in range(BATCH):
            matrix[a, a, n], matrix[cores, a, n] = 1 + process.noise_ratio, seen[a, n]
    matrix[cores, cores] = 0


@kernel
def _invert(matrix: NDArray[np.float32]) -> _Floats:
    """Turn the lower triangles into those of minus the inverses, by the sweep operator."""
    size, determinants = len(matrix), np.ones(BATCH)
    row, scaled = np.empty((size, BATCH), np.float32), np.empty((size, BATCH), np.float32)
    for pivot in range(size):
        for a in range(size):
            high, low = max(a, pivot), min(a, pivot)
            for n in range(BATCH):
                row[a, n] = matrix[high, low, n]
                scaled[a, n] = matrix[high, low, n] / matrix[pivot, pivot, n]
        for a in range(size):
            for b in range(a + 1):
                for n in range(BATCH):
                    matrix[a, b, n] -= scaled[a, n] * row[b, n]
        for a in range(size):
            high, low = max(a, pivot), min(a, pivot)
            for n in range(BATCH):
                matrix[high, low, n] = scaled[a, n]
        for n in range(BATCH):
            determinants[n] *= row[pivot, n]
            matrix[pivot, pivot, n] = -1 / row[pivot, n]
    return determinants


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
