"""Solving the background's process exactly, in small windows of cores."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_nlbayes.fibres.bundle.graph import CoreGraph
from napari_nlbayes.fibres.sampler.process import Process
from napari_nlbayes.jit import kernel
from napari_nlbayes.lanes import LANES, LaneArray, by_lane, sqrt, where, zero_lanes

_Floats = NDArray[np.float64]
_Singles = NDArray[np.float32]
_Indices = NDArray[np.intp]

# A core and three rings around it.
WINDOW = 37
_PREDICTORS = 12
# Predictions go wrong at edges, where noise matters little even in a noisy frame.
_MAX_PREDICTING_RATIO = 0.1


def predict(
    graph: CoreGraph, process: Process, values: _Floats, usable: NDArray[np.bool_]
) -> _Floats:
    """Return (cores, channels), with the cores that are not usable predicted from the others."""
    process = process._replace(noise_ratio=min(process.noise_ratio, _MAX_PREDICTING_RATIO))
    targets, filled = np.flatnonzero(~usable), values.copy()
    nearest = graph.neighbourhoods.nearest(targets, _PREDICTORS, usable)
    windows = np.column_stack([targets, nearest])
    for channel in filled.T:
        channel[targets] = channel[nearest[:, 0]]
        solved = solve(process, windows, channel[windows])
        channel[targets] -= solved.pulls[:, 0] / solved.diagonals[:, 0]
    return filled


class Solved(NamedTuple):
    """For each window's precision P and values y: Py, P's diagonal, yᵀPy and −log |P|.

    Predicted from the others, a core is missed by its pull over its diagonal.
    """

    pulls: _Floats
    diagonals: _Floats
    energies: _Floats
    log_determinants: _Floats


@kernel
def solve(process: Process, windows: _Indices, values: _Floats) -> Solved:
    """`values` has the shape of `windows`."""
    count, size = windows.shape
    solved = Solved(
        np.empty((count, size)), np.empty((count, size)), np.empty(count), np.empty(count)
    )
    batch = empty_batch(size)
    for start in range(0, count, LANES):
        for lane in range(LANES):
            n = min(start + lane, count - 1)
            for a in range(size):
                batch.cores[lane, a], batch.visible[a, lane] = windows[n, a], 1
                batch.centred[a, lane] = values[n, a] - values[n, 0]
        solve_batch(process, batch)
        for n in range(start, min(start + LANES, count)):
            for a in range(size):
                solved.pulls[n, a] = batch.pulls[a, n - start]
                solved.diagonals[n, a] = batch.precision[a, a, n - start]
            solved.energies[n] = batch.totals[0, n - start]
            solved.log_determinants[n] = math.log(abs(batch.totals[1, n - start]))
    return solved


class Batch(NamedTuple):
    """Windows that are solved side by side. In all but `cores`, the last axis is the window.

    Attributes
    ----------
    visible, centred
        For each core: 1 or 0, and its value y above any level.
    offsets
        Each core's row and column from the first, in core spacings.
    precision
        P, with the level integrated out. Rows and columns are 0 for cores that are not visible.
    pulls, totals
        Py; and yᵀPy and the determinant of the covariance.
    """

    cores: _Indices
    visible: _Singles
    centred: _Floats
    offsets: _Singles
    precision: _Singles
    pulls: _Floats
    totals: _Floats


@kernel
def empty_batch(size: int) -> Batch:
    return Batch(
        np.empty((LANES, size), np.intp),
        zero_lanes((size,), np.float32),
        zero_lanes((size,), np.float64),
        zero_lanes((2, size), np.float32),
        zero_lanes((size + 1, size + 1), np.float32),
        zero_lanes((size,), np.float64),
        zero_lanes((2,), np.float64),
    )


@kernel
def solve_batch(process: Process, batch: Batch) -> None:
    """Fill in the rest of a batch, from its first three fields."""
    matrix, pulls, totals = by_lane(batch.precision), by_lane(batch.pulls), by_lane(batch.totals)
    visible, centred = by_lane(batch.visible), by_lane(batch.centred)
    _fill_covariances(process, batch)
    _invert(matrix, totals)
    for a in range(len(visible)):
        for b in range(a):
            matrix[a, b] = matrix[b, a] = 0 - matrix[a, b]
        matrix[a, a] *= 0 - visible[a]
    totals[0] = 0
    for a in range(len(visible)):
        pull = 0
        for b in range(len(visible)):
            pull += matrix[a, b] * centred[b]
        pulls[a] = pull
        totals[0] += pull * centred[a]


@kernel
def _fill_covariances(process: Process, batch: Batch) -> None:
    """Fill the lower triangle. The last row constrains the level, as in ordinary kriging."""
    positions, cores, offsets = process.positions, batch.cores, batch.offsets
    size = cores.shape[1]
    warped = zero_lanes((2, size), np.float32)
    for n in range(LANES):
        first = cores[n, 0]
        down, mixed, across = process.metrics[first]
        shear, squeeze = mixed / 2 / math.sqrt(down), math.sqrt(across - mixed**2 / 4 / down)
        for a in range(size):
            dy = offsets[0, a, n] = positions[cores[n, a], 0] - positions[first, 0]
            dx = offsets[1, a, n] = positions[cores[n, a], 1] - positions[first, 1]
            warped[0, a, n], warped[1, a, n] = math.sqrt(down) * dy + shear * dx, squeeze * dx
    places, visible, matrix = by_lane(warped), by_lane(batch.visible), by_lane(batch.precision)
    for a in range(size):
        for b in range(a):
            rows, columns = places[0, a] - places[0, b], places[1, a] - places[1, b]
            distance = sqrt(rows * rows + columns * columns)
            rest = where(distance < 1, 1 - distance, 0)
            squared = rest * rest * visible[a] * visible[b]
            matrix[a, b] = squared * squared * (4 * distance + 1)
        matrix[a, a], matrix[size, a] = 1 + process.noise_ratio, visible[a]
    matrix[size, size] = 0


@kernel
def _invert(matrix: LaneArray, totals: LaneArray) -> None:
    """Turn the lower triangle into that of minus the inverse, by the sweep operator."""
    size = len(matrix)
    row = by_lane(zero_lanes((size,), np.float32))
    totals[1] = 1
    for pivot in range(size):
        for a in range(size):
            row[a] = matrix[max(a, pivot), min(a, pivot)]
        scale = 1 / row[pivot]
        for a in range(size):
            scaled = row[a] * scale
            for b in range(a + 1):
                matrix[a, b] -= scaled * row[b]
        for a in range(size):
            matrix[max(a, pivot), min(a, pivot)] = row[a] * scale
        matrix[pivot, pivot] = 0 - scale
        totals[1] *= row[pivot]
