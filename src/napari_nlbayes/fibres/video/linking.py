"""Linking points from frame to frame, as an assignment problem with gaps (Jaqaman et al., 2008)."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

# Core spacings from where an object is expected, and the frames that it may go unseen.
MAX_STEP, _MAX_GAP = 4.0, 3
# How much of a velocity is kept, and how much of a forecast's error is added to it.
_INERTIA, _GAIN = 0.9, 0.4


def linked(points: _Floats, groups: list[_Indices]) -> Iterator[tuple[_Indices, _Floats]]:
    """Yield for each frame's rows their tracks' first rows, and the errors of their forecasts.

    The first two columns are a place. Any others describe an object, and are not extrapolated.
    """
    first, velocity = np.arange(len(points)), np.zeros(points.shape)
    seen, ends = np.zeros(len(points), np.intp), np.zeros(0, np.intp)
    for frame, rows in enumerate(groups):
        ends = ends[frame - seen[ends] <= _MAX_GAP + 1]
        elapsed = (frame - seen[ends])[:, None]
        forecasts = points[ends] + velocity[ends] * elapsed
        new, old = _matched(points[rows], forecasts)
        misses = np.zeros((len(rows), 2))
        misses[new] = (points[rows[new]] - forecasts[old])[:, :2]
        first[rows[new]], seen[rows] = first[ends[old]], frame
        change = _GAIN * misses[new] / elapsed[old]
        velocity[rows[new], :2] = _INERTIA * velocity[ends[old], :2] + change
        ends = np.append(np.delete(ends, old), rows)
        yield first[rows], np.hypot(*misses.T)


def _matched(points: _Floats, forecasts: _Floats) -> tuple[_Indices, _Indices]:
    """Minimise the sum of squared distances. A point with no partner costs the longest step."""
    near = KDTree(points).sparse_distance_matrix(KDTree(forecasts), MAX_STEP, output_type="ndarray")
    if not len(near):
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    alone = np.arange(len(points))
    # A cost of zero would count as no edge, and older releases of SciPy take no longer indices.
    weights = 1 + np.append(near["v"], np.full(len(points), MAX_STEP)) ** 2
    pairs = np.hstack([(near["i"], near["j"]), (alone, alone + len(forecasts))]).astype(np.int32)
    costs = csr_array((weights, tuple(pairs)))
    new, old = min_weight_full_bipartite_matching(costs)
    return new[old < len(forecasts)], old[old < len(forecasts)]
