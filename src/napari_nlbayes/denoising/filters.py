"""Small filters on whole planes. Sums of slices are several times as fast as SciPy's loops."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Plane = NDArray[Any]


def over_squares(combine: Callable[[Any, Any], Any], plane: _Plane, side: int) -> _Plane:
    """Combine the square around each pixel by `np.add`, `np.maximum` or the like; `side` is odd."""
    height, width = plane.shape
    padded = np.pad(plane, side // 2, "symmetric")
    rows = reduce(combine, (padded[n : n + height] for n in range(side)))
    combined: _Plane = reduce(combine, (rows[:, n : n + width] for n in range(side)))
    return combined


def box_mean(plane: _Plane, side: int) -> _Plane:
    means: _Plane = over_squares(np.add, plane, side) / side**2
    return means


def finest_detail(plane: _Plane) -> _Plane:
    """Filter by (1, −2, 1) along both axes, which multiplies white noise's SD by 6."""
    return np.diff(np.diff(np.pad(plane, 1, "symmetric"), 2, axis=0), 2, axis=1)


def cell_sums(plane: _Plane, side: int) -> NDArray[np.float64]:
    """Sum over square cells. The last ones may overhang the plane, and hold what there is."""
    if any(size % side for size in plane.shape):
        plane = np.pad(plane, [(0, -size % side) for size in plane.shape])
    rows = plane.reshape(-1, side, plane.shape[1]).sum(axis=1).astype(np.float64)
    sums: NDArray[np.float64] = reduce(np.add, (rows[:, n::side] for n in range(side)))
    return sums
